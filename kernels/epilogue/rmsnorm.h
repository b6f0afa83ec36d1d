// The epilogue that adds a residual to a row of sums, normalises it, and perhaps converts it to
// fp8.
//
// The order of a row's sum of squares follows from the block's size, and the block's size follows
// from the row's length alone. So all ranks get the same bits, whatever the batch.
#pragma once

#include "codec/fp8.h"
#include "core/arrays.h"
#include "core/sum.h"
#include "core/warp.h"

namespace r4d {

// The sum of squares of a row, and the bits of its largest weighted magnitude.
//
// Rounding keeps order, so the largest output is the largest weighted value, scaled and rounded.
// One pass over the block therefore serves both the norm and the fp8 scale.
struct RowStats {
  static R4D_FN RowStats join(RowStats a, RowStats b) {
    return {a.squares + b.squares, most(a.peak, b.peak)};
  }
  float squares;
  u32 peak;
};

// Joins all threads' statistics. Every thread of the block must call it.
R4D_FN RowStats join_block(RowStats own) {
  R4D_SHARED RowStats of_warp[MAX_THREADS / 32];
  const auto join = [](RowStats a, RowStats b) { return RowStats::join(a, b); };
  own = warp_fold<kWarpSize>(own, join);
  if (thread() % kWarpSize == 0) of_warp[warp()] = own;
  sync_block();
  RowStats all{};
  R4D_ROLLED
  for (u32 k = thread() % kWarpSize; k < warps(); k += kWarpSize) all = join(all, of_warp[k]);
  return warp_fold<kWarpSize>(all, join);
}

// The weights for one pack of a row.
struct Weights {
  float at[8];
};

// One pack of a row, with the residual added and the weights applied, but not yet normalised.
template <class Type>
struct WeightedPack {
  WeightedPack() = default;
  R4D_FN WeightedPack(float weight_offset, Pack sum, Pack residual, const Weights& weights) {
    float values[8], added[8];
    widen_pack<Type>(sum, values), widen_pack<Type>(residual, added);
    R4D_UNROLL
    for (u32 k = 0; k < 8; ++k) {
      values[k] += added[k];
      weighted[k] = values[k] * (weight_offset + weights.at[k]);
      stats = RowStats::join(stats, {values[k] * values[k], magnitude_bits(weighted[k])});
    }
    residual_out = narrow_pack<Type>(values);
  }

  float weighted[8];
  Pack residual_out;
  RowStats stats{};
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

// Converts a row to fp8, with a scale for each group. `normed` is the row, in shared memory. Every
// thread of the block must call this.
template <u32 kWorld, class Type>
R4D_FN void store_in_groups(const r4d_rmsnorm& call, u32 row, const Pack* normed) {
  const u32 packs = u32(call.cols) / 8;
  sync_block();
  R4D_ROLLED
  for (u32 k = thread(); k < packs; k += threads()) {
    // Without their signs, 16-bit floats sort like integers, and NaN is the largest.
    u32 peak = 0;
    R4D_ROLLED
    for (u32 j = 0; j < NORM_GROUP_PACKS; ++j) {
      const Pack pack = normed[k - k % NORM_GROUP_PACKS + j];
      R4D_UNROLL
      for (u32 word : pack.word) peak = most(peak, most(word & 0x7fff, word >> 16 & 0x7fff));
    }
    const float scale = fp8_scale(Type::widen(peak).low);
    const u32 i = row * packs + k;
    if (k % NORM_GROUP_PACKS == 0) store_scale(call, i / NORM_GROUP_PACKS, scale);
    float values[8];
    widen_pack<Type>(normed[k], values);
    RowArray<kWorld>::store(call.out, i, to_fp8(values, 1 / scale));
  }
  // The next row reuses the shared memory.
  sync_block();
}

// Finishes one row. `sum_of(i)` gives the ranks' sum for pack `i` of the array, and is called once
// for each pack of the row. After a fault that sum is NaN, and so then is the whole row. Every
// thread of the block must call this, and a block's first row must be number `block()`. Only with
// `kAnyForm` may the call have a static scale, a group size or fp32 weights. The tests for those
// would cost every call about 5%.
template <u32 kWorld, class Type, bool kAnyForm, class SumOf>
R4D_FN void rmsnorm_row(const NormArguments& arguments, u32 row, Pack* sums, SumOf sum_of) {
  const r4d_rmsnorm& call = arguments.call;
  // A thread keeps its last pack of a row in registers, and the sums of any others in `sums`, which
  // is shared memory.
  using Io = RowArray<kWorld>;
  const u32 packs = u32(call.cols) / 8;
  // Adding -0.0 changes no value.
  const float weight_offset = call.unit_offset ? 1.0f : -0.0f;
  const auto residual = [&](u32 i) {
    constexpr u32 kMinusZeros = 0x80008000;
    return call.residual ? Io::load(call.residual, i)
                         : Pack{{kMinusZeros, kMinusZeros, kMinusZeros, kMinusZeros}};
  };
  // fp32 weights take two packs. Only the first load is in flight while the thread waits for the
  // sum.
  const bool is_wide = kAnyForm && call.fp32_weight;
  const bool is_static = kAnyForm && call.scale, has_groups = kAnyForm && call.group_size;
  const auto first_weights = [&](u32 k) { return Io::load(call.weight, k << is_wide); };
  const auto all_weights = [&](u32 k, Pack first) {
    if (is_wide) {
      struct {
        Pack low, high;
      } both{first, Io::load(call.weight, 2 * k + 1)};
      return bit_cast<Weights>(both);
    }
    Weights weights;
    widen_pack<Type>(first, weights.at);
    return weights;
  };

  WeightedPack<Type> part;
  RowStats stats{};
  u32 k = thread();
  R4D_ROLLED
  for (; k < packs; k += threads()) {
    const u32 i = row * packs + k;
    const Pack added = residual(i), weights = first_weights(k);
    const Pack sum = sum_of(i);
    if (k + threads() < packs) sums[k] = sum;
    part = WeightedPack<Type>(weight_offset, sum, added, all_weights(k, weights));
    stats = RowStats::join(stats, part.stats);
  }
  // Other threads may still be reading the previous row's statistics.
  if (row != block()) sync_block();
  stats = join_block(stats);

  const float factor = 1 / square_root(stats.squares / (packs * 8) + float(call.eps));
  float scale = 1;
  if (is_static) {
    scale = load_local(call.scale);
  } else if (call.scale_out && !has_groups) {
    const float peak = Type::widen(Type::narrow({bit_cast<float>(stats.peak) * factor, 0})).low;
    scale = fp8_scale(peak, arguments.multiplies);
    if (thread() == 0) store_scale(call, row, scale);
  }

  R4D_ROLLED
  while (k != thread()) {
    k -= threads();
    const u32 i = row * packs + k;
    if (k + threads() < packs)
      part =
          WeightedPack<Type>(weight_offset, sums[k], residual(i), all_weights(k, first_weights(k)));
    if (call.residual_out) Io::store(call.residual_out, i, part.residual_out);
    R4D_UNROLL
    for (float& value : part.weighted) value *= factor;
    const Pack normed = narrow_pack<Type>(part.weighted);
    if (has_groups) {
      sums[k] = normed;
    } else if (call.scale_out || is_static) {
      widen_pack<Type>(normed, part.weighted);
      Io::store(call.out, i, to_fp8(part.weighted, 1 / scale));
    } else {
      Io::store(call.out, i, normed);
    }
  }
  if (has_groups) store_in_groups<kWorld, Type>(call, row, sums);
}

}  // namespace r4d
