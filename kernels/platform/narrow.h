// Narrowing pairs of floats, for platforms that have no instruction for it. The platform gives
// `narrow_one_fp16`.
#pragma once

namespace r4d {

R4D_FN u32 narrow_one_bf16(float wide) {
  const u32 bits = bit_cast<u32>(wide);
  return wide != wide ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

R4D_FN u32 narrow_fp16(Floats wide) {
  return narrow_one_fp16(wide.low) | narrow_one_fp16(wide.high) << 16;
}
R4D_FN u32 narrow_bf16(Floats wide) {
  return narrow_one_bf16(wide.low) | narrow_one_bf16(wide.high) << 16;
}

}  // namespace r4d
