// The CPU. A launch is one block of one thread, the caller's. Kernels work with any grid.
#pragma once

#define R4D_FN inline __attribute__((always_inline))
#define R4D_COLD_FN [[maybe_unused]] static __attribute__((noinline, cold))
#define R4D_OUTLINED_FN [[maybe_unused]] static __attribute__((noinline))
#define R4D_SHARED
#define R4D_UNROLL _Pragma("GCC unroll 16")
#define R4D_ROLLED

#define R4D_ENTRY(symbol, ...) static const r4d::Entry symbol(#symbol, r4d::flattened<__VA_ARGS__>);

#include "platform/cpu_numbers.h"

namespace r4d {

// A kernel. Constructing one adds it to the list that `r4d_cpu_find` searches.
struct Entry {
  Entry(const char* symbol, void (*body)(const Launch&));
  const char* symbol;
  void (*body)(const Launch&);
  const Entry* next;
};

// As on a GPU, a kernel is one function, and its stores cannot change its argument. Otherwise its
// state would live in memory, and be loaded again for every pack.
template <void (*body)(const Launch&)>
__attribute__((flatten)) void flattened(const Launch& __restrict launch) {
  body(launch);
}

constexpr u32 thread() { return 0; }
constexpr u32 threads() { return 1; }
constexpr u32 block() { return 0; }
constexpr u32 blocks() { return 1; }

R4D_FN void sync_block() {}
R4D_FN bool any_in_block(bool mine) { return mine; }

constexpr u32 kWarpSize = 1;
R4D_FN u32 shuffle_xor(u32 value, u32) { return value; }

// On a GPU the boundary between two launches orders their accesses; here this fence does.
R4D_FN void pdl_wait() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }
R4D_FN void pdl_trigger() {}

R4D_FN void reload_fields_of(const Launch&) {}

template <class T>
R4D_FN T load_local(const T* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
R4D_FN void store_local(T* to, T value) {
  memcpy(to, &value, sizeof value);
}

R4D_FN u64 load_relaxed(const u64* from) { return __atomic_load_n(from, __ATOMIC_RELAXED); }
R4D_FN u64 load_acquire(const u64* from) { return __atomic_load_n(from, __ATOMIC_ACQUIRE); }
R4D_FN u64 poll_flag(const u64* from) { return load_acquire(from); }
R4D_FN void acquire_polled() {}
R4D_FN u64 load_at_start(const u64* from) { return load_relaxed(from); }
R4D_FN void store_relaxed(u64* to, u64 value) { __atomic_store_n(to, value, __ATOMIC_RELAXED); }
R4D_FN void fence() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }
R4D_FN void fence_and_store(u64* to, u64 value) {
  fence();
  __atomic_store_n(to, value, __ATOMIC_RELEASE);
}
R4D_FN void store_after_launches(u64* to, u64 value) { fence_and_store(to, value); }
R4D_FN void store_after_loads(u64* to, u64 value) { fence_and_store(to, value); }
R4D_FN u8 load_relaxed(const u8* from) { return __atomic_load_n(from, __ATOMIC_RELAXED); }
R4D_FN void store_relaxed(u8* to, u8 value) { __atomic_store_n(to, value, __ATOMIC_RELAXED); }

// These packs really do tear between their halves, as they may over a link.
R4D_FN Pack load_relaxed(const Pack* from) {
  const u64* half = reinterpret_cast<const u64*>(from);
  return bit_cast<Pack>(Halves{load_relaxed(half), load_relaxed(half + 1)});
}
R4D_FN void store_relaxed(Pack* to, Pack pack) {
  u64* half = reinterpret_cast<u64*>(to);
  store_relaxed(half, bit_cast<Halves>(pack).low);
  store_relaxed(half + 1, bit_cast<Halves>(pack).high);
}

R4D_FN Pack load_payload(const Pack* from) { return load_local(from); }
R4D_FN void store_payload(Pack* to, Pack pack) { store_local(to, pack); }
R4D_FN Pack load_streaming(const Pack* from) { return load_payload(from); }
R4D_FN void store_streaming(Pack* to, Pack pack) { store_payload(to, pack); }

// A single thread moves payload in long runs, at any alignment, and not a pack at a time.
#define R4D_HAS_RUNS 1

// The two runs are apart, or the same. Above 2 KiB glibc copies with `rep movsb`, which AMD's Zen 3
// runs at a twentieth of its speed if the target is 1 to 31 bytes further into its page than the
// source. That is just how an array from malloc lies to the scratch.
R4D_FN void move_run(u8* to, const u8* from, u64 bytes) {
  const u64 lead = (u64(to) - u64(from)) % 4096, most = lead && lead < 32 ? 2048 : bytes;
  for (u64 done = 0; done < bytes; done += most)
    memmove(to + done, from + done, bytes - done < most ? bytes - done : most);
}

// Precedes a loop whose turns touch different bytes, though its arrays may coincide.
#if defined(__clang__)
#define R4D_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define R4D_INDEPENDENT _Pragma("GCC ivdep")
#endif

// `vectorised<loop>(...)` calls `loop`, compiled for AVX2 if the machine has it. AVX-512 gains
// nothing.
#if defined(__x86_64__)
extern const bool has_avx2;
template <auto loop, class... Arguments>
__attribute__((target("avx2"), flatten)) void with_avx2(Arguments... arguments) {
  loop(arguments...);
}
#endif
template <auto loop, class... Arguments>
__attribute__((noinline, flatten)) void vectorised(Arguments... arguments) {
#if defined(__x86_64__)
  if (has_avx2) return with_avx2<loop>(arguments...);
#endif
  loop(arguments...);
}

R4D_FN bool claim(u64* word, u64 value) {
  u64 zero = 0;
  return __atomic_compare_exchange_n(word, &zero, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

R4D_FN u32 add_local(u32* word, u32 amount) {
  return __atomic_fetch_add(word, amount, __ATOMIC_RELAXED);
}
R4D_FN void subtract_one(u32* word) { add_local(word, ~0u); }
R4D_FN void fence_local() { fence(); }

constexpr u32 kPollsPerCheck = 16;
void relax(u32 polls);
R4D_FN void idle_briefly() {}
u64 clock_ns();

// A kernel occupies the application's own thread, so a long wait lets the application interrupt it.
#define R4D_RUNS_ON_CALLER 1
void while_waiting(const StatusWords* status, u64 waited_ns);

}  // namespace r4d
