// Launches the baselines, and the two kernels around a chain's all-reduce, for kernels.py.
// Each exported function returns a cudaError_t.
#include "baselines.h"

constexpr int kChainThreads = 256;

template <class T>
__global__ void produce(const Vector<T>* source, Vector<T>* input, int vectors, float factor) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= vectors) return;
  Vector<T> vector = source[i];
  for (T& element : vector.element) element = T(float(element) * factor);
  input[i] = vector;
}

template <class T>
struct alignas(16) Totals {
  float element[Vector<T>::kLength];
};

template <class T>
__global__ void consume(const Vector<T>* output, Totals<T>* totals, int vectors, float factor) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= vectors) return;
  const Vector<T> vector = output[i];
  Totals<T> sums = totals[i];
  for (int k = 0; k < vector.kLength; ++k) sums.element[k] += float(vector.element[k]) * factor;
  totals[i] = sums;
}

template <class From, class To>
int launch_chain(void (*kernel)(const From*, To*, int, float), const void* from, void* to,
                 int vectors, float factor, cudaStream_t stream) {
  kernel<<<(vectors + kChainThreads - 1) / kChainThreads, kChainThreads, 0, stream>>>(
      static_cast<const From*>(from), static_cast<To*>(to), vectors, factor);
  return cudaGetLastError();
}

template <class T, int kWorld>
int launch_sum(const char* inputs, size_t pitch, void* output, int vectors, int blocks, int threads,
               cudaStream_t stream) {
  Baseline<T, kWorld> job{};
  for (int rank = 0; rank < kWorld; ++rank)
    job.inputs[rank] = reinterpret_cast<const Vector<T>*>(inputs + rank * pitch);
  job.output = static_cast<Vector<T>*>(output);
  job.vectors = vectors;
  local_sum<<<blocks, threads, 0, stream>>>(job);
  return cudaGetLastError();
}

template <int kWorld>
auto sum_launcher(bool is_fp32) {
  return is_fp32 ? launch_sum<float, kWorld> : launch_sum<bf16, kWorld>;
}

template <class T, int kWorld>
int launch_flag_push(int rank, void* const* inboxes, void* const* flags, unsigned* rounds,
                     const void* input, void* output, int vectors, int blocks, int threads,
                     cudaStream_t stream) {
  Baseline<T, kWorld> job{};
  for (int peer = 0; peer < kWorld; ++peer) {
    job.inboxes[peer] = static_cast<Vector<T>*>(inboxes[peer]);
    job.flags[peer] = static_cast<unsigned*>(flags[peer]);
  }
  job.inputs[rank] = static_cast<const Vector<T>*>(input);
  job.output = static_cast<Vector<T>*>(output);
  job.rounds = rounds;
  job.rank = rank;
  job.vectors = vectors;
  flag_push<<<blocks, threads, 0, stream>>>(job);
  return cudaGetLastError();
}

template <int kWorld>
auto flag_push_launcher(bool is_fp32) {
  return is_fp32 ? launch_flag_push<float, kWorld> : launch_flag_push<bf16, kWorld>;
}

extern "C" {

int bench_produce(int is_fp32, const void* from, void* to, int vectors, float factor,
                  cudaStream_t stream) {
  return is_fp32 ? launch_chain(produce<float>, from, to, vectors, factor, stream)
                 : launch_chain(produce<bf16>, from, to, vectors, factor, stream);
}

int bench_consume(int is_fp32, const void* from, void* to, int vectors, float factor,
                  cudaStream_t stream) {
  return is_fp32 ? launch_chain(consume<float>, from, to, vectors, factor, stream)
                 : launch_chain(consume<bf16>, from, to, vectors, factor, stream);
}

int bench_local_sum(int is_fp32, int world, const char* inputs, size_t pitch, void* output,
                    int vectors, int blocks, int threads, cudaStream_t stream) {
  const auto launch = world == 2   ? sum_launcher<2>(is_fp32)
                      : world == 3 ? sum_launcher<3>(is_fp32)
                      : world == 4 ? sum_launcher<4>(is_fp32)
                      : world == 8 ? sum_launcher<8>(is_fp32)
                                   : nullptr;
  return launch ? launch(inputs, pitch, output, vectors, blocks, threads, stream)
                : cudaErrorInvalidValue;
}

int bench_flag_push(int is_fp32, int world, int rank, void* const* inboxes, void* const* flags,
                    unsigned* rounds, const void* input, void* output, int vectors, int blocks,
                    int threads, cudaStream_t stream) {
  if (world != 2 && world != 3) return cudaErrorInvalidValue;
  const auto launch = world == 2 ? flag_push_launcher<2>(is_fp32) : flag_push_launcher<3>(is_fp32);
  return launch(rank, inboxes, flags, rounds, input, output, vectors, blocks, threads, stream);
}

int bench_norm(const Vector<bf16>* sum, const Vector<bf16>* residual, const Vector<bf16>* weight,
               uint2* q, float* scale, Vector<bf16>* residual_out, int rows, float eps,
               cudaStream_t stream) {
  separate_norm<<<rows, kRowVectors, 0, stream>>>(sum, residual, weight, q, scale, residual_out,
                                                  eps);
  return cudaGetLastError();
}

int bench_empty_kernel(cudaFunction_t* function) {
  return cudaGetFuncBySymbol(function, reinterpret_cast<void*>(empty_kernel));
}
}
