// All-gather: write this rank's shard into registered outputs, or else read registered inputs, or
// else go tile by tile through the scratch. On the wire: W - 1 shards from each rank.
#include "core/instances.h"
#include "sync/channels.h"

namespace r4d {

template <u32 kWorld>
R4D_FN void all_gather_direct(const Launch& launch) {
  const u32 me = launch.rank;
  // In place, peers may be reading this rank's shard of its output.
  const bool is_in_place = launch.input == launch.output + me * launch.stride;
  for_each_channel<kWorld, 1>(launch, 1, launch.world, [&](Channel<kWorld, 1>& channel) {
    const bool uses_scratch = !channel.writes_remotely() && !channel.reads_remotely();
    R4D_ROLLED
    for (u32 step = 0; channel.has(step); ++step) {
      const auto shard = [&](u32 rank) {
        return channel.tile(launch.output + rank * launch.stride, step);
      };
      const auto input = channel.tile(launch.input, step), own = shard(me);
      if (uses_scratch || channel.writes_remotely()) {
        const auto target = [&](Peer peer) { return channel.target(peer, own); };
        channel.copy(input, channel.peers_and(target, own, is_in_place));
      } else if (!is_in_place) {
        channel.copy(input, only(own));
      }
      if (channel.writes_remotely()) continue;
      if (uses_scratch && !channel.barrier()) return false;
      channel.template copy_peers<Streaming::Target>(
          [&](Peer peer) { return channel.source(peer, input); }, shard);
      if (uses_scratch) channel.discard_incoming();
    }
    return uses_scratch || channel.barrier(channel.writes_remotely());
  });
}

}  // namespace r4d

R4D_COPYING_KERNEL(all_gather_direct)
