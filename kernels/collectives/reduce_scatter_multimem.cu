// Reduce-scatter in the switch: copy the input to the scratch, pass a barrier, and load this rank's
// shard already summed. On the wire: W shards from each rank, and one to it.
#include "collectives/multimem_tiles.h"
#include "core/instances.h"

namespace r4d {

template <class Type>
R4D_FN void reduce_scatter_multimem(const Launch& launch) {
  for_each_channel<kAnyWorld, 1>(launch, 1, 1, [&](Channel<kAnyWorld, 1>& channel) {
    const Multicast multicast(launch);
    for (u32 step = 0; channel.has(step); ++step) {
      copy_to_scratch(channel, [&](u32 rank) {
        return channel.tile(launch.input + rank * launch.stride, step);
      });
      if (!barrier_across_aliases(multicast, channel)) return false;
      const Tile output = channel.tile(launch.output, step);
      sum_in_switch<Type>(multicast, channel.own_scratch(launch.rank) + channel.last_step(),
                          output.packs(), [&](u32 i, Pack sum) {
                            i < output.aligned_packs() ? output.store(Aligned{i}, sum)
                                                       : output.store(i, sum);
                          });
    }
    // Once this kernel has ended, the application may close, which unbinds the scratch that the
    // peers are summing.
    return barrier_across_aliases(multicast, channel);
  });
}

}  // namespace r4d

R4D_NOT_FOR_AMD
R4D_FLOAT_SUM_KERNEL(reduce_scatter_multimem)
