// Reduce-scatter: tile by tile, send each peer its shard, meet, and sum. If the inputs are shared,
// read them where they lie. On the wire: W - 1 shards from each rank.
#include "variants.h"
#include "walk.h"

namespace r4d {

template <class Reducer>
R4D_FN void reduce_scatter_direct(const Launch& launch) {
  for_each_slice<1>(launch, 1, 1, [&](Slice<1>& slice) {
    for (u32 step = 0; slice.has(step); ++step) {
      const auto shard = [&](u64 input, u32 rank) {
        return slice.tile(input + rank * launch.stride, step);
      };
      if (!slice.pulls()) {
        slice.copy_peers([&](u32 peer) { return shard(launch.input, peer); },
                         [&](u32 peer) { return Tile(slice.outgoing(peer), slice.bytes(step)); });
        if (!slice.meet()) return false;
      }
      const auto source = [&](u32 rank) {
        if (rank == launch.rank) return shard(launch.input, rank);
        if (slice.pulls()) return shard(slice.input_of(rank), launch.rank);
        return Tile(slice.incoming(rank), slice.bytes(step));
      };
      slice.reduce_ranks<Reducer>(source, only(slice.tile(launch.output, step)));
    }
    return !slice.pulls() || slice.meet();
  });
}

}  // namespace r4d

R4D_TILED_REDUCING_KERNEL(reduce_scatter_direct)
