// On a shared GPU, a late rank must still be able to run its host's kernels while its peers wait in
// a full-size collective. This fails if it cannot.
#include <string>

#include "../../benches/ranks.h"

constexpr size_t kNumel = 3 << 20;
constexpr int kTrials = 20;

__global__ void hosts_own() {}

// The late rank's kernel takes `shared_bytes` of a multiprocessor's shared memory.
int stalls(const Rank& me, void* data, int shared_bytes) {
  const r4d_config config{sizeof config, me.rank, me.world, nullptr, 0, 500};
  r4d_comm* comm;
  me.barrier();
  R4D(r4d_comm_create(&config, ("r4d late " + std::to_string(getppid())).c_str(), &comm));
  int trial = 0;
  for (bool is_well = true; is_well && trial < kTrials; trial += is_well) {
    me.barrier();
    if (me.rank == trial % me.world) {
      usleep(1000);
      hosts_own<<<1, 256, shared_bytes, me.stream>>>();
      CUDA(cudaGetLastError());
    }
    const auto row = trial % 2 ? r4d_allreduce_flag : r4d_allreduce_lamport;
    row(comm, data, data, kNumel, R4D_DTYPE_FP32, R4D_REDUCE_SUM, me.stream);
    CUDA(cudaStreamSynchronize(me.stream));
    for (r4d_status status : me.exchange(r4d_comm_check(comm))) is_well &= status == R4D_OK;
  }
  R4D(r4d_comm_close(comm));
  if (me.rank == 0)
    printf("%6d bytes of shared memory: %d of %d calls before a stall\n", shared_bytes, trial,
           kTrials);
  return trial < kTrials;
}

int main(int argc, char** argv) {
  int* stalled = static_cast<int*>(
      mmap(nullptr, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  for (int world : worlds(argc, argv, {2, 3, 4}, kMostRanks)) {
    run_ranks(world, [&](const Rank& me) {
      int most;
      CUDA(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0));
      CUDA(cudaFuncSetAttribute(hosts_own, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
      void* data = me.allocate(4 * kNumel);
      // Loading a kernel may wait for the device.
      hosts_own<<<1, 1, 0, me.stream>>>();
      CUDA(cudaStreamSynchronize(me.stream));
      if (stalls(me, data, 0) + stalls(me, data, most) && me.rank == 0) *stalled = 1;
    });
  }
  if (*stalled) fail("a late rank", "STALLED");
}
