// One row of this rank's logits, with their bias, as keys that sort like the tokens.
#pragma once

#include "span.h"
#include "sum.h"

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
R4D_FN T element(u64 array, u64 i) {
  return load_local(reinterpret_cast<const T*>(array) + i);
}
R4D_FN float bf16_at(u64 array, u32 i) { return Bf16::widen(element<uint16_t>(array, i)).low; }
R4D_FN u64 row_of(Strided rows, u64 row) { return rows.first + row * rows.stride; }
R4D_FN int64_t integer(u64 array, u64 i, u32 bytes) {
  return bytes == 8 ? element<int64_t>(array, i) : element<int32_t>(array, i);
}

// Of two bf16 vectors, in fp32, from left to right.
R4D_FN float dot(u64 left, u64 right, u32 bytes) {
  const Span a(left, bytes), b(right, bytes);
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
  for (; i + kInFlight <= least(a.whole(), b.whole()); i += kInFlight) {
    Pack got[kInFlight];
    R4D_UNROLL
    for (u32 k = 0; k < kInFlight; ++k) got[k] = b.load(Whole{i + k});
    R4D_UNROLL
    for (u32 k = 0; k < kInFlight; ++k) add(a.load(Whole{i + k}), got[k]);
  }
  R4D_ROLLED
  for (i *= 8; i < bytes / 2; ++i) total += bf16_at(left, i) * bf16_at(right, i);
  return total;
}

class Logits {
 public:
  R4D_FN Logits(const Launch& launch, u32 row) : launch_(launch), row_(row) {
    const Markov& markov = launch.sampling.markov;
    if (!markov.tokens) return;
    const u64 token = integer(row_of(markov.previous, row), 0, markov.previous_bytes);
    slot_ = token < markov.tokens ? integer(markov.slot_of_token, token, markov.slot_bytes)
                                  : markov.slots;
    previous_ = token;
  }

  R4D_FN u32 previous() const { return previous_; }

  // Of entry `i` of the shard, or 0 past its end.
  R4D_FN u64 key(u32 i) const {
    const Sampling& call = launch_.sampling;
    return i < call.width ? key_of(biased(i), call.offset + i) : 0;
  }

 private:
  static R4D_FN float rounded(float x) { return Bf16::widen(Bf16::narrow({x, 0})).low; }

  R4D_FN float biased(u32 i) const {
    const Markov& markov = launch_.sampling.markov;
    const u64 logits = row_of(launch_.sampling.logits, row_);
    if (launch_.dtype == Dtype::Fp32) return element<float>(logits, i);
    if (launch_.dtype == Dtype::Fp16) return Fp16::widen(element<uint16_t>(logits, i)).low;
    const float base = bf16_at(logits, i);
    if (!markov.tokens) return base;
    // A previous token or a slot that does not exist makes the row invalid.
    if (slot_ >= markov.slots) return bit_cast<float>(~0u);
    if (slot_ >= 0) return rounded(base + bf16_at(row_of(markov.cache, slot_), i));
    const u64 bytes = markov.factor_bytes;
    return rounded(base +
                   rounded(dot(markov.w1 + previous_ * bytes, markov.w2 + i * bytes, bytes)));
  }

  const Launch& launch_;
  const u32 row_;
  u32 previous_ = 0;
  int64_t slot_ = 0;
};

}  // namespace r4d
