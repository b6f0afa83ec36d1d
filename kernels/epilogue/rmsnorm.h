// The epilogue that adds a residual to a row of sums, normalises it, and perhaps converts it to
// fp8.
#pragma once

#include "codec/fp8.h"
#include "core/arrays.h"
#include "core/sum.h"
#include "epilogue/row_stats.h"

namespace r4d {

// One pack of a row, with the residual added and the weights applied, but not yet normalised.
template <class Type>
struct WeightedPack {
  WeightedPack() = default;
  R4D_FN WeightedPack(Pack sum, Pack residual, const float* gains) {
    float values[8], added[8];
    widen_pack<Type>(sum, values), widen_pack<Type>(residual, added);
    R4D_UNROLL
    for (u32 k = 0; k < 8; ++k) {
      values[k] += added[k];
      weighted[k] = values[k] * gains[k];
      const RowStats own{values[k] * values[k], magnitude_bits(weighted[k])};
      stats = k ? RowStats::join(stats, own) : own;
    }
    residual_out = narrow_pack<Type>(values);
  }

  float weighted[8];
  Pack residual_out;
  RowStats stats;
};

// Access to pack `i` of an array whose rows are whole packs.
template <u32 kWorld>
struct RowArray {
  static R4D_FN Pack load(const void* array, u32 i) {
    return ArrayOf<kWorld>(u64(array), (i + 1) * PACK_BYTES).load(i);
  }
  static R4D_FN void store(void* array, u32 i, Pack pack) {
    ArrayOf<kWorld>(u64(array), (i + 1) * PACK_BYTES).store(i, pack);
  }
  // In an fp8 array, the eight values of a pack take 8 bytes.
  static R4D_FN void store(void* array, u32 i, u64 bytes) {
    if (kWorld != kAnyWorld || u64(array) % 8 == 0)
      return store_local(static_cast<u64*>(array) + i, bytes);
    store_unaligned(static_cast<u8*>(array) + i * 8, 8, 0, bit_cast<Pack>(Halves{bytes, 0}));
  }
};

// The scale that takes values up to `peak` to fp8's range.
R4D_FN float fp8_scale(float peak, bool multiplies = false) {
  return most(multiplies ? peak * (1 / kMostFp8) : peak / kMostFp8, 1 / (kMostFp8 * 512));
}

R4D_FN void store_scale(const r4d_rmsnorm& call, u32 i, float scale) {
  store_local(reinterpret_cast<u32*>(call.scale_out) + i, Fp32::narrow({scale, 0}));
}

// The bits of the largest magnitude in a pack. Without their signs, 16-bit floats sort like
// integers, and NaN is the largest.
R4D_FN u32 peak_of(Pack pack) {
  u32 peak = 0;
  R4D_UNROLL
  for (u32 word : pack.word) peak = most(peak, most(word & 0x7fff, word >> 16 & 0x7fff));
  return peak;
}

// On a GPU, an instance for a fixed rank count has a thread for each pack of a row, and keeps that
// pack in registers. Otherwise the threads loop.
template <u32 kWorld>
constexpr bool kNormLoops = kWorld == kAnyWorld || kWarpSize < NORM_GROUP_PACKS;

template <u32 kWorld>
struct NormSharedMemory {
  RowStatsTable stats;
  // If the threads loop, a row of sums, and then of normalised values.
  Pack row[kNormLoops<kWorld> ? NORM_ROW_PACKS : 1];
};

// Whether a launch is that of most decode steps: `HAS_PLAIN_NORM`, and a row for each cluster. The
// tests for all else would cost it a fifth of its time.
R4D_FN bool is_plain_norm(const Launch& launch) {
  return bool(launch.options & HAS_PLAIN_NORM) &
         (u32(launch.stride >> 32) * cluster_blocks() == blocks());
}

R4D_FN u32 row_packs(const Launch& launch) { return u32(launch.stride) / PACK_BYTES; }
R4D_FN u32 thread_in_cluster() { return block_in_cluster() * threads() + thread(); }

// A cluster takes whole rows. Every thread must make each call.
template <u32 kWorld, class Type, bool kIsPlain>
class RmsNorm {
 public:
  static constexpr bool kLoops = kNormLoops<kWorld>;
  using Shared = NormSharedMemory<kWorld>;

  R4D_FN RmsNorm(const Launch& launch, Shared& shared)
      : packs(row_packs(launch)),
        first(thread_in_cluster()),
        first_row(cluster()),
        call_(launch.tail.norm.call),
        multiplies_(launch.tail.norm.multiplies),
        eps_(launch.tail.norm.eps),
        shared_(shared) {
    shared.stats.prepare(segments());
  }

  // Starts the loads that a row needs, so that they are in flight during the exchange. It must come
  // before each `finish_row`.
  R4D_FN void start_loads(u32 row) {
    if constexpr (!kLoops) load(row, least(first, packs - 1));
    static_scale_ = !kIsPlain && call_.scale ? load_local(call_.scale) : 1;
  }

  // The cluster's next row, or 0 if there is none.
  R4D_FN u32 row_after(u32 row) const {
    return !kIsPlain && row + clusters() < u32(call_.rows) ? row + clusters() : 0;
  }
  // Calls `visit(k)` for each of this thread's packs of a row.
  template <class Visit>
  R4D_FN void each_pack(Visit visit) const {
    each_segment([&](u32 k) {
      if (k < packs) visit(k);
    });
  }

  // `sum_of(k)` gives the ranks' sum for pack `k` of the row, and is called once for each. After a
  // fault that sum is NaN, and so then is the whole row. A block-wide barrier must come between two
  // rows.
  template <class SumOf>
  R4D_FN void finish_row(u32 row, SumOf sum_of) {
    WeightedPack<Type> part;
    if (kLoops) shared_.stats.await_cluster();
    each_segment([&](u32 k) {
      Pack sum{};
      if constexpr (kLoops) load(row, least(k, packs - 1));
      if (k < packs) sum = sum_of(k);
      if (kLoops && k < packs) shared_.row[k] = sum;
      part = weighted(k, sum);
      // After the exchange, the cluster's other blocks have long been ready.
      if (!kLoops) shared_.stats.await_cluster();
      shared_.stats.template add<!kIsPlain>(k / kWarpSize, segments(),
                                            k < packs ? part.stats : RowStats{});
    });
    if (!kLoops && first < packs) store_residual(row * packs + first, part);
    const RowStats stats = shared_.stats.template total<!kIsPlain>(segments());

    const float factor = 1 / square_root(stats.squares / (packs * 8) + eps_);
    float scale = static_scale_;
    if (!kIsPlain && call_.scale_out && !call_.group_size) {
      const float peak = Type::widen(Type::narrow({bit_cast<float>(stats.peak) * factor, 0})).low;
      scale = fp8_scale(peak, multiplies_);
      if (first == 0) store_scale(call_, row, scale);
    }
    each_segment([&](u32 k) {
      const u32 i = row * packs + k;
      if (kLoops && k < packs) load(row, k), part = weighted(k, shared_.row[k]);
      R4D_UNROLL
      for (float& value : part.weighted) value *= factor;
      const Pack normed = narrow_pack<Type>(part.weighted);
      // A row is whole groups, but its last segment may be only half full.
      u32 peak = 0;
      if constexpr (!kLoops && !kIsPlain) {
        const auto larger = [](u32 a, u32 b) { return most(a, b); };
        if (call_.group_size) peak = warp_fold<NORM_GROUP_PACKS>(peak_of(normed), larger);
      }
      if (k >= packs) return;
      if (kLoops) store_residual(i, part);
      if (kLoops && call_.group_size) {
        shared_.row[k] = normed;
      } else if (is_fp8()) {
        store_fp8(i, normed, call_.group_size ? scale_of_group(i, peak) : scale);
      } else {
        Io::store(call_.out, i, normed);
      }
    });
    if (kLoops && call_.group_size) store_in_groups(row);
  }

  // The packs in a row, and this thread's first; and the cluster's first row.
  const u32 packs, first, first_row;

 private:
  using Io = RowArray<kWorld>;

  R4D_FN u32 segments() const { return (packs + kWarpSize - 1) / kWarpSize; }
  // `each_pack` for whole warps, so `k` may lie just past the row's end.
  template <class Visit>
  R4D_FN void each_segment(Visit visit) const {
    if constexpr (kLoops) {
      R4D_ROLLED
      for (u32 k = first; k < segments() * kWarpSize; k += cluster_blocks() * threads()) visit(k);
    } else {
      visit(first);
    }
  }

  R4D_FN bool is_fp8() const { return !kIsPlain && (u64(call_.scale_out) | u64(call_.scale)); }
  R4D_FN bool has_fp32_weight() const { return !kIsPlain && call_.fp32_weight; }

  // fp32 weights take two packs, of which this loads the first.
  R4D_FN void load(u32 row, u32 k) {
    weights_ = Io::load(call_.weight, k << has_fp32_weight());
    // Adding -0.0 changes no value.
    constexpr u32 kMinusZeros = 0x80008000;
    residual_ = kIsPlain || call_.residual
                    ? Io::load(call_.residual, row * packs + k)
                    : Pack{{kMinusZeros, kMinusZeros, kMinusZeros, kMinusZeros}};
  }
  R4D_FN WeightedPack<Type> weighted(u32 k, Pack sum) const {
    float gains[8];
    widen_pack<Type>(weights_, gains);
    if (R4D_RARELY(has_fp32_weight())) {
      const Pack second = Io::load(call_.weight, 2 * least(k, packs - 1) + 1);
      R4D_UNROLL
      for (u32 n = 0; n < 8; ++n)
        gains[n] = bit_cast<float>((n < 4 ? weights_ : second).word[n % 4]);
    }
    R4D_UNROLL
    for (float& gain : gains) gain += call_.unit_offset ? 1.0f : -0.0f;
    return WeightedPack<Type>(sum, residual_, gains);
  }

  R4D_FN void store_residual(u32 i, const WeightedPack<Type>& part) const {
    if (kIsPlain || call_.residual_out) Io::store(call_.residual_out, i, part.residual_out);
  }
  R4D_FN void store_fp8(u32 i, Pack normed, float scale) const {
    float values[8];
    widen_pack<Type>(normed, values);
    Io::store(call_.out, i, to_fp8(values, 1 / scale));
  }
  // The scale of pack `i`, whose group has this `peak_of`. The group's first pack also stores it.
  R4D_FN float scale_of_group(u32 i, u32 peak) const {
    const float scale = fp8_scale(Type::widen(peak).low);
    if (i % NORM_GROUP_PACKS == 0) store_scale(call_, i / NORM_GROUP_PACKS, scale);
    return scale;
  }
  // Converts the row that lies in shared memory.
  R4D_FN void store_in_groups(u32 row) const {
    sync_block();
    each_pack([&](u32 k) {
      u32 peak = 0;
      R4D_ROLLED
      for (u32 j = 0; j < NORM_GROUP_PACKS; ++j)
        peak = most(peak, peak_of(shared_.row[k - k % NORM_GROUP_PACKS + j]));
      store_fp8(row * packs + k, shared_.row[k], scale_of_group(row * packs + k, peak));
    });
  }

  const r4d_rmsnorm& call_;
  const bool multiplies_;
  const float eps_;
  Shared& shared_;
  Pack weights_, residual_;
  float static_scale_;
};

}  // namespace r4d
