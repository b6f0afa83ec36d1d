// Reduce-scatter: tile by tile, send each peer its shard, meet, and sum. If the inputs are shared,
// read them where they lie. On the wire: W - 1 shards from each rank.
#include "variants.h"
#include "walk.h"

namespace r4d {

template <u32 kWorld, class Reducer>
R4D_FN void reduce_scatter_direct(const Launch& launch) {
  for_each_slice<kWorld, 1>(launch, 1, 1, [&](Slice<kWorld, 1>& slice) {
    R4D_ROLLED
    for (u32 step = 0; slice.has(step); ++step) {
      const auto shard = [&](u32 rank) {
        return slice.tile(launch.input + rank * launch.stride, step);
      };
      const auto own = shard(launch.rank);
      if (!slice.pulls()) {
        slice.template copy_peers<Passing::Source>(
            shard, [&](Peer peer) { return slice.outgoing(peer, own); });
        if (!slice.meet()) return false;
      }
      slice.template reduce_ranks<Reducer>(own, only(slice.tile(launch.output, step)));
      if (!slice.pulls()) slice.discard_incoming();
    }
    return !slice.pulls() || slice.meet(false);
  });
}

}  // namespace r4d

R4D_REDUCING_KERNEL(reduce_scatter_direct)
