// The frame of the kernels that sum rows by the Lamport protocol, and then normalise them. A
// cluster sends all its rows before it waits for any.
#pragma once

#include "epilogue/rmsnorm.h"
#include "sync/lamport.h"

namespace r4d {

// The exchange of a one-shot, by a `Lamport` or a `HostLamport`.
template <class Protocol, class Type>
class OneShotRows {
 public:
  using RoundType = typename Protocol::RoundType;
  static constexpr bool kRelays = false;

  R4D_FN OneShotRows(RoundType& round, u32 packs) : lamport_(round), packs_(packs) {}

  R4D_FN void send(u32 row, u32 k, Pack mine) { lamport_.send_to_all(row * packs_ + k, mine); }
  template <class... Reload>
  R4D_FN Pack sum(u32 row, u32 k, Pack mine, Reload... reload) {
    return lamport_.template reduce<Sum<Type>>(row * packs_ + k, mine, reload...);
  }

 private:
  Protocol lamport_;
  const u32 packs_;
};

// Pack `k` of a row of the input. This needs only the first cache line of the launch.
template <u32 kWorld>
R4D_FN Pack input_pack(const Launch& launch, u32 row, u32 k) {
  const void* input = reinterpret_cast<const void*>(launch.input);
  return RowArray<kWorld>::load(input, row * row_packs(launch) + k);
}

// Where a thread has one pack of a row, it loads that ahead.
template <u32 kWorld>
R4D_FN Pack load_head(const Launch& launch, u32 row) {
  if (kNormLoops<kWorld>) return {};
  return input_pack<kWorld>(launch, row, least(thread_in_cluster(), row_packs(launch) - 1));
}

template <u32 kWorld, class Type, class Exchange, bool kIsPlain>
R4D_FN void sum_and_normalise(const Launch& launch, NormSharedMemory<kWorld>& shared) {
  pdl_wait();
  // This load and the round's are in flight together: one memory latency before the first send.
  // All else that the kernel prepares comes after them, and hides in that time.
  Pack head = load_head<kWorld>(launch, cluster());
  typename Exchange::RoundType round(launch);
  RmsNorm<kWorld, Type, kIsPlain> norm(launch, shared);
  const auto input = [&](u32 row, u32 k) { return input_pack<kWorld>(launch, row, k); };
  u32 row = norm.first_row;
  const auto mine = [&](u32 k) { return kNormLoops<kWorld> ? input(row, k) : head; };
  Exchange exchange(round, norm.packs);
  norm.each_pack([&](u32 k) { exchange.send(row, k, mine(k)); });
  R4D_ROLLED
  for (u32 later = row; R4D_RARELY((later = norm.row_after(later)) > 0);)
    norm.each_pack([&](u32 k) { exchange.send(later, k, input(later, k)); });
  round.start();
  if constexpr (Exchange::kRelays) {
    u32 next = row;
    R4D_ROLLED
    do {
      norm.each_pack([&](u32 k) {
        exchange.relay(next, k, [&] { return next == row ? mine(k) : input(next, k); });
      });
    } while (R4D_RARELY((next = norm.row_after(next)) > 0));
    // On AMD, this also keeps one half of a wave from waiting before the other half has sent.
    round.block_failed();
  }
  R4D_ROLLED
  for (;;) {
    const auto start_loads = [&] { norm.start_loads(row); };
    start_loads();
    norm.finish_row(row, [&](u32 k) {
      // Only the plain one-shot would spill those loads.
      if constexpr (!kIsPlain || Exchange::kRelays) {
        return exchange.sum(row, k, mine(k));
      } else {
        return exchange.sum(row, k, head, start_loads);
      }
    });
    row = norm.row_after(row);
    if (!R4D_RARELY(row > 0)) break;
    head = load_head<kWorld>(launch, row);
    sync_block();
  }
  round.finish();
}

// An `Exchange` has `send(row, k, mine)` and `sum(row, k, mine)`, for pack `k` of a row. With
// `kRelays`, `relay(row, k, load_mine)` comes between them.
template <u32 kWorld, class Type, class Exchange>
R4D_FN void norm_by_lamport(const Launch& launch) {
  R4D_SHARED NormSharedMemory<kWorld> shared;
  if constexpr (kNormLoops<kWorld>) reload_fields_of(launch);
#if R4D_HAS_CLUSTERS
  // A second copy of the body is worth its size only where it has been timed.
  if constexpr (!kNormLoops<kWorld>) {
    if (R4D_RARELY(!is_plain_norm(launch)))
      return sum_and_normalise<kWorld, Type, Exchange, false>(launch, shared);
    return sum_and_normalise<kWorld, Type, Exchange, true>(launch, shared);
  }
#endif
  sum_and_normalise<kWorld, Type, Exchange, false>(launch, shared);
}

}  // namespace r4d
