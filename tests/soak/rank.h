// One rank of a test in a shared library. library_ranks.py starts the ranks and calls `run_rank`.
#pragma once

#include <cuda_runtime.h>
#include <r4d.h>

#include <stdexcept>
#include <string>
#include <vector>

[[noreturn]] inline void fail(const std::string& what, const char* why) {
  throw std::runtime_error(what + ": " + why);
}
#define CUDA(call) \
  if (const cudaError_t code = (call)) fail(#call, cudaGetErrorString(code))
#define R4D(call) \
  if ((call) != R4D_OK) fail(#call, r4d_last_error())

constexpr int kMostRanks = 16;

// library_ranks.py has the same fields. The rank's GPU is already current.
struct Rank {
  int rank, world;
  cudaStream_t stream;
  r4d_exchange all_gather;

  template <class T>
  std::vector<T> exchange(const T& mine) const {
    std::vector<T> all(world);
    if (all_gather(nullptr, &mine, sizeof mine, all.data()) != R4D_OK)
      fail("exchange", "another rank failed");
    return all;
  }

  void barrier() const { exchange(0); }

  // Fills in the size, the rank and the world size of `config`.
  r4d_comm* connect(r4d_config config) const {
    config.struct_size = sizeof config;
    config.rank = rank;
    config.world_size = world;
    r4d_comm* comm;
    barrier();
    R4D(r4d_comm_create_by_exchange(&config, all_gather, nullptr, &comm));
    return comm;
  }

  // Zeroed memory that lasts until the process ends.
  void* allocate(size_t bytes) const {
    void* pointer;
    CUDA(cudaMalloc(&pointer, bytes));
    CUDA(cudaMemsetAsync(pointer, 0, bytes, stream));
    CUDA(cudaStreamSynchronize(stream));
    return pointer;
  }
};

// The test, which each library defines. It throws if it fails.
void test(const Rank& me, long long calls);

// Returns null, or why the test failed.
extern "C" const char* run_rank(const Rank* me, long long calls) {
  static std::string failure;
  try {
    test(*me, calls);
    CUDA(cudaDeviceSynchronize());
    me->barrier();
    return nullptr;
  } catch (const std::exception& error) {
    failure = error.what();
    // Every wait times out within seconds. Under MPS a process must not end before its kernels.
    cudaDeviceSynchronize();
    return failure.c_str();
  }
}
