// The rank count, as a template argument or as a field of the launch.
#pragma once

#include "platform/platform.h"

namespace r4d {

// As `kWorld`, this means that the compiler does not know the rank count.
constexpr u32 kAnyWorld = 0;

template <u32 kWorld>
R4D_FN u32 world_of(const Launch& launch) {
  return kWorld == kAnyWorld ? launch.world : kWorld;
}

}  // namespace r4d
