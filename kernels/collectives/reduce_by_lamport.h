// One-shot all-reduce for small messages: send everything to all, and reduce what arrives.
#pragma once

#include <stddef.h>

#include "core/arrays.h"
#include "sync/round.h"

namespace r4d {

// `Protocol` is a `Lamport` or a `HostLamport`.
template <u32 kWorld, class Reducer, class Protocol>
R4D_FN void reduce_by_lamport(const Launch& launch) {
  const ArrayOf<kWorld> input(launch.input, launch.bytes), output(launch.output, launch.bytes);
  const ThreadPacks<kWorld> share(Arrays<kWorld>::packs(launch.bytes));

  pdl_wait();
  // This load and the round's are in flight together: one memory latency before the first send.
  const Pack head = share.is_empty() ? Pack{} : input.load(share.first);
  const auto mine = [&](u32 i) { return i == share.first ? head : input.load(i); };
  typename Protocol::RoundType round(launch);
  if constexpr (kWorld != kAnyWorld)
    preload<offsetof(Launch, outboxes) + (kWorld - 1) * sizeof(Outbox)>(launch);
  Protocol lamport(round);
  share.each([&](u32 i) { lamport.send_to_all(i, mine(i)); });
  round.start(has_large_blocks(launch));
  share.each([&](u32 i) { output.store(i, lamport.template reduce<Reducer>(i, mine(i))); });
  round.finish();
}

}  // namespace r4d
