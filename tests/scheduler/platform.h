// The kernels' primitives on the simulated machine. kernels/platform/cuda.h documents them.
#pragma once

#define R4D_FN inline
#define R4D_COLD_FN inline
#define R4D_OUTLINED_FN inline
// machine.cpp gives each block a copy of the kernels' thread-local storage.
#define R4D_SHARED static __thread
#define R4D_UNROLL
#define R4D_ROLLED

#define R4D_ENTRY(symbol, ...) static const bool symbol = r4d::add_kernel(#symbol, __VA_ARGS__);

#include "platform/cpu_numbers.h"

namespace r4d {

using Body = void (*)(const Launch&);
bool add_kernel(const char* symbol, Body body);

u32 thread();
u32 threads();
u32 block();
u32 blocks();

bool any_in_block(bool mine);
inline void sync_block() { any_in_block(false); }

constexpr u32 kWarpSize = 2;
u32 shuffle_xor(u32 value, u32 mask);

inline void pdl_wait() {}
inline void pdl_trigger() {}
inline void reload_fields_of(const Launch&) {}

// Every access comes down to these two, which take 8 bytes at a time.
void load_bytes(const void* from, void* value, u32 size, u32 alignment);
void store_bytes(void* to, const void* value, u32 size, u32 alignment);

template <class T>
T load_local(const T* from) {
  T value;
  load_bytes(from, &value, sizeof(T), alignof(T));
  return value;
}
template <class T>
void store_local(T* to, T value) {
  store_bytes(to, &value, sizeof(T), alignof(T));
}

template <class T>
T load_relaxed(const T* from) {
  return load_local(from);
}
template <class T>
void store_relaxed(T* to, T value) {
  store_local(to, value);
}
inline u64 load_acquire(const u64* from) { return load_local(from); }
inline u64 poll_flag(const u64* from) { return load_acquire(from); }
inline void acquire_polled() {}
inline u64 load_at_start(const u64* from) { return load_local(from); }
inline Pack load_payload(const Pack* from) { return load_local(from); }
inline void store_payload(Pack* to, Pack pack) { store_local(to, pack); }
inline Pack load_streaming(const Pack* from) { return load_payload(from); }
inline void store_streaming(Pack* to, Pack pack) { store_payload(to, pack); }

#define R4D_HAS_DISCARD 1
constexpr u32 kLineBytes = 2 * PACK_BYTES;
inline void discard_line(u64 address) {
  const Pack rubbish[2] = {{{1, 2, 3, 4}}, {{5, 6, 7, 8}}};
  store_bytes(reinterpret_cast<void*>(address), rubbish, kLineBytes, kLineBytes);
}

void fence();
void fence_local();
inline void fence_and_store(u64* to, u64 value) {
  fence();
  store_local(to, value);
}
inline void store_after_launches(u64* to, u64 value) { store_local(to, value); }
inline void store_after_loads(u64* to, u64 value) { store_local(to, value); }

bool claim(u64* word, u64 value);
u32 add_local(u32* word, u32 amount);
inline void subtract_one(u32* word) { add_local(word, ~0u); }

constexpr u32 kPollsPerCheck = 1;
void relax(u32 polls);
inline void idle_briefly() {}
u64 clock_ns();

}  // namespace r4d
