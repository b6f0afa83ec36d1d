// Two-shot all-reduce in the switch (NVLS): of each W tiles, rank r loads tile r already summed,
// and stores it to all. One rank makes each sum, so all get the same bits, though not the exact
// ones. On the wire: (1 + 1 / W) * bytes in each direction.
#include "collectives/multimem_tiles.h"
#include "core/instances.h"

namespace r4d {

template <class Type>
R4D_FN void allreduce_multimem(const Launch& launch) {
  constexpr u32 kSums = 1;
  for_each_channel<kAnyWorld, 2>(launch, launch.world, 1, [&](Channel<kAnyWorld, 2>& channel) {
    const Multicast multicast(launch);
    for (u32 step = 0;; ++step) {
      if (channel.has(step)) {
        copy_to_scratch(channel, [&](u32 rank) { return channel.tile(launch.input, step, rank); });
      }
      if (!barrier_across_aliases(multicast, channel)) return false;
      if (step > 0) {
        copy_each(
            channel.list, launch.world,
            [&](u32 rank) {
              return Tile(channel.own_scratch(rank) + channel.last_step(kSums),
                          channel.tile(0, step - 1, rank).bytes());
            },
            [&](u32 rank) { return channel.tile(launch.output, step - 1, rank); });
      }
      if (!channel.has(step)) return true;

      const u32 packs = channel.tile(0, step, launch.rank).packs();
      const u64 summed = channel.own_scratch(launch.rank) + channel.this_step(kSums);
      sum_in_switch<Type>(multicast, channel.own_scratch(launch.rank) + channel.last_step(), packs,
                          [&](u32 i, Pack sum) { multicast.store(summed + i * PACK_BYTES, sum); });
    }
  });
}

}  // namespace r4d

R4D_NOT_FOR_AMD
R4D_FLOAT_SUM_KERNEL(allreduce_multimem)
