// Reduce-scatter through host memory. A block sends the shards' tiles of one step while it sums
// those of the step before. On the wire: each rank writes W - 1 shards, and reads as many.
#include "core/instances.h"
#include "sync/host_flag.h"

namespace r4d {

R4D_FN void reduce_scatter_host(const Launch& launch) {
  for_each_host_channel(launch, 1, 1, [&](HostChannel& channel) {
    const auto shard = [&](u32 rank, u32 step) {
      return channel.tile(launch.input + rank * launch.stride, step);
    };
    return channel.one_shot(
        channel.round.peers(),
        [&](u32 step) { channel.scatter(step, [&](u32 rank) { return shard(rank, step); }); },
        [&](u32 step) {
          channel.sum(step, shard(launch.rank, step), only(channel.tile(launch.output, step)));
        });
  });
}

}  // namespace r4d

R4D_SINGLE_KERNEL(reduce_scatter_host)
