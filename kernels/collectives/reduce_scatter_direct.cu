// Reduce-scatter: tile by tile, send each peer its shard, pass a barrier, and sum. If the inputs
// are registered, read them directly. On the wire: W - 1 shards from each rank.
#include "core/instances.h"
#include "sync/channels.h"

namespace r4d {

template <u32 kWorld, class Reducer>
R4D_FN void reduce_scatter_direct(const Launch& launch) {
  for_each_channel<kWorld, 1>(launch, 1, 1, [&](Channel<kWorld, 1>& channel) {
    R4D_ROLLED
    for (u32 step = 0; channel.has(step); ++step) {
      const auto shard = [&](u32 rank) {
        return channel.tile(launch.input + rank * launch.stride, step);
      };
      const auto own = shard(launch.rank);
      if (!channel.reads_remotely()) {
        channel.template copy_peers<Streaming::Source>(
            shard, [&](Peer peer) { return channel.outgoing(peer, own); });
        if (!channel.barrier()) return false;
      }
      channel.template reduce_ranks<Reducer>(own, only(channel.tile(launch.output, step)));
      if (!channel.reads_remotely()) channel.discard_incoming();
    }
    return !channel.reads_remotely() || channel.barrier(false);
  });
}

}  // namespace r4d

R4D_REDUCING_KERNEL(reduce_scatter_direct)
