// Two-shot all-reduce: of each W tiles, rank r sums tile r and sends the result to all.
// On the wire: 2 * (W - 1) / W * bytes from each rank. One meeting serves both the sums of one step
// and the inputs of the next; with all arrays shared there is only the last.
//
// In place: only rank r reads tile r of any input, and it has done so before anyone has its result.
#include "variants.h"
#include "walk.h"

namespace r4d {

template <class Reducer>
R4D_FN void allreduce_twoshot(const Launch& launch) {
  constexpr u32 kInputs = 0, kSums = 1;
  const u32 me = launch.rank;
  for_each_slice<2>(launch, launch.world, 1, [&](Slice<2>& slice) {
    for (u32 step = 0;; ++step) {
      const bool is_past_end = !slice.has(step);
      const bool sends_inputs = !is_past_end && !slice.pulls(),
                 awaits_sums = step > 0 && !slice.pushes();
      if (sends_inputs) {
        slice.copy_peers(
            [&](u32 peer) { return slice.tile(launch.input, step, peer); },
            [&](u32 peer) { return Tile(slice.outgoing(peer, kInputs), slice.bytes(step, peer)); });
      }
      if ((sends_inputs || awaits_sums || is_past_end) && !slice.meet()) return false;
      if (awaits_sums) {
        slice.copy_peers(
            [&](u32 peer) {
              return Tile(slice.incoming(peer, kSums), slice.bytes(step - 1, peer));
            },
            [&](u32 peer) { return slice.tile(launch.output, step - 1, peer); });
      }
      if (is_past_end) return true;

      const auto source = [&](u32 rank) {
        if (rank == me) return slice.tile(launch.input, step, me);
        if (slice.pulls()) return slice.tile(slice.input_of(rank), step, me);
        return Tile(slice.incoming(rank, kInputs), slice.bytes(step, me));
      };
      const auto target = [&](u32 rank) {
        if (rank == me) return slice.tile(launch.output, step, me);
        if (slice.pushes()) return slice.tile(slice.output_of(rank), step, me);
        return Tile(slice.outgoing(rank, kSums), slice.bytes(step, me));
      };
      slice.reduce_ranks<Reducer>(source, tiles(launch.world, target));
    }
  });
}

}  // namespace r4d

R4D_TILED_REDUCING_KERNEL(allreduce_twoshot)
