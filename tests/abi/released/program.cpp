// Three CPU ranks, as threads, use each member of the C++ adapter of release 0.1.0.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <r4d_vllm.hpp>
#include <random>
#include <thread>

#define EXPECT(claim)                                   \
  if (!(claim)) {                                       \
    fprintf(stderr, "line %d: %s\n", __LINE__, #claim); \
    _Exit(1);                                           \
  }

namespace {

using Floats = std::vector<float>;

constexpr int kWorld = 3, kShard = 1001, kLength = kWorld * kShard;
r4d::Signal signals[kWorld];
Floats inputs[kWorld], sums;

Floats poisoned(size_t length) { return Floats(length, std::numeric_limits<float>::quiet_NaN()); }

void run_rank(int rank) {
  r4d::Signal* all[] = {&signals[0], &signals[1], &signals[2]};
  r4d::CustomAllreduce custom(all, nullptr, 0, rank, kWorld, true, r4d::Options{"cpu", 20000, ""});
  EXPECT(custom.rank_ == rank && custom.world_size_ == kWorld && custom.fully_connected_);
  EXPECT(custom.meta_size() == r4d::meta_size());
  EXPECT(custom.supports<float>(r4d::Op::kAllReduce, 64));
  EXPECT(!custom.supports(r4d::Op::kReduceScatter, R4D_DTYPE_FP32, 64));

  void* registered[] = {inputs[0].data(), inputs[1].data(), inputs[2].data()};
  custom.register_buffer(registered, kLength * sizeof(float));
  const float* mine = inputs[rank].data();
  const Floats my_sums(sums.begin() + rank * kShard, sums.begin() + (rank + 1) * kShard);

  Floats whole = poisoned(kLength), shard = poisoned(kShard);
  custom.allreduce<float>(nullptr, mine, whole.data(), kLength, 512, 36);
  EXPECT(whole == sums);
  custom.reduce_scatter<float>(nullptr, mine, shard.data(), kLength);
  EXPECT(shard == my_sums);
  whole = poisoned(kLength);
  custom.allgather(nullptr, shard.data(), whole.data(), kShard * sizeof(float));
  EXPECT(whole == sums);

  whole = poisoned(kLength);
  shard = poisoned(kShard);
  custom.mnnvl_lamport_reduce_scatter(nullptr, mine, shard.data(), nullptr, nullptr, kLength, 0);
  custom.mnnvl_lamport_allgather(nullptr, shard.data(), whole.data(), nullptr, nullptr, nullptr,
                                 kShard * sizeof(float), 0);
  EXPECT(whole == sums);

  const auto [handle, offsets] = custom.get_graph_buffer_ipc_meta();
  custom.register_graph_buffers({handle, handle, handle}, {offsets, offsets, offsets});
  r4d_status refusal = R4D_OK;
  try {
    custom.allreduce<float>(nullptr, mine, whole.data(), -1);
  } catch (const r4d::Error& error) {
    refusal = error.status();
  }
  EXPECT(refusal == R4D_INVALID_ARGUMENT);
  custom.check();
  EXPECT(r4d_comm_barrier(custom.comm(), nullptr) == R4D_OK);
}

}  // namespace

int main() {
  std::mt19937 random(std::random_device{}());
  for (int i = 0; i < kLength; ++i) {
    for (Floats& input : inputs) input.push_back(std::normal_distribution<float>()(random));
    sums.push_back(inputs[0][i] + inputs[1][i] + inputs[2][i]);
  }
  std::vector<std::thread> threads;
  for (int rank = 0; rank < kWorld; ++rank) threads.emplace_back(run_rank, rank);
  for (std::thread& thread : threads) thread.join();
  puts("all right");
}
