// Two-shot all-reduce through host memory: of each W tiles, rank r sums tile r for all.
// On the wire: each rank writes its bytes once, and reads 2 * (W - 1) / W times as many.
#include "core/instances.h"
#include "sync/host_flag.h"

namespace r4d {

R4D_FN void allreduce_twoshot_host(const Launch& launch) {
  for_each_host_channel(launch, launch.world, 1, [&](HostChannel& channel) {
    const auto output = [&](u32 step, u32 rank) { return channel.tile(launch.output, step, rank); };
    return channel.two_shot(
        [&](u32 step) {
          channel.scatter(step, [&](u32 rank) { return channel.tile(launch.input, step, rank); });
        },
        [&](u32 step) {
          channel.sum(step, channel.tile(launch.input, step, launch.rank),
                      channel.own_and_all(step, output(step, launch.rank)));
        },
        [&](u32 step) { channel.gather(step, [&](u32 rank) { return output(step, rank); }); });
  });
}

}  // namespace r4d

R4D_SINGLE_KERNEL(allreduce_twoshot_host)
