// All-gather: write this rank's shard into shared outputs, or else read shared inputs, or else go
// tile by tile through the scratch. On the wire: W - 1 shards from each rank.
#include "variants.h"
#include "walk.h"

namespace r4d {

template <u32 kWorld>
R4D_FN void all_gather_direct(const Launch& launch) {
  const u32 me = launch.rank;
  // In place, peers may be reading this rank's shard of its output.
  const bool is_in_place = launch.input == launch.output + me * launch.stride;
  for_each_slice<kWorld, 1>(launch, 1, launch.world, [&](Slice<kWorld, 1>& slice) {
    const bool stages = !slice.pushes() && !slice.pulls();
    R4D_ROLLED
    for (u32 step = 0; slice.has(step); ++step) {
      const auto shard = [&](u32 rank) {
        return slice.tile(launch.output + rank * launch.stride, step);
      };
      const auto input = slice.tile(launch.input, step), own = shard(me);
      if (stages || slice.pushes()) {
        const auto target = [&](Peer peer) { return slice.target(peer, own); };
        slice.copy(input, slice.peers_and(target, own, is_in_place));
      } else if (!is_in_place) {
        slice.copy(input, only(own));
      }
      if (slice.pushes()) continue;
      if (stages && !slice.meet()) return false;
      slice.template copy_peers<Passing::Target>(
          [&](Peer peer) { return slice.source(peer, input); }, shard);
      if (stages) slice.discard_incoming();
    }
    return stages || slice.meet(slice.pushes());
  });
}

}  // namespace r4d

R4D_GATHERING_KERNEL(all_gather_direct)
