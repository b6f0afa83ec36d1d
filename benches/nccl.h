// The few NCCL calls that the benchmark needs, loaded at run time.
#pragma once

#include <dlfcn.h>

#include "ranks.h"

class Nccl {
 public:
  static constexpr int kFp32 = 7, kBf16 = 9;

  explicit Nccl(const Rank& me) : stream_(me.stream), library_(dlopen("libnccl.so.2", RTLD_NOW)) {
    if (!library_) fail("NCCL must be on LD_LIBRARY_PATH", dlerror());
    struct Id {
      char bytes[128];
    } id{};
    if (me.rank == 0) call("ncclGetUniqueId", &id);
    call("ncclCommInitRank", &comm_, me.world, me.exchange(id)[0], me.rank);
  }

  int version() const {
    int number;
    call("ncclGetVersion", &number);
    return number;
  }
  void all_reduce(const void* in, void* out, size_t count, int type) const {
    call("ncclAllReduce", in, out, count, type, kSum, comm_, stream_);
  }
  void reduce_scatter(const void* in, void* out, size_t shard, int type) const {
    call("ncclReduceScatter", in, out, shard, type, kSum, comm_, stream_);
  }
  void all_gather(const void* in, void* out, size_t shard, int type) const {
    call("ncclAllGather", in, out, shard, type, comm_, stream_);
  }
  void broadcast(void* data, size_t count, int type) const {
    call("ncclBroadcast", data, data, count, type, 0, comm_, stream_);
  }

 private:
  static constexpr int kSum = 0;

  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name));
    if (!function || function(arguments...)) fail(name, "failed; NCCL_DEBUG=WARN says why");
  }

  cudaStream_t stream_;
  void* library_;
  void* comm_ = nullptr;
};
