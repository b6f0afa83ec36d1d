// How a rank numbers its peers, and where it finds their memory in the `Launch`.
#pragma once

#include <stddef.h>

#include "core/world.h"

namespace r4d {

// A rank numbers its peers from 0 in rank order, skipping itself. It has separate receive buffers
// for each peer index. With two ranks the index is 0 in both directions, so both ranks of the bare
// API may call themselves rank 0.
R4D_FN u32 peer_index(u32 peer, u32 own_rank) { return peer - (peer > own_rank); }
R4D_FN u32 rank_at_index(u32 index, u32 own_rank) { return index + (index >= own_rank); }

// Another rank, and its peer index at this rank.
struct Peer {
  u32 index, rank;
  R4D_FN operator u32() const { return rank; }
};

// The block's threads divide the peer indices among them, and call `visit(index)` once for each.
// `first` is a different number below `threads()` in each thread.
template <u32 kWorld, class Visit>
R4D_FN void split_peers(const Launch& launch, u32 first, Visit visit) {
  const u32 peers = world_of<kWorld>(launch) - 1;
  if constexpr (kWarpSize >= MAX_RANKS) {
    if (first < peers) visit(first);
  } else {
    for (u32 index = first; index < peers; index += threads()) visit(index);
  }
}

// Element `index` of an array that begins `offset` bytes into the launch's argument.
//
// This and the next two functions return copies. If a function returns a reference into `launch`,
// nvcc no longer treats `launch` as constant, and reloads its fields in every inner loop.
template <class T>
R4D_FN T in_argument(const Launch& launch, u32 offset, u32 index) {
  return reinterpret_cast<const T*>(reinterpret_cast<const u8*>(&launch) + offset)[index];
}

template <u32 kWorld>
R4D_FN Outbox outbox_for(const Launch& launch, u32 index) {
  static_assert(kWorld <= NEAR_OUTBOXES + 1);
  if constexpr (kWorld != kAnyWorld) return launch.outboxes[index];
  return in_argument<Outbox>(launch, launch.outboxes_at, index);
}

// Lamport kernels do not get these. With a fixed `kWorld` they must begin the tail, which saves a
// load for each.
template <u32 kWorld>
R4D_FN PeerScratch scratch_for(const Launch& launch, u32 index) {
  const u32 offset = kWorld == kAnyWorld ? launch.peer_scratch_at : offsetof(Launch, tail);
  return in_argument<PeerScratch>(launch, offset, index);
}

// Two addresses, or two distances between addresses.
struct ArrayAddresses {
  u64 input, output;
};

// This rank's arrays at one peer's addresses. An array that the peer may not touch is 0.
template <u32 kWorld>
R4D_FN ArrayAddresses arrays_at_peer(const Launch& launch, u32 index) {
  const auto resolved = [](u64 word) {
    return word % 2 || !word ? word : load_local(reinterpret_cast<const u64*>(word));
  };
  const Mappings mappings = scratch_for<kWorld>(launch, index).registered;
  const u64 input = resolved(mappings.input), output = resolved(mappings.output);
  return {input ? launch.input + input - 1 : 0, output ? launch.output + output - 1 : 0};
}

// This rank's peer index at the peer that has `index` here.
R4D_FN u32 own_index_at(const Launch& launch, u32 index) {
  return launch.rank - (index < launch.rank);
}

R4D_FN Control* own_control(const Launch& launch) {
  return reinterpret_cast<Control*>(launch.control);
}

// A peer's `Control`, which holds the word to which this rank sends its call header.
template <u32 kWorld>
R4D_FN Control* peer_control(const Launch& launch, u32 index) {
  const u64 headers = outbox_for<kWorld>(launch, index).header - 8 * own_index_at(launch, index);
  return reinterpret_cast<Control*>(headers - offsetof(Control, headers));
}

// The address of any rank's `Control`, this rank's included.
R4D_FN u64 control_of_rank(const Launch& launch, u32 rank) {
  if (rank == launch.rank) return launch.control;
  return reinterpret_cast<u64>(peer_control<kAnyWorld>(launch, peer_index(rank, launch.rank)));
}

R4D_FN Counters* counters_of(const Launch& launch) {
  return reinterpret_cast<Counters*>(launch.counters);
}

// After a broadcast's first barrier: whether some rank has a progress callback.
R4D_FN bool any_rank_has_callback(const Launch& launch) {
  return !load_relaxed(&counters_of(launch)->no_host_waited);
}

R4D_FN LocalState* local_state(const Launch& launch) {
  return reinterpret_cast<LocalState*>(launch.local_state);
}

}  // namespace r4d
