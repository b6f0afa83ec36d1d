// An arithmetic instruction is a function of one lane's operands. The function's signature says how
// to read and write them. A `bool` is the lane's bit of a mask, or in a scalar instruction SCC.
#pragma once

#include <cstring>
#include <utility>

#include "wave.h"

namespace interpreter {

// A result, and a bit that goes to a mask or to SCC.
template <class T>
struct Flagged {
  T value;
  bool flag;
};

constexpr int kMaxSources = 4;
struct Values {
  Lanes sources[kMaxSources], results, flags;
};

template <class T>
constexpr Type kTypeOf{std::is_same_v<T, bool> ? 1 : 8 * int(sizeof(T)), !std::is_integral_v<T>,
                       std::is_signed_v<T>};
template <class T>
constexpr Type kTypeOf<Flagged<T>> = kTypeOf<T>;

struct Operation {
  template <class Function>
  constexpr Operation(const char* name, Function) : Operation(name, Function{}, +Function{}) {}

  const char* name;
  Type result;
  bool has_flag;
  size_t source_count;
  Type sources[kMaxSources];
  void (*apply)(int lanes, Values& values);

 private:
  template <class Function, class Result, class... Sources>
  constexpr Operation(const char* name, Function, Result (*)(Sources...))
      : name(name),
        result(kTypeOf<Result>),
        has_flag(std::is_class_v<Result>),
        source_count(sizeof...(Sources)),
        sources{kTypeOf<Sources>...},
        apply(apply_to_lanes<Function, Sources...>) {}

  template <class T>
  static T from_bits(u64 bits) {
    T value;
    memcpy(&value, &bits, sizeof value);
    return value;
  }
  template <class T>
  static u64 to_bits(T value) {
    u64 bits = 0;
    memcpy(&bits, &value, sizeof value);
    return bits;
  }

  template <class Function, class... Sources>
  static void apply_to_lanes(int lanes, Values& values) {
    [&]<size_t... k>(std::index_sequence<k...>) {
      for (int lane = 0; lane < lanes; ++lane) {
        const auto result = Function{}(from_bits<Sources>(values.sources[k][lane])...);
        if constexpr (std::is_class_v<decltype(result)>) {
          values.results[lane] = to_bits(result.value);
          values.flags[lane] = result.flag;
        } else {
          values.results[lane] = to_bits(result);
        }
      }
    }(std::index_sequence_for<Sources...>{});
  }
};

extern const std::vector<Operation> kScalarOperations, kVectorOperations;

// What the two tables have in common.

// The comparisons of one type. Scalar instructions spell "ne" as "lg".
#define COMPARISONS(unit, ne, suffix, T)                             \
  {unit "_cmp_eq_" suffix, [](T a, T b) { return a == b; }},         \
      {unit "_cmp_" ne "_" suffix, [](T a, T b) { return a != b; }}, \
      {unit "_cmp_lt_" suffix, [](T a, T b) { return a < b; }},      \
      {unit "_cmp_le_" suffix, [](T a, T b) { return a <= b; }},     \
      {unit "_cmp_gt_" suffix, [](T a, T b) { return a > b; }}, {    \
    unit "_cmp_ge_" suffix, [](T a, T b) { return a >= b; }          \
  }

// The low half of a sum or a difference, and its carry or borrow.
inline Flagged<u32> carried(u64 wide) { return {u32(wide), wide >> 32 != 0}; }

inline u32 reversed(u32 bits) {
  u32 result = 0;
  for (int k = 0; k < 32; ++k) result = result << 1 | (bits >> k & 1);
  return result;
}

inline u32 bit_field(u32 bits, u32 first, u32 width) {
  return bits >> first % 32 & ((u64{1} << std::min(width, 32u)) - 1);
}
inline i32 signed_bit_field(i32 bits, u32 first, u32 width) {
  const u32 unused = 32 - std::min(width, 32u);
  return width ? bits >> first % 32 << unused >> unused : 0;
}

// A conversion to an integer saturates, and turns NaN into 0.
template <class Int>
Int truncated(double x) {
  const double least = std::numeric_limits<Int>::min(), most = std::numeric_limits<Int>::max();
  return x != x ? 0 : Int(std::min(std::max(x, least), most));
}

}  // namespace interpreter
