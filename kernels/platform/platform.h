// The primitives that a platform gives the kernels. cuda.h documents them.
#pragma once

#include <stdint.h>
#include <string.h>

#include "abi.h"

// Keeps the code that a condition guards out of the usual path.
#define R4D_RARELY(condition) __builtin_expect(bool(condition), false)

// A kernel file that has this line is left out of the build for AMD.
#define R4D_NOT_FOR_AMD

namespace r4d {

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;

// The 16-byte vector that a thread moves at once. A link may deliver its two halves separately.
struct alignas(16) Pack {
  u32 word[4];
};

struct Halves {
  u64 low, high;
};

struct Floats {
  float low, high;
};

}  // namespace r4d

#if defined(R4D_OTHER_PLATFORM)
#include R4D_OTHER_PLATFORM
#elif defined(__HIP__)
#include "platform/hip.h"
#elif defined(__CUDACC__)
#include "platform/cuda.h"
#else
#include "platform/cpu.h"
#endif

#if !R4D_HAS_ARGUMENT_CACHE
namespace r4d {

template <u32 kBytes>
R4D_FN void preload(const Launch&) {}

}  // namespace r4d
#endif

#if !R4D_HAS_CLUSTERS
namespace r4d {

// Each block is a cluster of its own.
R4D_FN u32 cluster() { return block(); }
R4D_FN u32 clusters() { return blocks(); }
R4D_FN u32 cluster_blocks() { return 1; }
R4D_FN u32 block_in_cluster() { return 0; }

}  // namespace r4d
#endif
