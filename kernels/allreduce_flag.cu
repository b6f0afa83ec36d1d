// One-shot all-reduce: tile by tile, send to every peer, meet, and sum. If the inputs are shared,
// read them where they lie; a rank that works in place does not offer its input.
// On the wire: (W - 1) * bytes from each rank, and a meeting for each step.
#include "variants.h"
#include "walk.h"

namespace r4d {

template <u32 kWorld, class Reducer>
R4D_FN void allreduce_flag(const Launch& launch) {
  for_each_slice<kWorld, 1>(launch, 1, 1, [&](Slice<kWorld, 1>& slice) {
    R4D_ROLLED
    for (u32 step = 0; slice.has(step); ++step) {
      const auto input = slice.tile(launch.input, step);
      if (!slice.pulls()) {
        slice.copy(input, slice.peers([&](Peer peer) { return slice.outgoing(peer, input); }));
        if (!slice.meet()) return false;
      }
      slice.template reduce_ranks<Reducer>(input, only(slice.tile(launch.output, step)));
      if (!slice.pulls()) slice.discard_incoming();
    }
    return !slice.pulls() || slice.meet(false);
  });
}

}  // namespace r4d

R4D_REDUCING_KERNEL(allreduce_flag)
