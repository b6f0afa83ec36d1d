// All-gather for small messages: send this rank's shard to all, and store what arrives.
#pragma once

#include "sync/lamport.h"

namespace r4d {

template <u32 kWorld, bool kMulticast>
R4D_FN void gather_by_lamport(const Launch& launch) {
  const auto shard = [&](u32 rank) {
    return Span(launch.output + rank * launch.stride, launch.bytes);
  };
  const Span input(launch.input, launch.bytes);
  const Share share(launch);

  await_predecessor();
  // This load and the round's are in flight together: one memory latency before the first send.
  Pack mine = share.first < share.end ? input.load(share.first) : Pack{};
  Round<kWorld> round(launch);
  Lamport<kWorld, kMulticast> channel(round);

  R4D_ROLLED
  for (u32 i = share.first; i < share.end; i += share.step) {
    const Pack next = i + share.step < share.end ? input.load(i + share.step) : Pack{};
    channel.send_to_all(i, mine);
    if (!kMulticast) shard(round.rank()).store(i, mine);
    mine = next;
  }
  round.advance();

  R4D_ROLLED
  for (u32 i = share.first; i < share.end; i += share.step) {
    if (channel.receive(i, [&](u32 rank, Pack pack) { shard(rank).store(i, pack); })) continue;
    R4D_ROLLED
    for (u32 rank = 0; rank < round.world(); ++rank) shard(rank).store(i, poison());
  }
  round.finish();
}

}  // namespace r4d
