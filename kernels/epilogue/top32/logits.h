// One row of this rank's logits, with their bias, as keys that sort like the tokens.
#pragma once

#include "core/span.h"
#include "core/sum.h"

namespace r4d {

// The logit's bits in their numeric order above, and the id reversed below, so ties go to the lower
// id. -0.0 counts as 0.0, and NaN as the largest of all.
R4D_FN u64 key_of(float logit, u32 id) {
  const u32 bits = Fp32::narrow({logit + 0.0f, 0});
  return u64{bits >> 31 ? ~bits : bits | 0x80000000} << 32 | ~id;
}
R4D_FN u32 id_in(u64 key) { return ~u32(key); }
R4D_FN float logit_in(u64 key) {
  const u32 bits = key >> 32;
  return bit_cast<float>(bits >> 31 ? bits & 0x7fffffff : ~bits);
}

template <class T>
R4D_FN T element(const void* array, int64_t i) {
  return load_local(static_cast<const T*>(array) + i);
}
R4D_FN float bf16_at(const void* array, u32 i) {
  return Bf16::widen(element<uint16_t>(array, i)).low;
}
// Row `row` of a matrix whose rows are `stride` elements apart. The stride may be negative.
R4D_FN const void* row_of(const void* first, u64 row, u64 stride, u32 element_bytes) {
  return reinterpret_cast<const void*>(u64(first) + row * stride * element_bytes);
}
// Element `i` of an array of i32 or i64.
R4D_FN int64_t integer(const void* array, int64_t i, Dtype dtype) {
  return dtype == Dtype::I64 ? element<int64_t>(array, i) : element<int32_t>(array, i);
}

// The dot product of two bf16 vectors, in fp32, from left to right.
R4D_FN float dot(const void* left, const void* right, u32 bytes) {
  const Span a(reinterpret_cast<u64>(left), bytes), b(reinterpret_cast<u64>(right), bytes);
  float total = 0;
  const auto add = [&](Pack x, Pack y) {
    float xs[8], ys[8];
    widen_pack<Bf16>(x, xs), widen_pack<Bf16>(y, ys);
    R4D_UNROLL
    for (u32 k = 0; k < 8; ++k) total += xs[k] * ys[k];
  };
  constexpr u32 kInFlight = 4;
  u32 i = 0;
  R4D_ROLLED
  for (; i + kInFlight <= least(a.aligned_packs(), b.aligned_packs()); i += kInFlight) {
    Pack got[kInFlight];
    R4D_UNROLL
    for (u32 k = 0; k < kInFlight; ++k) got[k] = b.load(Aligned{i + k});
    R4D_UNROLL
    for (u32 k = 0; k < kInFlight; ++k) add(a.load(Aligned{i + k}), got[k]);
  }
  R4D_ROLLED
  for (i *= 8; i < bytes / 2; ++i) total += bf16_at(left, i) * bf16_at(right, i);
  return total;
}

class Logits {
 public:
  R4D_FN Logits(const Launch& launch, u32 row)
      : call_(launch.tail.sampler.call),
        markov_(launch.tail.sampler.markov),
        dtype_(launch.dtype),
        logits_(row_of(call_.logits, row, call_.logits_stride, dtype_ == Dtype::Fp32 ? 4 : 2)) {
    if (!call_.markov) return;
    const u64 token = integer(markov_.previous, u64{row} * markov_.previous_stride,
                              Dtype(markov_.previous_dtype));
    slot_ = token < markov_.vocab_size
                ? integer(markov_.slot_of_token, token, Dtype(markov_.slot_dtype))
                : markov_.slots;
    previous_ = token;
  }

  R4D_FN u32 previous() const { return previous_; }

  // The key of entry `i` of the shard, or 0 past its end.
  R4D_FN u64 key(u32 i) const {
    return i < u32(call_.shard_size) ? key_of(biased(i), u32(call_.vocab_offset) + i) : 0;
  }

 private:
  static R4D_FN float rounded(float x) { return Bf16::widen(Bf16::narrow({x, 0})).low; }

  R4D_FN float biased(u32 i) const {
    if (dtype_ == Dtype::Fp32) return element<float>(logits_, i);
    if (dtype_ == Dtype::Fp16) return Fp16::widen(element<uint16_t>(logits_, i)).low;
    const float base = bf16_at(logits_, i);
    if (!call_.markov) return base;
    // A previous token or a slot that does not exist makes the row invalid.
    if (slot_ >= int64_t(markov_.slots)) return bit_cast<float>(~0u);
    if (slot_ >= 0)
      return rounded(base + bf16_at(row_of(markov_.cache, slot_, markov_.cache_stride, 2), i));
    const u32 rank = markov_.rank;
    const float bias =
        dot(row_of(markov_.w1, previous_, rank, 2), row_of(markov_.w2, i, rank, 2), 2 * rank);
    return rounded(base + rounded(bias));
  }

  const r4d_sampling& call_;
  const r4d_markov& markov_;
  const Dtype dtype_;
  const void* const logits_;
  u32 previous_ = 0;
  int64_t slot_ = 0;
};

}  // namespace r4d
