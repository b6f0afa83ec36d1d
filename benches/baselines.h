// Kernels to measure against: a sum with no communication (the floor), the usual flag-push
// all-reduce, an RMSNorm on its own, and an empty kernel.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <cub/block/block_reduce.cuh>
#include <cuda/atomic>

template <class T>
struct alignas(16) Vector {
  static constexpr int kLength = 16 / sizeof(T);
  T element[kLength];
};

template <class T, int kWorld>
struct Baseline {
  const Vector<T>* inputs[kWorld];  // flag_push reads only its own
  Vector<T>* output;
  Vector<T>* inboxes[kWorld];  // by parity, then sender, then vector
  unsigned* flags[kWorld];     // by block, then sender, a cache sector each
  unsigned* rounds;            // by block
  int rank, vectors;
};

template <class T, int kWorld, class Load>
__device__ Vector<T> sum_of(Load load) {
  float totals[Vector<T>::kLength] = {};
  Vector<T> vector;
#pragma unroll
  for (int rank = 0; rank < kWorld; ++rank) {
    const uint4 bits = load(rank);
    memcpy(&vector, &bits, sizeof vector);
    for (int k = 0; k < vector.kLength; ++k) totals[k] += float(vector.element[k]);
  }
  for (int k = 0; k < vector.kLength; ++k) vector.element[k] = T(totals[k]);
  return vector;
}

template <class T, int kWorld>
__global__ void __launch_bounds__(1024) local_sum(const __grid_constant__ Baseline<T, kWorld> job) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < job.vectors;
       i += gridDim.x * blockDim.x) {
    job.output[i] = sum_of<T, kWorld>(
        [&](int rank) { return reinterpret_cast<const uint4*>(job.inputs[rank])[i]; });
  }
}

// Write to every peer, raise a flag for each block, wait for theirs, and sum.
template <class T, int kWorld>
__global__ void __launch_bounds__(1024) flag_push(const __grid_constant__ Baseline<T, kWorld> job) {
  using Flag = cuda::atomic_ref<unsigned, cuda::thread_scope_system>;
  const int first = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;
  const unsigned round = job.rounds[blockIdx.x] + 1;
  const uint4* input = reinterpret_cast<const uint4*>(job.inputs[job.rank]);
  const auto inbox = [&](int owner, int sender) {
    return reinterpret_cast<uint4*>(job.inboxes[owner]) +
           size_t(round % 2 * kWorld + sender) * job.vectors;
  };

  for (int i = first; i < job.vectors; i += stride) {
    const uint4 mine = input[i];
#pragma unroll
    for (int peer = 0; peer < kWorld; ++peer) {
      if (peer != job.rank) inbox(peer, job.rank)[i] = mine;
    }
  }
  __syncthreads();
  if (const int peer = threadIdx.x; peer < kWorld && peer != job.rank) {
    Flag(job.flags[peer][(blockIdx.x * kWorld + job.rank) * 8])
        .store(round, cuda::memory_order_release);
    const Flag theirs(job.flags[job.rank][(blockIdx.x * kWorld + peer) * 8]);
    // Bounded, so that a rank which has failed cannot hang the GPU.
    for (int polls = 0; theirs.load(cuda::memory_order_acquire) < round && polls < 1 << 22;
         ++polls) {
    }
  }
  __syncthreads();
  for (int i = first; i < job.vectors; i += stride) {
    job.output[i] = sum_of<T, kWorld>(
        [&](int rank) { return rank == job.rank ? input[i] : __ldcg(inbox(job.rank, rank) + i); });
  }
  if (threadIdx.x == 0) job.rounds[blockIdx.x] = round;
}

using bf16 = __nv_bfloat16;
// kernels.py has the same row length.
constexpr int kCols = 5120, kRowVectors = kCols / 8;

// One block normalises one row, in registers. One reduction serves both the norm and the scale.
__global__ void __launch_bounds__(kRowVectors)
    separate_norm(const Vector<bf16>* sum, const Vector<bf16>* residual, const Vector<bf16>* weight,
                  uint2* q, float* scale_out, Vector<bf16>* residual_out, float eps) {
  using Reduce = cub::BlockReduce<float2, kRowVectors>;
  __shared__ Reduce::TempStorage storage;
  __shared__ float2 total;
  const int i = blockIdx.x * kRowVectors + threadIdx.x;
  const Vector<bf16> y = sum[i], r = residual[i], w = weight[threadIdx.x];
  Vector<bf16> v;
  float weighted[8];
  float2 own{};
  for (int k = 0; k < 8; ++k) {
    const float value = float(y.element[k]) + float(r.element[k]);
    v.element[k] = bf16(value), weighted[k] = value * (1 + float(w.element[k]));
    own = {own.x + value * value, fmaxf(own.y, fabsf(weighted[k]))};
  }
  residual_out[i] = v;
  own = Reduce(storage).Reduce(
      own, [](float2 a, float2 b) { return float2{a.x + b.x, fmaxf(a.y, b.y)}; });
  if (threadIdx.x == 0) total = own;
  __syncthreads();
  const float factor = rsqrtf(total.x / kCols + eps);
  const float scale = fmaxf(float(bf16(total.y * factor)) / 448, 1.0f / (448 * 512)),
              inverse = 1 / scale;
  if (threadIdx.x == 0) scale_out[blockIdx.x] = scale;
  const auto four = [&](const float* x) {
    const auto one = [&](int k) { return float(bf16(x[k] * factor)) * inverse; };
    return __nv_fp8x4_e4m3(float4{one(0), one(1), one(2), one(3)}).__x;
  };
  q[i] = {four(weighted), four(weighted + 4)};
}

__global__ void empty_kernel(void*) {}
