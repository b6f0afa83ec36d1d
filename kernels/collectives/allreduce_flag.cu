// One-shot all-reduce: tile by tile, send to every peer, pass a barrier, and sum. If the inputs are
// registered, read them directly. A rank that works in place reports its input as unregistered. On
// the wire: (W - 1) * bytes from each rank, and a barrier for each step.
#include "core/instances.h"
#include "sync/channels.h"

namespace r4d {

template <u32 kWorld, class Reducer>
R4D_FN void allreduce_flag(const Launch& launch) {
  for_each_channel<kWorld, 1>(launch, 1, 1, [&](Channel<kWorld, 1>& channel) {
    R4D_ROLLED
    for (u32 step = 0; channel.has(step); ++step) {
      const auto input = channel.tile(launch.input, step);
      if (!channel.reads_remotely()) {
        channel.copy(input,
                     channel.peers([&](Peer peer) { return channel.outgoing(peer, input); }));
        if (!channel.barrier()) return false;
      }
      channel.template reduce_ranks<Reducer>(input, only(channel.tile(launch.output, step)));
      if (!channel.reads_remotely()) channel.discard_incoming();
    }
    return !channel.reads_remotely() || channel.barrier(false);
  });
}

}  // namespace r4d

R4D_REDUCING_KERNEL(allreduce_flag)
