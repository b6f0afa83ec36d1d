// A float sum of registered arrays, by the pull protocol. A one-shot has one shard, which every
// rank sums for itself. A two-shot has a shard for each rank, which that rank sums and writes to
// all.
//
// A shard has a tile for each channel. What the peers cannot reach goes through this rank's
// scratch, which has a buffer for each rank. So every rank decides that for itself.
#pragma once

#include "core/arrays.h"
#include "core/sum.h"
#include "sync/pull.h"

namespace r4d {

// Sums this thread's packs, from `i` up to `end`, of each rank's `input` into `kTargets` `output`s.
template <u32 kWorld, u32 kTargets>
R4D_FN void sum_tile(const Launch& launch, const ArrayAddresses* of_rank, u32 i, u32 end) {
  constexpr u32 kRanks = kWorld == kAnyWorld ? MAX_PULL_RANKS : kWorld;
  // Each pass takes `kInFlight` packs of every rank.
  const auto passes = [&](auto in_flight) {
    constexpr u32 kInFlight = sizeof in_flight / sizeof(Pack);
    R4D_ROLLED
    for (; i + (kInFlight - 1) * threads() < end; i += kInFlight * threads()) {
      Pack got[kRanks][kInFlight] = {};
      R4D_UNROLL
      for (u32 k = 0; k < kRanks * kInFlight; ++k) {
        const Pack* from = reinterpret_cast<const Pack*>(of_rank[k % kRanks].input);
        if (has_rank<kWorld>(launch, k % kRanks))
          got[k % kRanks][k / kRanks] = load_payload(from + (i + k / kRanks * threads()));
      }
      // The branch on the dtype is free while the loads are in flight.
      with_dtype<FloatSum>(launch, [&](const auto zero) {
        R4D_UNROLL
        for (u32 n = 0; n < kInFlight; ++n) {
          auto total = zero;
          R4D_UNROLL
          for (u32 rank = 0; rank < kRanks; ++rank) {
            if (has_rank<kWorld>(launch, rank)) total.add(launch, got[rank][n]);
          }
          const Pack sum = total.result(launch);
          R4D_UNROLL
          for (u32 rank = 0; rank < kTargets; ++rank) {
            Pack* to = reinterpret_cast<Pack*>(of_rank[rank].output);
            if (has_rank<kWorld>(launch, rank)) store_payload(to + (i + n * threads()), sum);
          }
        }
      });
    }
  };
  struct Several {
    Pack packs[8 / kRanks];
  };
  if constexpr (kRanks <= 4) passes(Several{});
  passes(Pack{});
}

template <u32 kWorld, bool kTwoShot>
R4D_FN void reduce_by_pulling(const Launch& launch) {
  using Protocol = Pull<kWorld, kTwoShot>;
  // Where this rank's shard begins in each rank's arrays. A one-shot has only the first output.
  R4D_SHARED ArrayAddresses of_rank[MAX_PULL_RANKS];
  const u32 me = launch.rank, packs = Arrays<kWorld>::packs(launch.bytes);
  const u32 shard = launch.channels * launch.tile_packs, start = kTwoShot ? me * shard : 0;
  const ArrayOf<kWorld> input(launch.input, launch.bytes), output(launch.output, launch.bytes);
  Protocol pull(launch);

  pdl_wait();
  Round<kWorld> round(launch);
  // In a one-shot, peers read all of the input, so sums in place must wait for the closing.
  const bool writes_directly =
      kTwoShot ? pull.shares_output()
               : (launch.input != launch.output || !pull.shares_input()) &&
                     (kWorld != kAnyWorld ||
                      (launch.bytes && (launch.output | launch.bytes) % PACK_BYTES == 0));
  // The scratch of shard `rank` is the buffer for that peer, or the spare one. A one-shot has its
  // input in the first buffer, and its sums in the spare one.
  const auto buffer = [&](u64 first, u32 n) {
    return first + (2 * n + round.parity()) * launch.scratch_bytes;
  };
  const auto scratch_of_shard = [&](u32 rank, bool is_input) {
    const bool is_spare = kTwoShot ? rank == me : !is_input;
    return buffer(launch.scratch, is_spare ? round.peers() : peer_index(rank, me));
  };
  // A `PeerScratch` points to the peer's buffers for this rank. A one-shot needs its first ones.
  const auto scratch_at_peer = [&](u32 index) {
    const u64 skipped = kTwoShot ? 0 : 2 * own_index_at(launch, index) * launch.scratch_bytes;
    return buffer(scratch_for<kWorld>(launch, index).scratch - skipped, 0);
  };

  u32 channel = block();
  R4D_ROLLED
  do {
    const u32 first = channel * launch.tile_packs, end = first + launch.tile_packs;
    // Calls `visit(scratch, i)` for pack `i` of the message, for this channel's tile of each shard.
    const auto each_pack = [&](bool is_input, auto visit) {
      R4D_ROLLED
      for (u32 rank = 0; rank < (kTwoShot ? round.world() : 1); ++rank) {
        Pack* scratch = reinterpret_cast<Pack*>(scratch_of_shard(rank, is_input));
        R4D_ROLLED
        for (u32 i = first + thread(); i < end && rank * shard + i < packs; i += threads())
          visit(scratch + i, rank * shard + i);
      }
    };

    if (R4D_RARELY(!pull.shares_input())) {
      // After a fault, a late peer may still be reading the scratch for an earlier call.
      if (!round.failed())
        each_pack(true, [&](Pack* scratch, u32 i) { store_payload(scratch, input.load(i)); });
      sync_block();
    }
    pull.offer(round, channel);
    if (channel == block()) round.announce();
    const u32 own_first = computed_now(first + thread()),
              own_end = computed_now(least(end, packs - least(packs, start)));
    const u64 offset = start * PACK_BYTES;
    if (thread() == threads() - 1) {
      of_rank[me].input =
          pull.shares_input() ? launch.input + offset : scratch_of_shard(kTwoShot * me, true);
      of_rank[kTwoShot * me].output =
          writes_directly ? launch.output + offset : scratch_of_shard(me, false);
    }
    bool is_healthy = pull.open(round, [&](u32 index, ArrayAddresses theirs) {
      const auto located = [&](u64 address) {
        return R4D_RARELY(address == Protocol::kInScratch) ? scratch_at_peer(index)
                                                           : address + offset;
      };
      ArrayAddresses& entry = of_rank[rank_at_index(index, me)];
      entry.input = located(theirs.input);
      if (kTwoShot) entry.output = located(theirs.output);
    });
    if (is_healthy) {
      constexpr u32 kTargets = !kTwoShot ? 1 : kWorld == kAnyWorld ? MAX_PULL_RANKS : kWorld;
      sum_tile<kWorld, kTargets>(launch, of_rank, own_first, own_end);
      is_healthy = pull.close(round);
    }
    if (R4D_RARELY(!is_healthy | !writes_directly)) {
      if (!is_healthy) round.warn_peers();
      each_pack(false, [&](const Pack* scratch, u32 i) {
        output.store(i, is_healthy ? load_payload(scratch) : poison());
      });
    }
  } while ((channel += blocks()) < launch.channels);
  round.finish();
}

}  // namespace r4d
