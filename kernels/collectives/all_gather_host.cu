// All-gather through host memory. A block sends its tile of one step while it gathers those of the
// step before. On the wire: each rank writes its shard once, and reads W - 1 shards.
#include "core/instances.h"
#include "sync/host_flag.h"

namespace r4d {

R4D_FN void all_gather_host(const Launch& launch) {
  for_each_host_channel(launch, 1, launch.world, [&](HostChannel& channel) {
    const auto shard = [&](u32 rank, u32 step) {
      return channel.tile(launch.output + rank * launch.stride, step);
    };
    return channel.one_shot(
        1,
        [&](u32 step) {
          channel.copy(channel.tile(launch.input, step),
                       channel.own_and_all(step, shard(launch.rank, step)));
        },
        [&](u32 step) { channel.gather(step, [&](u32 rank) { return shard(rank, step); }); });
  });
}

}  // namespace r4d

R4D_SINGLE_KERNEL(all_gather_host)
