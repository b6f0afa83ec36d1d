// The multimem kernels for the CPU, with the branch that NVSwitch takes. The library's own CPU
// kernels have only the other branch, so these get a namespace and a list of their own.
#include "switch.h"

#define r4d r4d_on_switch
#define r4d_cpu_find r4d_switch_find
#define r4d_cpu_run r4d_switch_run
#define r4d_cpu_set_wait_hook r4d_switch_set_wait_hook
#define R4D_HAS_MULTIMEM 1

#include "core/sum.h"
#include "platform/cpu.cpp"

namespace r4d {

template <class T, class Visit>
void each_copy_of(u64 address, Visit visit) {
  char* copies[MAX_RANKS];
  for (int k = copies_behind(address, copies); k-- > 0;) visit(reinterpret_cast<T*>(copies[k]));
}

// The switch keeps to no order of ranks. This one adds from the last down.
template <Dtype kType>
Pack multimem_sum(u64 from) {
  Floats sums[4] = {};
  const auto widen = kType == Dtype::Bf16   ? Bf16::widen
                     : kType == Dtype::Fp16 ? Fp16::widen
                                            : Fp32::widen;
  const auto narrow = kType == Dtype::Bf16   ? Bf16::narrow
                      : kType == Dtype::Fp16 ? Fp16::narrow
                                             : Fp32::narrow;
  each_copy_of<Pack>(from, [&](const Pack* copy) {
    for (u32 k = 0; k < 4; ++k) {
      const Floats values = widen(load_relaxed(copy).word[k]);
      sums[k] = {sums[k].low + values.low, sums[k].high + values.high};
    }
  });
  return {{narrow(sums[0]), narrow(sums[1]), narrow(sums[2]), narrow(sums[3])}};
}

template <class T>
void multimem_store(u64 to, T value) {
  each_copy_of<T>(to, [&](T* copy) { store_relaxed(copy, value); });
}

void fence_aliases() { fence(); }

}  // namespace r4d

#include "collectives/all_gather_lamport_multimem.cu"
#include "collectives/allreduce_multimem.cu"
#include "collectives/reduce_scatter_multimem.cu"

const void* find_multimem_kernel(const char* symbol) { return r4d::r4d_cpu_find(symbol); }
