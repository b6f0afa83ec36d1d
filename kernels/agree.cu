// The ranks compare their terms, which also makes it a barrier. One thread runs it.
//
// If every host waits for the outcome, they all stop at the same place, and the group stays usable.
// Otherwise some host has already queued work on the wrong terms, and only a fault can stop that.
#include "sync/lamport.h"
#include "variants.h"

namespace r4d {

R4D_FN void agree(const Launch& launch) {
  constexpr u32 kPacks = sizeof(Terms) / PACK_BYTES;
  struct Packed {
    Pack at[kPacks];
  };
  const Terms& mine = launch.terms;

  await_predecessor();
  Round<kAnyWorld> round(launch);
  Lamport<kAnyWorld> channel(round);
  R4D_UNROLL
  for (u32 i = 0; i < kPacks; ++i) channel.send_to_all(i, bit_cast<Packed>(mine).at[i]);
  round.advance();

  Outcome outcome{mine.listens != 0, 0, 0, 0};
  const auto compare = [&](u32 peer, u32 word, u64 theirs) {
    if (outcome.dissenter || theirs == mine.words[word]) return;
    outcome.dissenter = peer + 1;
    outcome.word = word;
  };
  R4D_ROLLED
  for (u32 i = 0; i < kPacks; ++i) {
    channel.receive(i, [&](u32 peer, Pack pack) {
      compare(peer, 2 * i, bit_cast<Halves>(pack).high);
      if (i > 0) return compare(peer, 2 * i - 1, bit_cast<Halves>(pack).low);
      const u32 listens = pack.word[0], stops = pack.word[1];
      if (!listens) outcome.all_listen = 0;
      if (stops) outcome.stopper = peer + 1;
    });
  }
  if (round.failed()) return;
  if (outcome.dissenter && !outcome.all_listen) round.fail(FAULT_MISMATCH, outcome.dissenter - 1);
  if (mine.listens)
    store_relaxed(&reinterpret_cast<Watch*>(launch.watch)->outcome, bit_cast<u64>(outcome));
}

}  // namespace r4d

R4D_SINGLE_KERNEL(agree)
