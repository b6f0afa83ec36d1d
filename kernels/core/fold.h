// Every dtype with every reduction, chosen at run time. It is exact, like `Sum`, but not tuned.
#pragma once

#include "core/sum.h"

namespace r4d {

// One pack's running totals: fp32 for the narrow floats, and otherwise the elements' own type.
struct Totals {
  Pack low, high;
};

template <class T>
struct Lanes {
  T at[PACK_BYTES / sizeof(T)];
};

template <class Float, class Bits>
R4D_FN Float fold_floats(Float a, Float b, Reduce reduce) {
  if (reduce == Reduce::Prod) return a * b;
  if (reduce != Reduce::Min && reduce != Reduce::Max) return a + b;
  if (a != a || b != b) return a + b;
  if (a != b) return (a < b) == (reduce == Reduce::Min) ? a : b;
  // Only zeros can be equal and differ, and -0.0 is the smaller.
  const Bits x = bit_cast<Bits>(a), y = bit_cast<Bits>(b);
  return bit_cast<Float>(reduce == Reduce::Min ? x | y : x & y);
}

template <class Int, class Unsigned>
R4D_FN Int fold_ints(Int a, Int b, Reduce reduce) {
  if (reduce == Reduce::Min) return a < b ? a : b;
  if (reduce == Reduce::Max) return a < b ? b : a;
  return Int(reduce == Reduce::Prod ? Unsigned(a) * Unsigned(b) : Unsigned(a) + Unsigned(b));
}

template <class T, class Each>
R4D_FN Pack lanewise(Pack a, Pack b, Each each) {
  Lanes<T> x = bit_cast<Lanes<T>>(a);
  const Lanes<T> y = bit_cast<Lanes<T>>(b);
  R4D_UNROLL
  for (u32 k = 0; k < PACK_BYTES / sizeof(T); ++k) x.at[k] = each(x.at[k], y.at[k]);
  return bit_cast<Pack>(x);
}

// Gives `visit(Int{}, Unsigned{})` for an integer dtype and a type in which its arithmetic wraps.
template <class Visit>
R4D_FN Pack with_int(Dtype dtype, Visit visit) {
  if (dtype == Dtype::I8) return visit(int8_t{}, u32{});
  if (dtype == Dtype::U8) return visit(u8{}, u32{});
  if (dtype == Dtype::I32) return visit(int32_t{}, u32{});
  if (dtype == Dtype::U32) return visit(u32{}, u32{});
  return dtype == Dtype::I64 ? visit(int64_t{}, u64{}) : visit(u64{}, u64{});
}

R4D_OUTLINED_FN Totals fold_in(Totals totals, Pack pack, Dtype dtype, Reduce reduce, bool first) {
  Totals next{pack, {}};
  if (dtype <= Dtype::Fp16) {
    R4D_UNROLL
    for (u32 k = 0; k < 4; ++k) {
      const Floats wide =
          dtype == Dtype::Bf16 ? Bf16::widen(pack.word[k]) : Fp16::widen(pack.word[k]);
      next.low.word[k] = bit_cast<u32>(wide.low);
      next.high.word[k] = bit_cast<u32>(wide.high);
    }
  }
  if (first) return next;
  if (dtype <= Dtype::Fp32) {
    const auto each = [&](float a, float b) { return fold_floats<float, u32>(a, b, reduce); };
    return {lanewise<float>(totals.low, next.low, each),
            lanewise<float>(totals.high, next.high, each)};
  }
  if (dtype == Dtype::Fp64) {
    const auto each = [&](double a, double b) { return fold_floats<double, u64>(a, b, reduce); };
    return {lanewise<double>(totals.low, pack, each), {}};
  }
  const auto ints = [&](auto type, auto wrapping) {
    using Int = decltype(type);
    return lanewise<Int>(totals.low, pack, [&](Int a, Int b) {
      return fold_ints<Int, decltype(wrapping)>(a, b, reduce);
    });
  };
  return {with_int(dtype, ints), {}};
}

R4D_OUTLINED_FN Pack finish(Totals totals, Dtype dtype, int divisor) {
  Pack pack = totals.low;
  if (dtype <= Dtype::Fp32) {
    R4D_UNROLL
    for (u32 k = 0; k < 4; ++k) {
      Floats wide{bit_cast<float>(totals.low.word[k]), bit_cast<float>(totals.high.word[k])};
      if (divisor > 1) wide = {wide.low / divisor, wide.high / divisor};
      pack.word[k] = dtype == Dtype::Bf16   ? Bf16::narrow(wide)
                     : dtype == Dtype::Fp16 ? Fp16::narrow(wide)
                                            : Fp32::narrow(wide);
    }
    return pack;
  }
  if (dtype == Dtype::Fp64) {
    return lanewise<double>(pack, pack, [&](double total, double) {
      return total != total ? bit_cast<double>(~u64{0} >> 1)
             : divisor > 1  ? total / divisor
                            : total;
    });
  }
  if (divisor == 1) return pack;
  return with_int(dtype, [&](auto type, auto) {
    using Int = decltype(type);
    return lanewise<Int>(pack, pack, [&](Int total, Int) { return Int(total / Int(divisor)); });
  });
}

class Fold {
 public:
  static constexpr bool kIsTuned = false;

  R4D_FN void add(const Launch& launch, Pack pack) {
    totals_ = fold_in(totals_, pack, launch.dtype, launch.reduce, first_);
    first_ = false;
  }

  R4D_FN Pack result(const Launch& launch) const {
    return finish(totals_, launch.dtype, launch.reduce == Reduce::Avg ? launch.world : 1);
  }

 private:
  Totals totals_{};
  bool first_ = true;
};

}  // namespace r4d
