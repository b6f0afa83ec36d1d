// On a shared GPU, a late rank must still be able to run the application's kernels while its peers
// wait in a full-size collective. late_rank.py runs this test.
#include <unistd.h>

#include <cstdio>

#include "rank.h"

constexpr size_t kNumel = 3 << 20;

__global__ void application_kernel() {}

// Whether one of the calls timed out. The late rank's kernel takes `shared_bytes` of shared memory.
bool stalls(const Rank& me, int calls, void* data, int shared_bytes) {
  r4d_config config{};
  config.timeout_ms = 500;
  r4d_comm* comm = me.connect(config);
  int done = 0;
  for (; done < calls; ++done) {
    me.barrier();
    if (me.rank == done % me.world) {
      usleep(1000);
      application_kernel<<<1, 256, shared_bytes, me.stream>>>();
      CUDA(cudaGetLastError());
    }
    const auto all_reduce = done % 2 ? r4d_allreduce_flag : r4d_allreduce_lamport;
    all_reduce(comm, data, data, kNumel, R4D_DTYPE_FP32, R4D_REDUCE_SUM, me.stream);
    CUDA(cudaStreamSynchronize(me.stream));
    bool has_failed = false;
    for (r4d_status status : me.exchange(r4d_comm_check(comm))) has_failed |= status != R4D_OK;
    if (has_failed) break;
  }
  R4D(r4d_comm_close(comm));
  if (me.rank == 0) {
    printf("%6d bytes of shared memory: %d of %d calls before a stall\n", shared_bytes, done,
           calls);
    fflush(stdout);
  }
  return done < calls;
}

void test(const Rank& me, long long calls) {
  int most;
  CUDA(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0));
  CUDA(cudaFuncSetAttribute(application_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
  void* data = me.allocate(4 * kNumel);
  // Loading a kernel may wait for the device, so load this one before any rank waits.
  application_kernel<<<1, 1, 0, me.stream>>>();
  CUDA(cudaStreamSynchronize(me.stream));
  const bool small_stalls = stalls(me, calls, data, 0);
  const bool large_stalls = stalls(me, calls, data, most);
  if (small_stalls || large_stalls) fail("a late rank", "STALLED");
}
