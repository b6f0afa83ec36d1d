// The instances of an algorithm that get built. src/launch/program.rs looks them up by name.
#pragma once

#include "platform/platform.h"
#include "sum.h"

#define R4D_EACH_WORLD(symbol, body, reducer)   \
  R4D_ENTRY(symbol##_w2, r4d::body<2, reducer>) \
  R4D_ENTRY(symbol##_w3, r4d::body<3, reducer>)

#define R4D_REDUCING_KERNEL(body)                        \
  R4D_EACH_WORLD(body##_bf16, body, r4d::Sum<r4d::Bf16>) \
  R4D_EACH_WORLD(body##_fp16, body, r4d::Sum<r4d::Fp16>) \
  R4D_EACH_WORLD(body##_fp32, body, r4d::Sum<r4d::Fp32>)
