// The frame of the Lamport kernels that send each peer a shard of its own.
#pragma once

#include "core/arrays.h"
#include "sync/lamport.h"

namespace r4d {

// Runs a whole kernel. `load(rank, i)` is pack `i` of the input's shard for `rank`, which is sent
// if `exists(rank, i)`. `take(lamport, i, mine)` receives pack `i`, where `mine` is this rank's
// own. `then(lamport)` runs after this thread's last `take`.
template <u32 kWorld, class Protocol, class Exists, class Load, class Take, class Then>
R4D_FN void exchange_by_lamport(const Launch& launch, ThreadPacks<kWorld> share, Exists exists,
                                Load load, Take take, Then then) {
  constexpr u32 kBatch = Protocol::kBatch;
  Pack head{}, outgoing[kBatch] = {};
  const auto load_batch = [&](u32 first, u32 i) {
    R4D_UNROLL
    for (u32 k = 0; k < kBatch; ++k) {
      if (has_peer<kWorld>(launch, first + k))
        outgoing[k] = load(rank_at_index(first + k, launch.rank), i);
    }
  };

  pdl_wait();
  // These loads and the round's are in flight together: one memory latency before the first send.
  if (!share.is_empty()) load_batch(0, share.first), head = load(launch.rank, share.first);
  typename Protocol::RoundType round(launch);
  Protocol lamport(round);
  share.each([&](u32 i) {
    R4D_ROLLED
    for (u32 first = 0; first < (kWorld == kAnyWorld ? round.peers() : 1); first += kBatch) {
      if (first > 0 || i != share.first) load_batch(first, i);
      R4D_UNROLL
      for (u32 k = 0; k < kBatch; ++k) {
        if (has_peer<kWorld>(launch, first + k) && exists(rank_at_index(first + k, launch.rank), i))
          lamport.send_to(first + k, i, outgoing[k]);
      }
    }
  });
  round.start(has_large_blocks(launch));

  share.each([&](u32 i) { take(lamport, i, i == share.first ? head : load(launch.rank, i)); });
  then(lamport);
  round.finish();
}

}  // namespace r4d
