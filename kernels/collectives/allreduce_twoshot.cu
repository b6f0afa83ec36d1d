// Two-shot all-reduce: of each W tiles, rank r sums tile r and sends the result to all.
// On the wire: 2 * (W - 1) / W * bytes from each rank. One barrier serves both the sums of one step
// and the inputs of the next; with all arrays registered there is only the last.
//
// In place: only rank r reads tile r of any input, and it has done so before anyone has its result.
#include "core/instances.h"
#include "sync/channels.h"

namespace r4d {

template <u32 kWorld, class Reducer>
R4D_FN void allreduce_twoshot(const Launch& launch) {
  constexpr u32 kInputs = 0, kSums = 1;
  const u32 me = launch.rank, world = world_of<kWorld>(launch);
  for_each_channel<kWorld, 2>(launch, world, 1, [&](Channel<kWorld, 2>& channel) {
    R4D_ROLLED
    for (u32 step = 0;; ++step) {
      const bool is_past_end = !channel.has(step);
      const bool sends_inputs = !is_past_end && !channel.reads_remotely(),
                 awaits_sums = step > 0 && !channel.writes_remotely();
      const auto input = [&](u32 rank) { return channel.tile(launch.input, step, rank); };
      if (sends_inputs) {
        channel.template copy_peers<Streaming::Source>(
            input, [&](Peer peer) { return channel.outgoing(peer, input(peer), kInputs); });
      }
      if ((sends_inputs || awaits_sums || is_past_end) && !channel.barrier()) return false;
      if (awaits_sums) {
        const auto output = [&](u32 rank) { return channel.tile(launch.output, step - 1, rank); };
        channel.template copy_peers<Streaming::Target>(
            [&](Peer peer) { return channel.incoming(peer, output(peer), kSums); }, output);
        channel.discard_incoming(kSums);
      }
      if (is_past_end) return true;

      const auto sums = channel.tile(launch.output, step, me);
      channel.template reduce_ranks<Reducer>(
          input(me), tiles(world, [&](u32 rank) { return channel.target(rank, sums, kSums); }));
      if (sends_inputs) channel.discard_incoming(kInputs);
    }
  });
}

}  // namespace r4d

R4D_REDUCING_KERNEL(allreduce_twoshot)
