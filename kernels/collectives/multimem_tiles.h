// What the two multimem reductions share.
#pragma once

#include "sync/channels.h"
#include "sync/multicast.h"

namespace r4d {

// Copies `input(rank)` to buffer `rank` of this rank's own scratch, where the switch can reach it.
template <u32 kParts, class Input>
R4D_FN void copy_to_scratch(Channel<kAnyWorld, kParts>& channel, Input input) {
  const auto place = [&](u32 rank) {
    return Tile(channel.own_scratch(rank) + channel.this_step(), input(rank).bytes());
  };
  copy_each(channel.list, channel.round.world(), input, place);
}

// The block calls `put(i, sum)` for each of the `packs` that all ranks have copied to `place`.
template <class Type, class Put>
R4D_FN void sum_in_switch(const Multicast& multicast, u64 place, u32 packs, Put put) {
  constexpr u32 kInFlight = 4;
  R4D_ROLLED
  for (u32 first = thread(); first < packs; first += kInFlight * threads()) {
    Pack sums[kInFlight] = {};
    each_in_flight<kInFlight>(
        first, packs, [&](u32 k, u32 i) { sums[k] = multicast.sum<Type>(place + i * PACK_BYTES); });
    each_in_flight<kInFlight>(first, packs, [&](u32 k, u32 i) { put(i, sums[k]); });
  }
}

// A `barrier` across which accesses may change between the multicast and the ordinary address.
template <u32 kParts>
R4D_FN bool barrier_across_aliases(const Multicast& multicast,
                                   Channel<kAnyWorld, kParts>& channel) {
  multicast.fence();
  const bool passed = channel.barrier(/*after_writes=*/true, /*reads_scratch=*/true);
  multicast.fence();
  // The application may now close, and reuse an adopted buffer that a late peer has yet to sum.
  if (R4D_RARELY(!passed)) channel.round.warn_peers();
  return passed;
}

}  // namespace r4d
