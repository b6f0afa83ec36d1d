// One-shot all-reduce: tile by tile, send to every peer, meet, and sum. If the inputs are shared,
// read them where they lie; a rank that works in place does not offer its input.
// On the wire: (W - 1) * bytes from each rank, and a meeting for each step.
#include "variants.h"
#include "walk.h"

namespace r4d {

template <class Reducer>
R4D_FN void allreduce_flag(const Launch& launch) {
  for_each_slice<1>(launch, 1, 1, [&](Slice<1>& slice) {
    for (u32 step = 0; slice.has(step); ++step) {
      const Tile input = slice.tile(launch.input, step);
      if (!slice.pulls()) {
        slice.copy(input, slice.peers(
                              [&](u32 peer) { return Tile(slice.outgoing(peer), input.bytes()); }));
        if (!slice.meet()) return false;
      }
      const auto source = [&](u32 rank) {
        if (slice.pulls()) return slice.tile(slice.input_of(rank), step);
        return rank == launch.rank ? input : Tile(slice.incoming(rank), input.bytes());
      };
      slice.reduce_ranks<Reducer>(source, only(slice.tile(launch.output, step)));
    }
    return !slice.pulls() || slice.meet();
  });
}

}  // namespace r4d

R4D_TILED_REDUCING_KERNEL(allreduce_flag)
