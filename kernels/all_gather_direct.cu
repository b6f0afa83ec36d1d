// All-gather: write this rank's shard into shared outputs, or else read shared inputs, or else go
// tile by tile through the scratch. On the wire: W - 1 shards from each rank.
#include "variants.h"
#include "walk.h"

namespace r4d {

R4D_FN void all_gather_direct(const Launch& launch) {
  const u32 me = launch.rank;
  // In place, peers may be reading this rank's shard of its output.
  const u32 own_copies = launch.input != launch.output + me * launch.stride;
  for_each_slice<1>(launch, 1, launch.world, [&](Slice<1>& slice) {
    const bool stages = !slice.pushes() && !slice.pulls();
    const u32 sends = stages || slice.pushes() ? slice.round.peers() : 0;
    for (u32 step = 0; slice.has(step); ++step) {
      const auto shard = [&](u64 output, u32 rank) {
        return slice.tile(output + rank * launch.stride, step);
      };
      const auto target = [&](u32 lane) {
        if (lane == sends) return shard(launch.output, me);
        const u32 peer = slice.round.peer_in(lane);
        return stages ? Tile(slice.outgoing(peer), slice.bytes(step))
                      : shard(slice.output_of(peer), me);
      };
      slice.copy(slice.tile(launch.input, step), tiles(sends + own_copies, target));
      if (slice.pushes()) continue;
      if (stages && !slice.meet()) return false;
      const auto source = [&](u32 peer) {
        return stages ? Tile(slice.incoming(peer), slice.bytes(step))
                      : slice.tile(slice.input_of(peer), step);
      };
      slice.copy_peers(source, [&](u32 peer) { return shard(launch.output, peer); });
    }
    return stages || slice.meet();
  });
}

}  // namespace r4d

R4D_SINGLE_KERNEL(all_gather_direct)
