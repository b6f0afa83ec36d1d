// The CPU platform's number formats.
#pragma once

namespace r4d {

template <class To, class From>
R4D_FN To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

R4D_FN float square_root(float x) { return __builtin_sqrtf(x); }

R4D_FN float widen_one_fp16(u32 half) {
  const u32 sign = (half & 0x8000) << 16, magnitude = half & 0x7fff;
  // Moving the fields into place leaves the value too small by the difference in exponent bias.
  const u32 finite = bit_cast<u32>(bit_cast<float>(magnitude << 13) * 0x1p112f);
  return bit_cast<float>(sign | finite | (magnitude >= 0x7c00 ? 0x7f800000 : 0));
}

R4D_FN u32 narrow_one_fp16(float wide) {
  const u32 sign = bit_cast<u32>(wide) >> 16 & 0x8000, magnitude = bit_cast<u32>(wide) & 0x7fffffff;
  if (magnitude > 0x7f800000) return 0x7fff;
  if (magnitude >= bit_cast<u32>(65520.0f)) return sign | 0x7c00;
  if (magnitude < bit_cast<u32>(0x1p-14f)) {
    // Floats just above 0.5 are as far apart as fp16's subnormals, so the addition rounds for us.
    return sign | (bit_cast<u32>(bit_cast<float>(magnitude) + 0.5f) - bit_cast<u32>(0.5f));
  }
  return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

R4D_FN Floats widen_fp16(u32 pair) {
  return {widen_one_fp16(pair & 0xffff), widen_one_fp16(pair >> 16)};
}

}  // namespace r4d

#include "platform/narrow.h"
