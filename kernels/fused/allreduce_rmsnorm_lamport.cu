// A Lamport one-shot all-reduce with the RMSNorm epilogue. A block takes whole rows, and sends all
// of them before it waits for any. On the wire: (W - 1) * bytes from each rank, in one trip.
#include "core/instances.h"
#include "epilogue/rmsnorm.h"
#include "sync/lamport.h"

namespace r4d {

template <u32 kWorld, class Type, bool kAnyForm>
R4D_FN void sum_and_normalise(const Launch& launch, Pack* sums) {
  const r4d_rmsnorm& call = launch.tail.norm.call;
  const u32 rows = call.rows, packs = u32(call.cols) / 8;
  const auto input = [&](u32 i) { return RowArray<kWorld>::load(call.inp, i); };

  if (kWorld == kAnyWorld) reload_fields_of(launch);
  pdl_wait();
  // This load and the round's are in flight together: one memory latency before the first send.
  Pack mine = thread() < packs ? input(block() * packs + thread()) : Pack{};
  Round<kWorld> round(launch);
  Lamport<kWorld> lamport(round);
  R4D_ROLLED
  for (u32 row = block(); row < rows; row += blocks()) {
    R4D_ROLLED
    for (u32 k = thread(); k < packs; k += threads()) {
      if (row != block() || k != thread()) mine = input(row * packs + k);
      lamport.send_to_all(row * packs + k, mine);
    }
  }
  round.check_start();

  const auto sum_of = [&](u32 i) { return lamport.template reduce<Sum<Type>>(i, input(i)); };
  R4D_ROLLED
  for (u32 row = block(); row < rows; row += blocks())
    rmsnorm_row<kWorld, Type, kAnyForm>(launch.tail.norm, row, sums, sum_of);
  round.finish();
}

template <u32 kWorld, class Type>
R4D_FN void allreduce_rmsnorm_lamport(const Launch& launch) {
  R4D_SHARED Pack sums[NORM_ROW_PACKS];
  const r4d_rmsnorm& call = launch.tail.norm.call;
  // With more ranks, a kernel that holds both bodies spills registers, and loses more than it
  // gains.
  if (kWorld != 2 || R4D_RARELY(u64(call.scale) | call.group_size | call.fp32_weight))
    return sum_and_normalise<kWorld, Type, true>(launch, sums);
  sum_and_normalise<kWorld, Type, false>(launch, sums);
}

}  // namespace r4d

R4D_HALF_KERNEL(allreduce_rmsnorm_lamport)
