// Closes communicators on adopted buffers while other threads use them, and unmaps the buffers at
// once.
#include <sys/mman.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <r4d_vllm.hpp>
#include <thread>

int main() {
  for (int round = 0; round < 300; ++round) {
    void* buffer = mmap(nullptr, sizeof(r4d::Signal), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    r4d::Signal* const signals[] = {static_cast<r4d::Signal*>(buffer)};
    auto* custom = new r4d::CustomAllreduce(signals, nullptr, 0, 0, 1, true, {"cpu", 0, nullptr});
    r4d_comm* const comm = custom->comm();

    std::atomic<int> calls{0};
    const auto repeat = [&](auto call) {
      return std::thread([&, call] {
        while (call() != R4D_INVALID_ARGUMENT) ++calls;
      });
    };
    std::thread threads[] = {
        repeat([=] { return r4d_comm_check(comm); }),
        repeat([=] { return round % 2 ? r4d_comm_abort(comm) : r4d_comm_barrier(comm, nullptr); }),
    };
    while (calls < 100) std::this_thread::yield();
    delete custom;
    munmap(buffer, sizeof(r4d::Signal));
    for (std::thread& thread : threads) thread.join();
  }
  puts("passed");
}
