// The GPU form: CUDA's memory and graphs, with NCCL as the fallback.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <functional>
#include <memory>
#include <r4d_vllm.hpp>

#include "ranks.h"

#define CUDA(call) \
  if (const cudaError_t code = (call)) fail(#call, cudaGetErrorString(code))

using Bf16 = nv_bfloat16;

class Device {
 public:
  static constexpr const char* kName = "cuda";
  cudaStream_t stream = nullptr;

  explicit Device(const Rank& me) : me_(me) {
    int gpus = 0;
    CUDA(cudaGetDeviceCount(&gpus));
    CUDA(cudaSetDevice(me.rank % gpus));
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  }

  ~Device() {
    for (void* mapping : opened_) CUDA(cudaIpcCloseMemHandle(mapping));
    me_.barrier();
    for (void* memory : owned_) CUDA(cudaFree(memory));
  }

  // Zeroed.
  void* allocate(size_t bytes) {
    void* memory = nullptr;
    CUDA(cudaMalloc(&memory, bytes));
    fill(memory, 0, bytes);
    wait();
    owned_.push_back(memory);
    return memory;
  }

  // Zeroed memory on every rank, at this rank's addresses.
  std::vector<void*> share(size_t bytes) {
    std::vector<void*> pointers(me_.world);
    pointers[me_.rank] = allocate(bytes);
    std::vector<cudaIpcMemHandle_t> mine(1);
    CUDA(cudaIpcGetMemHandle(mine.data(), pointers[me_.rank]));
    const auto handles = me_.exchange(mine);
    for (int r = 0; r < me_.world; ++r) {
      if (r == me_.rank) continue;
      CUDA(cudaIpcOpenMemHandle(&pointers[r], handles[r][0], cudaIpcMemLazyEnablePeerAccess));
      opened_.push_back(pointers[r]);
    }
    return pointers;
  }

  void fill(void* to, int byte, size_t bytes) { CUDA(cudaMemsetAsync(to, byte, bytes, stream)); }
  void copy(void* to, const void* from, size_t bytes) {
    CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
  }
  void wait() { CUDA(cudaStreamSynchronize(stream)); }

  // Gives a function that replays what `work` enqueued.
  std::function<void()> capture(const std::function<void()>& work) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    work();
    CUDA(cudaStreamEndCapture(stream, &graph));
    CUDA(cudaGraphInstantiateWithFlags(&replay, graph, 0));
    CUDA(cudaGraphDestroy(graph));
    const std::shared_ptr<CUgraphExec_st> owner(replay, cudaGraphExecDestroy);
    return [this, owner] { CUDA(cudaGraphLaunch(owner.get(), stream)); };
  }

 private:
  Rank me_;
  std::vector<void*> owned_, opened_;
};

// RCCL has the same functions and numbers, in librccl.so.1.
class Fallback {
 public:
  static constexpr const char* kName = "NCCL";

  Fallback(const Rank& me, Device& device, size_t /*most_bytes*/)
      : stream_(device.stream), library_(dlopen("libnccl.so.2", RTLD_NOW)) {
    if (!library_) fail("NCCL must be on LD_LIBRARY_PATH", dlerror());
    std::vector<Id> id(1);
    if (me.rank == 0) call("ncclGetUniqueId", id.data());
    call("ncclCommInitRank", &comm_, me.world, me.exchange(id)[0][0], me.rank);
  }

  ~Fallback() { call("ncclCommDestroy", comm_); }

  template <class T>
  void all_reduce(const T* input, T* output, size_t numel) {
    call("ncclAllReduce", input, output, numel, type<T>(), kSum, comm_, stream_);
  }
  template <class T>
  void reduce_scatter(const T* input, T* output, size_t shard) {
    call("ncclReduceScatter", input, output, shard, type<T>(), kSum, comm_, stream_);
  }
  template <class T>
  void all_gather(const T* input, T* output, size_t shard) {
    call("ncclAllGather", input, output, shard, type<T>(), comm_, stream_);
  }

 private:
  struct Id {
    char bytes[128];
  };
  static constexpr int kSum = 0, kFp16 = 6, kFp32 = 7, kBf16 = 9;

  template <class T>
  static int type() {
    if (r4d::kDtype<T> == R4D_DTYPE_FP32) return kFp32;
    return r4d::kDtype<T> == R4D_DTYPE_FP16 ? kFp16 : kBf16;
  }

  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name));
    if (!function || function(arguments...)) fail(name, "failed; NCCL_DEBUG=WARN says why");
  }

  cudaStream_t stream_;
  void* library_;
  void* comm_ = nullptr;
};
