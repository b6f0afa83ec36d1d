// NVIDIA GPUs. Every access to memory that a peer touches has system scope.
#pragma once

#define R4D_FN __device__ __forceinline__
#define R4D_COLD_FN static __device__ __noinline__
#define R4D_OUTLINED_FN static __device__ __noinline__
// A variable that the threads of a block share.
#define R4D_SHARED __shared__
#define R4D_UNROLL _Pragma("unroll")
#define R4D_ROLLED _Pragma("unroll 1")

// Exports `body(const Launch&)` as `symbol`. The bound caps registers at 64.
#define R4D_ENTRY(symbol, ...)                                      \
  extern "C" __global__ void __launch_bounds__(r4d::MAX_THREADS, 1) \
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

// A block has whole warps. `shuffle_xor` gives the `value` of the lane whose number differs from
// this lane's by `mask`. The whole warp must call it together.
constexpr u32 kWarpSize = 32;
R4D_FN u32 shuffle_xor(u32 value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }
#define R4D_HAS_WARP_MAX 1
R4D_FN u32 warp_max(u32 value) { return __reduce_max_sync(~0u, value); }

// Programmatic dependent launch (PDL). A kernel may start before its predecessor in the stream has
// ended. Until `pdl_wait` returns, it may read only what no running kernel writes, and write only
// shared memory. `pdl_trigger` lets the next one start.
R4D_FN void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
R4D_FN void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#if __CUDA_ARCH__ >= 900
// A cluster is a few neighbouring blocks that can write to each other's shared memory. In a launch
// without clusters, each block is one.
#define R4D_HAS_CLUSTERS 1
#define R4D_SPECIAL_REGISTER(function, name)      \
  R4D_FN u32 function() {                         \
    u32 value;                                    \
    asm("mov.u32 %0, %%" name ";" : "=r"(value)); \
    return value;                                 \
  }
R4D_SPECIAL_REGISTER(clusters, "nclusterid.x")
R4D_SPECIAL_REGISTER(cluster_blocks, "cluster_nctarank")
R4D_SPECIAL_REGISTER(block_in_cluster, "cluster_ctarank")
#undef R4D_SPECIAL_REGISTER
// Clusters have a power of two of blocks. `%clusterid` would cost two float conversions.
R4D_FN u32 cluster() { return block() >> __popc(cluster_blocks() - 1); }

// Counts the bytes that the cluster writes to a block's shared memory, where it lies itself. It is
// good for one use. Unlike a barrier of the cluster, it does not wait for earlier stores to global
// memory. Every thread of the cluster calls `expect`, `await_cluster` and `await_bytes`, in that
// order, and `store` only between the last two.
class ClusterInbox {
 public:
  R4D_FN void expect(u32 bytes) {
    if (thread() == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;"
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(offset(this)),
          "r"(bytes)
          : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }
  R4D_FN void await_cluster() {
    __syncwarp();
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
  }

  // `to` is this block's address of the place.
  R4D_FN void store(u32 block, void* to, u64 value) {
    asm volatile(
        "{ .reg .b32 to, inbox; mapa.shared::cluster.u32 to, %0, %2;"
        "  mapa.shared::cluster.u32 inbox, %1, %2;"
        "  st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [to], %3, [inbox]; }" ::"r"(
            offset(to)),
        "r"(offset(this)), "r"(block), "l"(value)
        : "memory");
  }

  R4D_FN void await_bytes() {
    for (u32 is_full = 0; !is_full;) {
      asm volatile(
          "{ .reg .pred full; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 full, [%1], "
          "0;"
          "  selp.u32 %0, 1, 0, full; }"
          : "=r"(is_full)
          : "r"(offset(this))
          : "memory");
    }
  }

 private:
  static R4D_FN u32 offset(const void* shared) { return __cvta_generic_to_shared(shared); }

  u64 barrier_;
};
#endif

// Makes the compiler load each field of the argument where it is used. Otherwise nvcc loads the
// fields once, ahead of the loops, which is faster until it has to spill registers for them.
R4D_FN void reload_fields_of(const Launch& launch) { asm volatile("" ::"l"(&launch)); }

// Brings the first `kBytes` of the argument, but for its first line, into the SM's two constant
// caches. That is free while the thread waits for a load from memory.
#define R4D_HAS_ARGUMENT_CACHE 1
template <u32 kBytes>
R4D_FN void preload(const Launch& launch) {
  constexpr u32 kLineWords = 16;
  const u32* words = reinterpret_cast<const u32*>(&launch);
  u32 all = 0;
  // One cache serves constant addresses, and the other serves computed ones. `threadIdx.y` is 0.
  R4D_UNROLL
  for (int i = kBytes / 4 - 1; i >= 12; i -= kLineWords) all ^= words[i + threadIdx.y];
  R4D_UNROLL
  for (int i = kBytes / 4 - 1; i >= 12; i -= kLineWords) all ^= words[i];
  // `all` is 0, so this does nothing. But the compiler must keep the loads for it.
  asm volatile("{ .reg .pred never; setp.ne.u32 never, %0, 0; @never pmevent 0; }" ::"r"(all));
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
// A wait for a flag repeats `poll_flag`, and ends with `acquire_polled`. One of the two acquires.
R4D_FN u64 poll_flag(const u64* from) { return load_acquire(from); }
R4D_FN void acquire_polled() {}
R4D_FN void store_relaxed(u64* to, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}
R4D_FN void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
R4D_FN void fence_and_store(u64* to, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}
// Two weaker releases, which need no fence. They rest on the hardware and not on PTX's memory
// model, as the first and last barriers of vLLM's all-reduce do. Over PCIe, and for host memory,
// the transport asks for a fence too.
// - `store_after_launches` releases what earlier launches wrote. That data is in this GPU's L2
//   cache, through which its peers read.
// - `store_after_loads` follows the loads that the block made before its last barrier. Those loads
//   have returned their values, if the block stored something that depends on each. No later write
//   can change those values, and no later load can precede them.
R4D_FN void store_after_launches(u64* to, u64 value) { store_relaxed(to, value); }
R4D_FN void store_after_loads(u64* to, u64 value) { store_relaxed(to, value); }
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

// Payload of that kind which this kernel will not touch again, and which should leave the cache
// first.
R4D_FN u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
R4D_FN Pack load_streaming(const Pack* from) {
  Pack pack;
  asm volatile("ld.relaxed.sys.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(pack.word[0]), "=r"(pack.word[1]), "=r"(pack.word[2]), "=r"(pack.word[3])
               : "l"(from), "l"(evict_first())
               : "memory");
  return pack;
}
R4D_FN void store_streaming(Pack* to, Pack pack) {
  asm volatile("st.relaxed.sys.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to),
               "r"(pack.word[0]), "r"(pack.word[1]), "r"(pack.word[2]), "r"(pack.word[3]),
               "l"(evict_first())
               : "memory");
}

// Drops an aligned line of this rank's own memory from the cache, unwritten. To the memory model
// that is a plain store of arbitrary bytes, which a fence orders like any other.
#define R4D_HAS_DISCARD 1
constexpr u32 kLineBytes = 128;
R4D_FN void discard_line(u64 address) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
}

// Sets a zero word in this rank's own memory, and says whether this thread was the one to do so.
R4D_FN bool claim(u64* word, u64 value) {
  return atomicCAS(reinterpret_cast<unsigned long long*>(word), 0, value) == 0;
}

// A relaxed addition to a word in this rank's own memory, which gives the value before; and a fence
// that only this rank's other blocks need.
R4D_FN u32 add_local(u32* word, u32 amount) {
  __builtin_assume(__isGlobal(word));
  // `threadIdx.y` is 0. Were the address plainly the same in all lanes, the compiler would add for
  // the whole warp, and wait for the result at once in order to give it to every lane.
  return atomicAdd(word + threadIdx.y, amount);
}
R4D_FN void subtract_one(u32* word) {
  asm volatile("red.relaxed.gpu.global.dec.u32 [%0], 0xffffffff;" ::"l"(word) : "memory");
}
R4D_FN void fence_local() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Waiting: what to do after a failed poll, and how many polls come between two reads of the clock.
constexpr u32 kPollsPerCheck = 128;
R4D_FN void relax(u32) {}
// Idles for about half a microsecond. `nanosleep` may take twice as long as it is asked to.
R4D_FN void idle_briefly() {
  for (const u32 start = clock(); u32(clock()) - start < 1000;) continue;
}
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

// Correctly rounded, as are the four operators.
R4D_FN float square_root(float x) { return __fsqrt_rn(x); }

#if __CUDA_ARCH__ >= 890
#define R4D_HAS_FP8 1
// A pair of e4m3fn, rounded to nearest even and clamped to +-448. Any NaN becomes 0x7f.
R4D_FN u32 narrow_fp8(Floats wide) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(wide.high), "f"(wide.low));
  return pair;
}
#endif

template <class To, class From>
R4D_FN To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace r4d

// fp32 accumulation in the switch came with CUDA 12.2.
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1202
#define R4D_HAS_MULTIMEM 1

namespace r4d {

// The sum, over all ranks, of the packs behind a multicast address.
template <Dtype kType>
R4D_FN Pack multimem_sum(u64 from) {
  Pack sum;
#define R4D_LD_REDUCE(type)                                                                 \
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add" type " {%0, %1, %2, %3}, [%4];"  \
               : "=r"(sum.word[0]), "=r"(sum.word[1]), "=r"(sum.word[2]), "=r"(sum.word[3]) \
               : "l"(from)                                                                  \
               : "memory")
  if (kType == Dtype::Bf16) R4D_LD_REDUCE(".acc::f32.v4.bf16x2");
  if (kType == Dtype::Fp16) R4D_LD_REDUCE(".acc::f32.v4.f16x2");
  if (kType == Dtype::Fp32) R4D_LD_REDUCE(".v4.f32");
#undef R4D_LD_REDUCE
  return sum;
}

// Stores to all ranks. Of a pack, only each 4-byte word arrives whole.
R4D_FN void multimem_store(u64 to, Pack pack) {
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to),
               "r"(pack.word[0]), "r"(pack.word[1]), "r"(pack.word[2]), "r"(pack.word[3])
               : "memory");
}
R4D_FN void multimem_store(u64 to, u64 whole) {
  asm volatile("multimem.st.relaxed.sys.global.b64 [%0], %1;" ::"l"(to), "l"(whole) : "memory");
}

// Orders accesses through a multicast address against those through the ordinary one.
R4D_FN void fence_aliases() { asm volatile("fence.proxy.alias;" ::: "memory"); }

}  // namespace r4d
#endif
