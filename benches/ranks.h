// A process for each rank, and how the ranks meet on the host.
#pragma once

#include <cuda_runtime.h>
#include <pthread.h>
#include <r4d.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

[[noreturn]] inline void fail(const char* what, const char* why) {
  fprintf(stderr, "%s: %s\n", what, why);
  exit(1);
}
#define CUDA(call) \
  if (const cudaError_t code = (call)) fail(#call, cudaGetErrorString(code))
#define R4D(call) \
  if ((call) != R4D_OK) fail(#call, r4d_last_error())

constexpr int kMostRanks = 16;

// Memory that all the ranks' processes share.
struct Board {
  pthread_barrier_t barrier;
  char slots[kMostRanks][512];
};

struct Rank {
  int rank, world;
  Board* board;
  cudaStream_t stream;

  void barrier() const { pthread_barrier_wait(&board->barrier); }

  template <class T>
  std::vector<T> exchange(const T& mine) const {
    static_assert(sizeof(T) <= sizeof board->slots[0]);
    memcpy(board->slots[rank], &mine, sizeof mine);
    barrier();
    std::vector<T> all(world);
    for (int r = 0; r < world; ++r) memcpy(&all[r], board->slots[r], sizeof mine);
    barrier();
    return all;
  }

  // Zeroed memory on every rank, at this rank's addresses. It lasts until the process ends.
  std::vector<void*> share(size_t bytes) const {
    struct Handle {
      uint64_t length = R4D_AR_HANDLE_MAX_BYTES;
      char bytes[R4D_AR_HANDLE_MAX_BYTES];
    } mine;
    std::vector<void*> pointers(world);
    R4D(r4d_ar_ipc_alloc(bytes, 1, &pointers[rank], mine.bytes, &mine.length));
    const std::vector<Handle> all = exchange(mine);
    for (int r = 0; r < world; ++r) {
      if (r != rank) R4D(r4d_ar_ipc_open(all[r].bytes, all[r].length, &pointers[r]));
    }
    return pointers;
  }

  void* allocate(size_t bytes) const {
    void* pointer;
    CUDA(cudaMalloc(&pointer, bytes));
    CUDA(cudaMemsetAsync(pointer, 0, bytes, stream));
    CUDA(cudaStreamSynchronize(stream));
    return pointer;
  }
};

// Runs `body(Rank)` in `world` new processes, a GPU each as far as they go. Exits if one fails.
template <class Body>
void run_ranks(int world, Body body) {
  void* shared =
      mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) fail("mmap", strerror(errno));
  Board* board = static_cast<Board*>(shared);
  pthread_barrierattr_t between_processes;
  pthread_barrierattr_init(&between_processes);
  pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&board->barrier, &between_processes, world);

  fflush(stdout);
  std::vector<pid_t> children;
  for (int rank = 0; rank < world; ++rank) {
    children.push_back(fork());
    if (children.back() < 0) fail("fork", strerror(errno));
    if (children.back() > 0) continue;
    int gpus;
    CUDA(cudaGetDeviceCount(&gpus));
    CUDA(cudaSetDevice(rank % gpus));
    Rank me{rank, world, board};
    CUDA(cudaStreamCreateWithFlags(&me.stream, cudaStreamNonBlocking));
    R4D(r4d_ar_set_timeout_ms(5000));
    if (rank == 0) {
      cudaDeviceProp card;
      CUDA(cudaGetDeviceProperties(&card, 0));
      printf("\n%d ranks on %d x %s\n", world, gpus < world ? gpus : world, card.name);
    }
    body(me);
    CUDA(cudaDeviceSynchronize());
    me.barrier();
    exit(0);
  }
  for (int status; wait(&status) > 0;) {
    if (status == 0) continue;
    // Every kernel gives up within seconds. Only then is it safe to end a process under MPS.
    sleep(8);
    for (pid_t child : children) kill(child, SIGTERM);
    exit(1);
  }
}

// The rank counts on the command line, or else `usual`.
inline std::vector<int> worlds(int argc, char** argv, std::vector<int> usual, int most) {
  std::vector<int> chosen;
  for (int i = 1; i < argc; ++i) {
    chosen.push_back(atoi(argv[i]));
    if (chosen.back() < 2 || chosen.back() > most)
      fail(argv[i], "not a rank count for this benchmark");
  }
  return chosen.empty() ? usual : chosen;
}
