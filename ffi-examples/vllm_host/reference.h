// Random inputs that every rank can work out for all, and what a collective must make of them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <r4d_vllm.hpp>

// SplitMix64's mixer, scaled to [-1, 1). Some are -0.0, the word that Lamport kernels tend to lose.
template <class T>
T input_value(uint64_t round, uint64_t rank, uint64_t index) {
  if ((index + round) % 61 == 0) return T(-0.0f);
  uint64_t x = (round << 40 | rank << 32 | index) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return T(float(x >> 40) * 0x1p-23f - 1.0f);
}

template <class T>
bool same_bits(const T& a, const T& b) {
  return memcmp(&a, &b, sizeof(T)) == 0;
}

// r4d promises the bits of a sum in rank order, in fp32, rounded once. A fallback may add in any
// order, and round after each step.
template <class T>
bool is_the_sum(T got, uint64_t round, int world, uint64_t index, bool exact) {
  float sum = float(input_value<T>(round, 0, index));
  for (int rank = 1; rank < world; ++rank) sum += float(input_value<T>(round, rank, index));
  if (exact) return same_bits(got, T(sum));
  const float rounding = r4d::kDtype<T> == R4D_DTYPE_FP32   ? 0x1p-23f
                         : r4d::kDtype<T> == R4D_DTYPE_FP16 ? 0x1p-11f
                                                            : 0x1p-8f;
  return std::fabs(float(got) - sum) <= float(world * world) * rounding;
}
