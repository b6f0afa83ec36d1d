// The instances of an algorithm that get built. src/launch/program.rs looks them up by name.
#pragma once

#include "fold.h"
#include "sum.h"
#include "sync/round.h"

// In a Lamport kernel every instruction counts, so two to four ranks get loops without tests.
#define R4D_EACH_WORLD(symbol, body, ...)             \
  R4D_ENTRY(symbol##_w2, r4d::body<2, ##__VA_ARGS__>) \
  R4D_ENTRY(symbol##_w3, r4d::body<3, ##__VA_ARGS__>) \
  R4D_ENTRY(symbol##_w4, r4d::body<4, ##__VA_ARGS__>) \
  R4D_ENTRY(symbol##_any, r4d::body<r4d::kAnyWorld, ##__VA_ARGS__>)

#define R4D_REDUCING_KERNEL(body)                        \
  R4D_EACH_WORLD(body##_bf16, body, r4d::Sum<r4d::Bf16>) \
  R4D_EACH_WORLD(body##_fp16, body, r4d::Sum<r4d::Fp16>) \
  R4D_EACH_WORLD(body##_fp32, body, r4d::Sum<r4d::Fp32>) \
  R4D_ENTRY(body##_fold_any, r4d::body<r4d::kAnyWorld, r4d::Fold>)

#define R4D_TILED_REDUCING_KERNEL(body)                      \
  R4D_ENTRY(body##_bf16_any, r4d::body<r4d::Sum<r4d::Bf16>>) \
  R4D_ENTRY(body##_fp16_any, r4d::body<r4d::Sum<r4d::Fp16>>) \
  R4D_ENTRY(body##_fp32_any, r4d::body<r4d::Sum<r4d::Fp32>>) \
  R4D_ENTRY(body##_fold_any, r4d::body<r4d::Fold>)

#define R4D_MULTIMEM_KERNEL(body)                  \
  R4D_ENTRY(body##_bf16_any, r4d::body<r4d::Bf16>) \
  R4D_ENTRY(body##_fp16_any, r4d::body<r4d::Fp16>) \
  R4D_ENTRY(body##_fp32_any, r4d::body<r4d::Fp32>)

// For the two 16-bit types.
#define R4D_HALF_KERNEL(body)                  \
  R4D_EACH_WORLD(body##_bf16, body, r4d::Bf16) \
  R4D_EACH_WORLD(body##_fp16, body, r4d::Fp16)

#define R4D_TILED_HALF_KERNEL(body)                \
  R4D_ENTRY(body##_bf16_any, r4d::body<r4d::Bf16>) \
  R4D_ENTRY(body##_fp16_any, r4d::body<r4d::Fp16>)

#define R4D_GATHERING_KERNEL(body) R4D_EACH_WORLD(body, body)

#define R4D_SINGLE_KERNEL(body) R4D_ENTRY(body##_any, r4d::body)
