// The soak's own kernels: new inputs for every call, the check of every output, and the skew.
#pragma once

#include "ranks.h"

using Word = uint32_t;
enum Op { kAllreduce, kReduceScatter, kAllGather, kBroadcast };

// One call. Lengths are in words, and a guard word follows the output.
struct Job {
  Word *in, *out;
  Word shard, in_words, out_words;
  Op op;
  int row, dtype, root;
};

struct Tally {
  unsigned long long checked;
  // Counts the batches, so that a replay gets new data.
  Word round;
  Word wrong;
  Job culprit;
};

constexpr Word kUnwritten = 0xfefefefe;

__device__ inline Word mix(Word a, Word b) {
  Word mixed = (a ^ b * 0x9e3779b1u) * 0x85ebca6bu;
  mixed = (mixed ^ mixed >> 15) * 0xc2b2ae35u;
  return mixed ^ mixed >> 16;
}

// Word `i` of the sum of the inputs of ranks `first` to `end`. Floats are whole numbers, so small
// that 16 of them sum exactly in any order.
__device__ inline Word sum(const Job& job, Word salt, int first, int end, Word i) {
  Word whole = 0;
  int low = 0, high = 0;
  for (int rank = first; rank < end; ++rank) {
    const Word bits = mix(salt + rank, i);
    // Now and then, the 8 bytes that the Lamport protocol must escape.
    const bool is_reserved = mix(salt - rank, i / 2) % 256 == 0;
    whole += is_reserved ? (i % 2 ? 0xfff67f9d : 0xffb57fa3) : bits;
    low += job.dtype == R4D_DTYPE_FP32 ? int(bits >> 12) - (1 << 19) : int(bits % 32) - 16;
    high += int(bits >> 27) - 16;
  }
  if (job.dtype == R4D_DTYPE_U32) return whole;
  if (job.dtype == R4D_DTYPE_FP32) return __float_as_uint(float(low));
  return __float_as_uint(float(low)) >> 16 | __float_as_uint(float(high));
}

__global__ void next_round(Tally* tally) { ++tally->round; }

// In these two, a row of the grid takes one job.
__global__ void produce(const Job* jobs, const Tally* tally, int rank) {
  const Job job = jobs[blockIdx.y];
  const Word salt = mix(tally->round, blockIdx.y);
  const Word first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
  for (Word i = first; i < job.in_words; i += step) job.in[i] = sum(job, salt, rank, rank + 1, i);
  for (Word i = first + (job.in == job.out ? job.out_words : 0); i <= job.out_words; i += step)
    job.out[i] = kUnwritten;
}

__global__ void inspect(const Job* jobs, Tally* tally, int rank, int world) {
  const Job job = jobs[blockIdx.y];
  const Word salt = mix(tally->round, blockIdx.y);
  const Word first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
  for (Word i = first; i <= job.out_words; i += step) {
    Word expected = kUnwritten;
    if (i < job.out_words && job.op < kAllGather) {
      expected = sum(job, salt, 0, world, i + (job.op == kReduceScatter ? rank * job.shard : 0));
    } else if (i < job.out_words) {
      const int source = job.op == kBroadcast ? job.root : i / job.shard;
      expected = sum(job, salt, source, source + 1, i % job.shard);
    }
    if (job.out[i] != expected && atomicExch(&tally->wrong, 1u) == 0) tally->culprit = job;
  }
  if (first == 0) atomicAdd(&tally->checked, 1ull);
}

// Mostly a few microseconds, at times tens, and rarely so long that the peers' waits look around.
__global__ void dawdle(const Tally* tally, Word place) {
  const Word dice = mix(tally->round, place);
  const Word most = dice % 16384 == 0 ? 1 << 23 : dice % 64 == 0 ? 1 << 17 : 1 << 12;
  const long long end = clock64() + mix(dice, 1) % most;
  while (clock64() < end) {
  }
}
