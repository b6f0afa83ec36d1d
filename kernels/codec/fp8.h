// fp8 in the e4m3fn format, which has no infinities.
#pragma once

#include "core/span.h"

namespace r4d {

constexpr float kMostFp8 = 448;

#if !R4D_HAS_FP8
R4D_FN u32 narrow_one_fp8(float wide) {
  if (wide != wide) return 0x7f;
  const u32 sign = bit_cast<u32>(wide) >> 24 & 0x80;
  const u32 magnitude = least(bit_cast<u32>(wide) & 0x7fffffff, bit_cast<u32>(kMostFp8));
  // Floats just above 2^14 are as far apart as fp8's subnormals, so the addition rounds for us.
  const u32 subnormal = bit_cast<u32>(bit_cast<float>(magnitude) + 0x1p14f) & 0xff;
  const u32 normal = (magnitude - (120u << 23) + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
  return sign | (magnitude < bit_cast<u32>(0x1p-6f) ? subnormal : normal);
}

R4D_FN u32 narrow_fp8(Floats wide) {
  return narrow_one_fp8(wide.low) | narrow_one_fp8(wide.high) << 8;
}
#endif

// Eight values, each multiplied by `factor`.
R4D_FN u64 to_fp8(const float* values, float factor) {
  u64 bytes = 0;
  R4D_UNROLL
  for (u32 k = 0; k < 4; ++k)
    bytes |= u64{narrow_fp8({values[2 * k] * factor, values[2 * k + 1] * factor})} << 16 * k;
  return bytes;
}

}  // namespace r4d
