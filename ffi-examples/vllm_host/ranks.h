// A process for each rank, and the host's own all-gather: what torch.distributed is to vLLM.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

[[noreturn]] inline void fail(const std::string& what, const std::string& why) {
  fprintf(stderr, "%s: %s\n", what.c_str(), why.c_str());
  fflush(stdout);
  // Destructors would wait for peers that may be waiting for this rank.
  _exit(1);
}

// Zeroed pages, which processes forked later share. They take memory only once touched.
inline char* map_pages(size_t bytes, int protection = PROT_READ | PROT_WRITE) {
  void* pages = mmap(nullptr, bytes, protection, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) fail("mmap", strerror(errno));
  return static_cast<char*>(pages);
}

struct Rank {
  // Each rank has this much of `arena`, for the CPU form to allocate from.
  static constexpr size_t kArenaBytes = size_t{256} << 20;

  struct Board {
    pthread_barrier_t barrier;
    struct {
      size_t bytes;
      char data[1024];
    } slots[16];
  };

  int rank, world;
  Board* board;
  char* arena;

  void barrier() const { pthread_barrier_wait(&board->barrier); }

  // Every rank's string or vector.
  template <class List>
  std::vector<List> exchange(const List& mine) const {
    using Item = typename List::value_type;
    auto& slot = board->slots[rank];
    slot.bytes = mine.size() * sizeof(Item);
    if (slot.bytes > sizeof slot.data) fail("exchange", "the list is too long");
    memcpy(slot.data, mine.data(), slot.bytes);
    barrier();
    std::vector<List> all(world);
    for (int r = 0; r < world; ++r) {
      all[r].resize(board->slots[r].bytes / sizeof(Item));
      memcpy(all[r].data(), board->slots[r].data, board->slots[r].bytes);
    }
    barrier();
    return all;
  }
};

// Runs `body(Rank)` in `world` new processes, and says whether all succeeded.
template <class Body>
bool run_ranks(int world, Body body) {
  auto* board = reinterpret_cast<Rank::Board*>(map_pages(sizeof(Rank::Board)));
  pthread_barrierattr_t between_processes;
  pthread_barrierattr_init(&between_processes);
  pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&board->barrier, &between_processes, world);
  char* arena = map_pages(world * Rank::kArenaBytes);

  std::set<pid_t> running;
  for (int rank = 0; rank < world; ++rank) {
    const pid_t child = fork();
    if (child < 0) fail("fork", strerror(errno));
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGTERM);
      try {
        body(Rank{rank, world, board, arena});
      } catch (const std::exception& error) {
        fail("rank " + std::to_string(rank), error.what());
      }
      exit(0);
    }
    running.insert(child);
  }
  bool succeeded = true;
  int status = 0;
  for (pid_t ended; (ended = wait(&status)) > 0;) {
    running.erase(ended);
    if (status == 0) continue;
    if (succeeded && WIFSIGNALED(status)) fprintf(stderr, "%s\n", strsignal(WTERMSIG(status)));
    succeeded = false;
    // The barrier has no deadline.
    for (const pid_t child : running) kill(child, SIGTERM);
  }
  return succeeded;
}
