// Two-shot all-reduce: of each W tiles, rank r sums tile r and sends the result to all.
// On the wire: 2 * (W - 1) / W * bytes from each rank. One meeting serves both the sums of one step
// and the inputs of the next; with all arrays shared there is only the last.
//
// In place: only rank r reads tile r of any input, and it has done so before anyone has its result.
#include "variants.h"
#include "walk.h"

namespace r4d {

template <u32 kWorld, class Reducer>
R4D_FN void allreduce_twoshot(const Launch& launch) {
  constexpr u32 kInputs = 0, kSums = 1;
  const u32 me = launch.rank, world = world_of<kWorld>(launch);
  for_each_slice<kWorld, 2>(launch, world, 1, [&](Slice<kWorld, 2>& slice) {
    R4D_ROLLED
    for (u32 step = 0;; ++step) {
      const bool is_past_end = !slice.has(step);
      const bool sends_inputs = !is_past_end && !slice.pulls(),
                 awaits_sums = step > 0 && !slice.pushes();
      const auto input = [&](u32 rank) { return slice.tile(launch.input, step, rank); };
      if (sends_inputs) {
        slice.template copy_peers<Passing::Source>(
            input, [&](Peer peer) { return slice.outgoing(peer, input(peer), kInputs); });
      }
      if ((sends_inputs || awaits_sums || is_past_end) && !slice.meet()) return false;
      if (awaits_sums) {
        const auto output = [&](u32 rank) { return slice.tile(launch.output, step - 1, rank); };
        slice.template copy_peers<Passing::Target>(
            [&](Peer peer) { return slice.incoming(peer, output(peer), kSums); }, output);
        slice.discard_incoming(kSums);
      }
      if (is_past_end) return true;

      const auto sums = slice.tile(launch.output, step, me);
      slice.template reduce_ranks<Reducer>(
          input(me), tiles(world, [&](u32 rank) { return slice.target(rank, sums, kSums); }));
      if (sends_inputs) slice.discard_incoming(kInputs);
    }
  });
}

}  // namespace r4d

R4D_REDUCING_KERNEL(allreduce_twoshot)
