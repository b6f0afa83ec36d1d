// The CPU platform's launcher, and its side of waiting.
#include <fenv.h>
#include <sched.h>
#include <time.h>

#include "platform/platform.h"

namespace r4d {

__thread Place place;

static const Entry* entries;

Entry::Entry(const char* symbol, void (*body)(const Launch&))
    : symbol(symbol), body(body), next(entries) {
  entries = this;
}

// Spins for a peer on another core, yields to one that needs this core, and sleeps for a late one.
void relax(u32 polls) {
  constexpr u32 kSpins = 128, kYields = 4096;
  if (polls < kSpins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  } else if (polls < kYields) {
    sched_yield();
  } else {
    const timespec nap{0, 50'000};
    nanosleep(&nap, nullptr);
  }
}

u64 clock_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return u64(now.tv_sec) * 1'000'000'000 + now.tv_nsec;
}

extern "C" const Entry* r4d_host_find(const char* symbol) {
  const Entry* entry = entries;
  while (entry && strcmp(entry->symbol, symbol) != 0) entry = entry->next;
  return entry;
}

extern "C" void r4d_host_run(const Entry* entry, const Launch* launch, u32 blocks) {
  // The caller may flush subnormals or round another way, which would change the bits.
  fenv_t callers;
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  for (u32 block = 0; block < blocks; ++block) {
    place = {block, blocks};
    entry->body(*launch);
  }
  fesetenv(&callers);
}

}  // namespace r4d
