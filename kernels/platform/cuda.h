// NVIDIA GPUs. Every access to memory that a peer touches has system scope.
#pragma once

#define R4D_FN __device__ __forceinline__
#define R4D_COLD_FN static __device__ __noinline__
#define R4D_UNROLL _Pragma("unroll")
#define R4D_ROLLED _Pragma("unroll 1")

// Exports `body(const Launch&)` as `symbol`. Two blocks a multiprocessor caps registers at 64.
#define R4D_ENTRY(symbol, ...)                                      \
  extern "C" __global__ void __launch_bounds__(r4d::MAX_THREADS, 2) \
      symbol(const __grid_constant__ r4d::Launch launch) {          \
    __VA_ARGS__(launch);                                            \
  }

namespace r4d {

// Where this thread is.
R4D_FN u32 thread() { return threadIdx.x; }
R4D_FN u32 threads() { return blockDim.x; }
R4D_FN u32 block() { return blockIdx.x; }
R4D_FN u32 blocks() { return gridDim.x; }

// Barriers among the threads of a block.
R4D_FN void sync_block() { __syncthreads(); }
R4D_FN bool any_in_block(bool mine) { return __syncthreads_or(mine); }

// A launch may start before its predecessor in the stream has ended, and must touch no memory
// until `await_predecessor` returns. `admit_successor` lets the next launch start likewise.
R4D_FN void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
R4D_FN void admit_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Memory that only this rank touches, or whose value at the start of the launch will do.
template <class T>
R4D_FN T load_local(const T* from) {
  __builtin_assume(__isGlobal(from));
  return *from;
}
template <class T>
R4D_FN void store_local(T* to, T value) {
  __builtin_assume(__isGlobal(to));
  *to = value;
}
R4D_FN u64 load_at_start(const u64* from) { return load_local(from); }

// Words that another rank, or the host, accesses at the same time.
R4D_FN u64 load_relaxed(const u64* from) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}
R4D_FN u64 load_acquire(const u64* from) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}
R4D_FN void store_relaxed(u64* to, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}
R4D_FN void store_release(u64* to, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}
R4D_FN u8 load_relaxed(const u8* from) {
  u32 value;
  asm volatile("ld.relaxed.sys.global.u8 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}
R4D_FN void store_relaxed(u8* to, u8 value) {
  asm volatile("st.relaxed.sys.global.u8 [%0], %1;" ::"l"(to), "r"(u32{value}) : "memory");
}

// Two relaxed 8-byte accesses in one instruction.
R4D_FN Pack load_relaxed(const Pack* from) {
  Pack pack;
  asm volatile(
      "{ .reg .b64 low, high; ld.relaxed.sys.global.v2.b64 {low, high}, [%4];"
      "  mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }"
      : "=r"(pack.word[0]), "=r"(pack.word[1]), "=r"(pack.word[2]), "=r"(pack.word[3])
      : "l"(from)
      : "memory");
  return pack;
}
R4D_FN void store_relaxed(Pack* to, Pack pack) {
  asm volatile(
      "{ .reg .b64 low, high; mov.b64 low, {%1, %2}; mov.b64 high, {%3, %4};"
      "  st.relaxed.sys.global.v2.b64 [%0], {low, high}; }" ::"l"(to),
      "r"(pack.word[0]), "r"(pack.word[1]), "r"(pack.word[2]), "r"(pack.word[3])
      : "memory");
}

// Payload that crosses between ranks, with a release and an acquire between the two accesses.
R4D_FN Pack load_payload(const Pack* from) { return load_relaxed(from); }
R4D_FN void store_payload(Pack* to, Pack pack) { store_relaxed(to, pack); }

// Sets a zero word in this rank's own memory, and says whether this thread was the one to do so.
R4D_FN bool claim(u64* word, u64 value) {
  return atomicCAS(reinterpret_cast<unsigned long long*>(word), 0, value) == 0;
}

// Waiting: what to do after a failed poll, and how many polls go between looks at the clock.
constexpr u32 kPollsPerLook = 128;
R4D_FN void relax(u32) {}
R4D_FN u64 clock_ns() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Pairs of 16-bit floats. Narrowing rounds to nearest even, and turns any NaN into 0x7fff.
R4D_FN Floats widen_fp16(u32 pair) {
  Floats wide;
  asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(wide.low), "=f"(wide.high)
      : "r"(pair));
  return wide;
}
R4D_FN u32 narrow_fp16(Floats wide) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(wide.high), "f"(wide.low));
  return pair;
}
R4D_FN u32 narrow_bf16(Floats wide) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(wide.high), "f"(wide.low));
  return pair;
}

template <class To, class From>
R4D_FN To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace r4d
