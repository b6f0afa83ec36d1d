// AMD GPUs, from clang's builtins alone. cuda.h documents the primitives, and docs/amd.md says what
// each becomes on each target. Memory that a peer touches is uncached or fine-grained.
#pragma once

#define R4D_DEVICE __attribute__((device))
#define R4D_FN R4D_DEVICE inline __attribute__((always_inline))
// A function that calls another needs a stack, so these two kinds must not.
#define R4D_COLD_FN R4D_OUTLINED_FN
#define R4D_OUTLINED_FN [[maybe_unused]] static R4D_DEVICE __attribute__((noinline))
#define R4D_SHARED __attribute__((shared))
#define R4D_UNROLL _Pragma("unroll")
#define R4D_ROLLED _Pragma("unroll 1")

// The body reads the `Launch` where the runtime put it. A reference to the parameter would be to a
// copy in scratch memory. The second parameter is for `clock_ns`. The block's size is loaded first,
// so that no loop loads it.
#define R4D_ENTRY(symbol, ...)                                                              \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, r4d::MAX_THREADS))) void \
  symbol(r4d::Launch, r4d::u64) {                                                           \
    asm volatile("" ::"s"(r4d::threads()));                                                 \
    __VA_ARGS__(*(const r4d::Launch*)&r4d::launch_argument<r4d::hoisted_bytes(#symbol)>()); \
  }

namespace r4d {

template <class To, class From>
R4D_FN To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
using Constant = const __attribute__((address_space(4))) T;

// The arguments lie in host memory on a Radeon, so no loop over packs should load them. The
// compiler moves a load out of a loop only if it knows that the address is valid. A returned
// reference tells it so, and a pointer does not.
template <u32 kBytes>
struct alignas(Launch) LaunchHead {
  u8 bytes[kBytes];
};
template <u32 kBytes>
R4D_FN Constant<LaunchHead<kBytes>>& launch_argument() {
  return *(Constant<LaunchHead<kBytes>>*)__builtin_amdgcn_kernarg_segment_ptr();
}
// Only some kernels have the registers for that. On gfx9 none has, and none is left for the tail in
// the instances for over four ranks, or in the flag two-shot for four. They would spill.
template <u32 kLength>
constexpr u32 hoisted_bytes([[maybe_unused]] const char (&symbol)[kLength]) {
#if defined(__GFX9__)
  return 1;
#else
  const char last = symbol[kLength - 2];
  const bool has_registers =
      last >= '2' && last <= '4' && __builtin_strcmp(symbol, "allreduce_twoshot_w4") != 0;
  return has_registers ? sizeof(Launch) : __builtin_offsetof(Launch, tail);
#endif
}

// The runtime's own arguments follow ours, and unlike ours they can be found from any function.
template <class T>
R4D_FN T argument_at(int offset) {
  return *(Constant<T>*)((Constant<u8>*)__builtin_amdgcn_implicitarg_ptr() + offset);
}
constexpr int kClockArgument = -8, kBlocksArgument = 0, kThreadsArgument = 12;

R4D_FN u32 thread() { return __builtin_amdgcn_workitem_id_x(); }
R4D_FN u32 threads() { return argument_at<uint16_t>(kThreadsArgument); }
R4D_FN u32 block() { return __builtin_amdgcn_workgroup_id_x(); }
R4D_FN u32 blocks() { return argument_at<u32>(kBlocksArgument); }

// Waits for this wave's accesses, write-backs and invalidations. The compiler's own waits fall
// short in two places. clang 19 drops the one that must follow a write-back if it sees no store in
// flight. And on gfx9 a barrier has none, though a later release waits only for its own wave's
// stores.
R4D_FN void drain() {
#if defined(__GFX12__)
  asm volatile("s_wait_storecnt 0\n s_wait_loadcnt 0" ::: "memory");
#elif defined(__GFX11__)
  asm volatile("s_waitcnt_vscnt null, 0\n s_waitcnt vmcnt(0)" ::: "memory");
#else
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#endif
}

R4D_FN void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  drain();
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// A wavefront holds one or two warps of 32. Its lanes move in step, so none may wait for another.
constexpr u32 kWarpSize = 32;
R4D_FN u32 shuffle_xor(u32 value, u32 mask) {
  const u32 lane = __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0));
  return __builtin_amdgcn_ds_bpermute((lane ^ mask) * 4, value);
}

R4D_FN bool any_in_wave(bool mine) { return __builtin_amdgcn_ballot_w64(mine) != 0; }
R4D_FN bool any_in_block(bool mine) {
  static_assert(MAX_THREADS <= kWarpSize * kWarpSize, "one warp reads all the votes");
  R4D_SHARED u32 votes[kWarpSize];
  const u32 lane = thread() % kWarpSize, vote = any_in_wave(mine);
  if (lane == 0) votes[thread() / kWarpSize] = vote;
  sync_block();
  const bool any = any_in_wave(lane * kWarpSize < threads() && votes[lane]);
  sync_block();
  return any;
}

// Launches never overlap. But HIP orders them only at the scope of one GPU, and sync/round.h counts
// on system scope. Its argument holds even so: every store that clears a Lamport buffer or a flag
// has system scope itself, so that store is in memory when its kernel has ended.
R4D_FN void pdl_wait() {}
R4D_FN void pdl_trigger() {}

R4D_FN void reload_fields_of(const Launch&) {}

// Without the address space, an access would also have to allow for shared memory and scratch.
template <class T>
R4D_FN auto global(T* pointer) {
  return (__attribute__((address_space(1))) T*)pointer;
}

// What moves a `T` in one instruction. A class cannot be copied between address spaces.
template <u32 kBytes>
using Bits = u32 __attribute__((ext_vector_type(kBytes / 4)));
template <class T>
R4D_FN auto bits_of(T value) {
  if constexpr (__is_class(T)) {
    static_assert(alignof(T) >= sizeof(T));
    return bit_cast<Bits<sizeof(T)>>(value);
  } else {
    return value;
  }
}

template <class T>
R4D_FN T load_local(const T* from) {
  const auto bits = *global(reinterpret_cast<const decltype(bits_of(*from))*>(from));
  return bit_cast<T>(bits);
}
template <class T>
R4D_FN void store_local(T* to, T value) {
  *global(reinterpret_cast<decltype(bits_of(value))*>(to)) = bits_of(value);
}

constexpr int kSystem = __HIP_MEMORY_SCOPE_SYSTEM;

R4D_FN u64 load_relaxed(const u64* from) {
  return __hip_atomic_load(global(from), __ATOMIC_RELAXED, kSystem);
}
R4D_FN u64 load_acquire(const u64* from) {
  return __hip_atomic_load(global(from), __ATOMIC_ACQUIRE, kSystem);
}
// An acquire empties the caches under every wave nearby, so a wait does that once, at its end.
R4D_FN u64 poll_flag(const u64* from) { return load_relaxed(from); }
R4D_FN void acquire_polled() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, ""); }
R4D_FN u64 load_at_start(const u64* from) { return load_relaxed(from); }
R4D_FN void store_relaxed(u64* to, u64 value) {
  __hip_atomic_store(global(to), value, __ATOMIC_RELAXED, kSystem);
}
R4D_FN void fence() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  drain();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
}
R4D_FN void fence_and_store(u64* to, u64 value) {
  fence();
#if defined(__GFX11__) || defined(__GFX12__)
  // A Radeon takes its peers' writes through its host data path (HDP), where the flag could
  // overtake the payload. A read over the link returns only after those writes. See docs/amd.md.
  load_relaxed(to);
  drain();
#endif
  store_relaxed(to, value);
}
R4D_FN void store_after_launches(u64* to, u64 value) {
  fence();
  store_relaxed(to, value);
}
R4D_FN void store_after_loads(u64* to, u64 value) { store_relaxed(to, value); }
R4D_FN u8 load_relaxed(const u8* from) {
  return __hip_atomic_load(global(from), __ATOMIC_RELAXED, kSystem);
}
R4D_FN void store_relaxed(u8* to, u8 value) {
  __hip_atomic_store(global(to), value, __ATOMIC_RELAXED, kSystem);
}

// LLVM has no 16-byte atomics, and it waits for each volatile access before it starts the next. So
// that a thread's polls and sends overlap, a poll is two atomic loads, and a store is assembly. The
// compiler does not know of that store, so every release has a `drain`.
R4D_FN Pack load_relaxed(const Pack* from) {
  const u64* half = reinterpret_cast<const u64*>(from);
  return bit_cast<Pack>(Halves{load_relaxed(half), load_relaxed(half + 1)});
}
R4D_FN void store_relaxed(Pack* to, Pack pack) {
  // On gfx9, the next two instructions must not overwrite the registers of so wide a store.
  asm volatile(
#if defined(__GFX12__)
      "global_store_b128 %0, %1, off scope:SCOPE_SYS"
#elif defined(__GFX11__)
      "global_store_b128 %0, %1, off"
#elif defined(__gfx90a__)
      "global_store_dwordx4 %0, %1, off\n s_nop 1"
#else
      "global_store_dwordx4 %0, %1, off sc0 sc1\n s_nop 1"
#endif
      :
      : "v"(global(to)), "v"(bits_of(pack))
      : "memory");
}

// The acquire has emptied the caches, so a plain load will do.
R4D_FN Pack load_payload(const Pack* from) { return load_local(from); }
R4D_FN void store_payload(Pack* to, Pack pack) { store_relaxed(to, pack); }
R4D_FN Pack load_streaming(const Pack* from) { return load_payload(from); }
R4D_FN void store_streaming(Pack* to, Pack pack) { store_payload(to, pack); }

R4D_FN bool claim(u64* word, u64 value) {
  u64 zero = 0;
  return __hip_atomic_compare_exchange_strong(global(word), &zero, value, __ATOMIC_RELAXED,
                                              __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

R4D_FN u32 add_local(u32* word, u32 amount) {
  return __hip_atomic_fetch_add(global(word), amount, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
R4D_FN void subtract_one(u32* word) { add_local(word, ~0u); }
R4D_FN void fence_local() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
  drain();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
}

constexpr u32 kPollsPerCheck = 128;
R4D_FN void relax(u32) { __builtin_amdgcn_s_sleep(1); }
R4D_FN void idle_briefly() { __builtin_amdgcn_s_sleep(16); }
// The counter's rate differs between cards, so the host passes the nanoseconds in 1024 ticks.
R4D_FN u64 clock_ns() {
  return __builtin_readsteadycounter() / 1024 * argument_at<u64>(kClockArgument);
}

R4D_FN float square_root(float x) { return __builtin_sqrtf(x); }

R4D_FN Floats widen_fp16(u32 pair) {
  return {float(bit_cast<_Float16>(uint16_t(pair))),
          float(bit_cast<_Float16>(uint16_t(pair >> 16)))};
}
R4D_FN u32 narrow_one_fp16(float wide) {
  // Otherwise the conversion merges with a multiplication before it, and one rounding is lost.
  asm("" : "+v"(wide));
  return wide != wide ? 0x7fff : bit_cast<uint16_t>(_Float16(wide));
}

}  // namespace r4d

#include "platform/narrow.h"
