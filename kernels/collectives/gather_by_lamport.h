// All-gather for small messages: send this rank's shard to all, and store what arrives.
#pragma once

#include "core/arrays.h"
#include "sync/lamport.h"

namespace r4d {

// `store(rank, i, pack)` puts pack `i` of a rank's shard into the output.
template <u32 kWorld, bool kMulticast, class Protocol = Lamport<kWorld, kMulticast>, class Store>
R4D_FN void gather_by_lamport(const Launch& launch, Store store) {
  const ArrayOf<kWorld> input(launch.input, launch.bytes);
  const ThreadPacks<kWorld> share(Arrays<kWorld>::packs(launch.bytes));

  pdl_wait();
  // This load and the round's are in flight together: one memory latency before the first send.
  const Pack head = share.is_empty() ? Pack{} : input.load(share.first);
  typename Protocol::RoundType round(launch);
  Protocol lamport(round);
  share.each([&](u32 i) {
    const Pack mine = i == share.first ? head : input.load(i);
    lamport.send_to_all(i, mine);
    if (!kMulticast) store(round.rank(), i, mine);
  });
  round.start(has_large_blocks(launch));

  share.each([&](u32 i) {
    if (lamport.receive(i, [&](u32 rank, Pack pack) { store(rank, i, pack); })) return;
    R4D_ROLLED
    for (u32 rank = 0; rank < round.world(); ++rank) store(rank, i, poison());
  });
  round.finish();
}

// The same, where the output has one whole shard after another.
template <u32 kWorld, bool kMulticast, class Protocol = Lamport<kWorld, kMulticast>>
R4D_FN void gather_by_lamport(const Launch& launch) {
  gather_by_lamport<kWorld, kMulticast, Protocol>(launch, [&](u32 rank, u32 i, Pack pack) {
    ArrayOf<kWorld>(launch.output + rank * launch.stride, launch.bytes).store(i, pack);
  });
}

}  // namespace r4d
