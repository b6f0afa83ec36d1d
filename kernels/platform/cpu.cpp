// The CPU platform's launcher, and its side of waiting.
#include <sched.h>
#include <time.h>

#if defined(__x86_64__)
#include <cpuid.h>
#else
#include <fenv.h>
#endif

#include "platform/platform.h"

namespace r4d {

#if defined(__x86_64__)
// The MXCSR that rounds to nearest, keeps subnormals and masks every exception.
constexpr u32 kDefaultMode = 0x1f80;

// Not `__builtin_cpu_supports`, which needs a part of libgcc that Rust does not link.
const bool has_avx2 = [] {
  u32 a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE)) return false;
  asm volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
  constexpr u32 kSavesYmm = 6;
  return (a & kSavesYmm) == kSavesYmm && __get_cpuid_count(7, 0, &a, &b, &c, &d) && b & bit_AVX2;
}();
#endif

static const Entry* entries;

Entry::Entry(const char* symbol, void (*body)(const Launch&))
    : symbol(symbol), body(body), next(entries) {
  entries = this;
}

// Spins for a peer on another core, yields to one that needs this core, and sleeps for a late one.
//
// A peer soon gives the core back, but another program keeps it for a whole time channel. So after
// a long yield, this thread spins more before it risks the next; but not so much that 15 peers'
// spins would make a yield long.
void relax(u32 polls) {
  constexpr u32 kLeastSpins = 128, kMoreSpins = 1024, kYields = 4096, kLongYieldNs = 1'000'000;
  static __thread u32 more_spins;
  if (polls < kLeastSpins || polls - kLeastSpins < more_spins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  } else if (polls < kYields) {
    const u64 start = clock_ns();
    sched_yield();
    more_spins = clock_ns() - start > kLongYieldNs ? kMoreSpins : more_spins / 2;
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

using WaitHook = void (*)(const StatusWords*, u64);
static WaitHook wait_hook;

extern "C" void r4d_cpu_set_wait_hook(WaitHook hook) {
  __atomic_store_n(&wait_hook, hook, __ATOMIC_RELAXED);
}

// The hook runs the application's code, which may change the floating-point mode.
void while_waiting(const StatusWords* status, u64 waited_ns) {
  const WaitHook hook = __atomic_load_n(&wait_hook, __ATOMIC_RELAXED);
  if (!hook) return;
  hook(status, waited_ns);
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(kDefaultMode);
#else
  fesetenv(FE_DFL_ENV);
#endif
}

extern "C" const Entry* r4d_cpu_find(const char* symbol) {
  const Entry* entry = entries;
  while (entry && strcmp(entry->symbol, symbol) != 0) entry = entry->next;
  return entry;
}

// The caller may flush subnormals or round another way, which would change the bits. It gets its
// mode back, and its exception flags too.
extern "C" void r4d_cpu_run(const Entry* entry, const Launch* launch) {
#if defined(__x86_64__)
  // <fenv.h> would also swap the x87's state, which no kernel uses, at the cost of a small call.
  constexpr u32 kFlags = 0x3f;
  const u32 callers = __builtin_ia32_stmxcsr();
  if ((callers & ~kFlags) != kDefaultMode) __builtin_ia32_ldmxcsr(kDefaultMode);
  entry->body(*launch);
  if (__builtin_ia32_stmxcsr() != callers) __builtin_ia32_ldmxcsr(callers);
#else
  fenv_t callers;
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  entry->body(*launch);
  fesetenv(&callers);
#endif
}

}  // namespace r4d
