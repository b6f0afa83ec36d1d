// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
#pragma once

#include "platform/platform.h"

namespace r4d {

R4D_FN Pack philox(Pack counter, u64 key) {
  u32 low = key, high = key >> 32;
  R4D_UNROLL
  for (u32 round = 0; round < 10; ++round) {
    const u64 a = u64{counter.word[0]} * 0xd2511f53, b = u64{counter.word[2]} * 0xcd9e8d57;
    counter = {{u32(b >> 32) ^ counter.word[1] ^ low, u32(b), u32(a >> 32) ^ counter.word[3] ^ high,
                u32(a)}};
    low += 0x9e3779b9, high += 0xbb67ae85;
  }
  return counter;
}

}  // namespace r4d
