// A barrier, in which the ranks also compare a few words. A broadcast uses it to check that all
// ranks gave the same arguments. One block runs it.
//
// If every rank's host waits for the result, all of them stop at the same place after a difference,
// and the group stays usable. Otherwise some host has already queued work with the wrong arguments,
// and only a fault can stop that work.
#include "core/instances.h"
#include "sync/lamport.h"

namespace r4d {

template <u32 kWorld>
R4D_FN void barrier_lamport(const Launch& launch) {
  constexpr u32 kPacks = sizeof(BarrierArguments) / PACK_BYTES;
  const BarrierArguments& call = launch.tail.barrier;
  // Pack `i` of `call`.
  const auto mine = [&](u32 i) {
    const u64 flags = u64{call.requests_stop} << 32 | call.awaits_result;
    return Halves{i ? call.words[2 * i - 1] : flags, call.words[2 * i]};
  };
  R4D_SHARED BarrierResult results[kPacks];
  u8* no_host_waited = &counters_of(launch)->no_host_waited;

  // The launch before this one only reads that byte, and triggers after its own `pdl_wait`. This
  // one will wait for no peer, so it may pass that trigger on.
  const bool is_needless = call.is_for_callbacks && load_relaxed(no_host_waited);
  if (is_needless) pdl_trigger();
  pdl_wait();
  if (is_needless) return;
  Round<kWorld> round(launch);
  Lamport<kWorld> lamport(round);
  for (u32 i = thread(); i < kPacks; i += threads())
    lamport.send_to_all(i, bit_cast<Pack>(mine(i)));
  round.start();

  for (u32 i = thread(); i < kPacks; i += threads()) {
    BarrierResult result{call.awaits_result != 0, 0, 0, 0};
    u32 any_awaits = call.awaits_result;
    lamport.receive(i, [&](u32 peer, Pack pack) {
      const Halves theirs = bit_cast<Halves>(pack);
      if (theirs.high != mine(i).high) result.differing_rank = peer + 1, result.word = 2 * i;
      if (i > 0 && theirs.low != mine(i).low)
        result.differing_rank = peer + 1, result.word = 2 * i - 1;
      if (i == 0 && !pack.word[0]) result.all_await = 0;
      if (i == 0 && pack.word[1]) result.stopping_rank = peer + 1;
      any_awaits |= pack.word[0];
    });
    results[i] = result;
    if (i == 0) store_relaxed(no_host_waited, u8{!any_awaits});
  }
  const bool failed = round.block_failed();
  round.finish();
  if (failed || thread() > 0) return;

  BarrierResult result = results[0];
  for (u32 i = 1; i < kPacks && !result.differing_rank; ++i)
    result.differing_rank = results[i].differing_rank, result.word = results[i].word;
  if (result.differing_rank && !result.all_await)
    round.fail(FAULT_MISMATCH, result.differing_rank - 1);
  StatusWords* status = reinterpret_cast<StatusWords*>(launch.status);
  if (call.awaits_result) store_relaxed(&status->barrier_result, bit_cast<u64>(result));
}

}  // namespace r4d

R4D_COPYING_KERNEL(barrier_lamport)
