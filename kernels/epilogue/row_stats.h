// A row's sum of squares and its largest magnitude, joined over the threads that share the row.
//
// The order of the sum follows from the row's length alone. A thread sums a pack, a warp folds a
// segment of neighbouring packs as a balanced tree, and the segments are folded likewise. So a row
// has the same bits on every rank, in every batch, and under every kernel and grid.
#pragma once

#include "core/warp.h"

namespace r4d {

// Rounding keeps order, so the largest output is the largest weighted value, scaled and rounded.
// One pass over the row therefore serves both the norm and the fp8 scale.
struct alignas(8) RowStats {
  static R4D_FN RowStats join(RowStats a, RowStats b) {
    return {a.squares + b.squares, most(a.peak, b.peak)};
  }
  float squares;
  // The bits of the largest weighted magnitude.
  u32 peak;
};

// It lies in shared memory. Every thread of the cluster must make each call. A cluster of several
// blocks may take only one row.
class RowStatsTable {
 public:
  R4D_FN void prepare([[maybe_unused]] u32 segments) {
#if R4D_HAS_CLUSTERS
    if (cluster_blocks() == 1) return;
    inbox_.expect(segments * sizeof(RowStats));
#endif
  }
  // It must come once for each row, before any `add`.
  R4D_FN void await_cluster() {
#if R4D_HAS_CLUSTERS
    if (cluster_blocks() > 1) inbox_.await_cluster();
#endif
  }

  // Each lane of a warp gives the statistics of its pack of one segment, which may lie past the
  // end.
  template <bool kWithPeak>
  R4D_FN void add(u32 segment, u32 segments, RowStats of_pack) {
    const RowStats stats = fold<kWithPeak>(of_pack);
#if R4D_HAS_CLUSTERS
    if (cluster_blocks() > 1) {
      if (lane() < cluster_blocks() && segment < segments)
        inbox_.store(lane(), at_ + segment, bit_cast<u64>(stats));
      return;
    }
#endif
    if (lane() == 0 && segment < segments) at_[segment] = stats;
  }

  // The whole row's. A block-wide barrier must come between this and the next row's `add`.
  template <bool kWithPeak>
  R4D_FN RowStats total(u32 segments) {
#if R4D_HAS_CLUSTERS
    cluster_blocks() > 1 ? inbox_.await_bytes() : sync_block();
#else
    sync_block();
#endif
    const auto segment = [&](u32 k) { return k < segments ? at_[k] : RowStats{}; };
    RowStats all = RowStats::join(segment(lane()), segment(lane() + kWarpSize));
    if constexpr (kSegments > 2 * kWarpSize) {
      for (u32 k = lane() + 2 * kWarpSize; k < segments; k += kWarpSize)
        all = RowStats::join(all, at_[k]);
    }
    return fold<kWithPeak>(all);
  }

 private:
  static constexpr u32 kSegments = NORM_ROW_PACKS / kWarpSize;

  static R4D_FN u32 lane() { return thread() % kWarpSize; }
  template <bool kWithPeak>
  static R4D_FN RowStats fold(RowStats own) {
    return {warp_fold<kWarpSize>(own.squares, [](float a, float b) { return a + b; }),
            kWithPeak ? most_in_warp(own.peak) : 0};
  }

  RowStats at_[kSegments];
#if R4D_HAS_CLUSTERS
  ClusterInbox inbox_;
#endif
};

}  // namespace r4d
