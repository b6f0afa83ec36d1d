// The float instructions that C++ has no operator for, after the pseudocode in AMD's ISA manuals.
#pragma once

#include <cmath>

#include "operation.h"

namespace interpreter {

template <class T>
bool is_subnormal(T x) {
  return std::fpclassify(x) == FP_SUBNORMAL;
}
inline float flushed(float x) { return is_subnormal(x) ? std::copysign(0.0f, x) : x; }

// A multiply-add that rounds twice, and knows no subnormals.
inline float unfused(float a, float b, float c) {
  return flushed(flushed(flushed(a) * flushed(b)) + flushed(c));
}

// These two prefer a number to NaN, and take -0.0 to be less than 0.0.
inline float smaller(float a, float b) {
  return b != b || a < b || (a == b && std::signbit(a)) ? a : b;
}
inline float larger(float a, float b) { return -smaller(-a, -b); }

// The bit that stands for `x` in the mask of v_cmp_class.
inline int class_of(float x) {
  if (x != x) return std::bit_cast<u32>(x) >> 22 & 1;
  const int from_zero = std::isinf(x) ? 3 : std::isnormal(x) ? 2 : x != 0;
  return std::signbit(x) ? 5 - from_zero : 6 + from_zero;
}

// A division scales its operands away from the ends of the range, refines a reciprocal, undoes the
// scaling in its last multiply-add, and then mends the special cases.
template <class T>
struct Division {
  using Limits = std::numeric_limits<T>;
  static constexpr bool kIsSingle = sizeof(T) == 4;
  static constexpr int kScale = kIsSingle ? 64 : 128, kWidestGap = kIsSingle ? 96 : 768;

  // The biased exponent.
  static int exponent(T x) {
    if (!std::isfinite(x)) return 2 * Limits::max_exponent - 1;
    return std::isnormal(x) ? std::ilogb(x) + Limits::max_exponent - 1 : 0;
  }

  // `x` is one of the other two. The flag says that only one of those is scaled.
  static Flagged<T> scale(T x, T divisor, T dividend) {
    if (divisor == 0 || dividend == 0) return {Limits::quiet_NaN(), false};
    const T up = std::ldexp(x, kScale), down = std::ldexp(x, -kScale);
    if (exponent(dividend) - exponent(divisor) >= kWidestGap) return {x == divisor ? up : x, true};
    if (is_subnormal(divisor)) return {up, false};
    const bool has_tiny_quotient = std::abs(1.0L * dividend / divisor) < Limits::min();
    if (std::abs(1.0L / divisor) < Limits::min())
      return {!has_tiny_quotient || x == divisor ? down : x, has_tiny_quotient};
    if (has_tiny_quotient) return {x == dividend ? up : x, true};
    return {exponent(dividend) <= (kIsSingle ? 23 : 53) ? up : x, false};
  }

  static T fmas(T a, T b, T c, bool was_scaled) {
    if (!was_scaled) return std::fma(a, b, c);
    // The result is rounded once, though it may be subnormal.
    return T((__float128{a} * b + c) * std::ldexp(1.0, std::abs(c) < 1 ? -kScale : kScale));
  }

  static T fix_up(T quotient, T divisor, T dividend) {
    const auto is_special = [](T x) { return x == 0 || !std::isfinite(x); };
    if (is_special(divisor) || is_special(dividend)) return dividend / divisor;
    const bool underflows = exponent(dividend) - exponent(divisor) < (kIsSingle ? -150 : -1075);
    const T size = underflows ? 0 : quotient != quotient ? Limits::infinity() : std::abs(quotient);
    return std::signbit(divisor) == std::signbit(dividend) ? size : -size;
  }
};

}  // namespace interpreter
