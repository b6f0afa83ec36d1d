// The Lamport protocol through host memory. A rank writes each pack once, to its own send buffer,
// and its peers poll it there. A message takes one write and one read over the link, and no fence.
//
// Arrival is as in lamport.h: each 8-byte half of a pack proves its own, by an upper word that is
// not zero. host_round.h says who clears a pack, and why a poll never sees an older one.
//
// Escapes. Upper words of 0 and 1 both travel as 1, and the pack's escape words say which each was.
// Those words also hold the launch's number, so they prove their own arrival and are never cleared.
#pragma once

#include "core/sum.h"
#include "sync/host_round.h"
#include "sync/lamport_buffers.h"

namespace r4d {

// With `kScatters`, a send buffer has a shard for each peer index, and each shard has whole
// segments. This gives the segment in which a peer has pack `i` for this rank.
template <bool kScatters>
R4D_FN HostSegment* segment_from(const Launch& launch, u32 index, u32 i, u32 turn) {
  const u32 first =
      kScatters ? own_index_at(launch, index) * segments_for(packs_for(launch.bytes)) : 0;
  return SendBuffer::of_peer(launch, index).segment(first + i / HOST_SEGMENT_PACKS, turn);
}

// The long part of a wait for pack `i` of the peer indices `first` to `end`, with its escape words.
template <bool kScatters>
R4D_COLD_FN bool wait_for_host_packs(const Launch& launch, u32 call, u32 others, u32 first, u32 end,
                                     u32 i, u64 number) {
  return wait_for(launch, call, others, [&] {
    R4D_ROLLED
    for (; first < end; ++first) {
      const u32 awaited = rank_at_index(first, launch.rank);
      HostSegment* segment = segment_from<kScatters>(launch, first, i, number);
      if (load_relaxed(&segment->header) != header_of(launch, call)) return awaited;
      const Pack pack = load_relaxed(payload_in(segment, i));
      if (!pack.word[1] | !pack.word[3]) return awaited;
      if (!has_escaped(pack)) continue;
      const Halves escapes = bit_cast<Halves>(load_relaxed(escapes_in(segment, i)));
      if (least(escapes.low, escapes.high) < 2 * number) return awaited;
    }
    return kNobody;
  });
}

// It has the methods of `Lamport`. A kernel sends by `send_to` if `kScatters`, and otherwise by
// `send_to_all`. It sends every pack from 0 to the end of `Launch::bytes`.
template <bool kScatters>
class HostLamport {
 public:
  using RoundType = HostRound;
  // How many peers a thread polls at once.
  static constexpr u32 kBatch = 4;

  R4D_FN explicit HostLamport(HostRound& round) : round_(round) {
    round.reserve(shard_segments() * (kScatters ? round.peers() : 1));
  }

  R4D_FN void send_to(u32 index, u32 i, Pack pack) const {
    send(index * shard_segments() * HOST_SEGMENT_PACKS + i, pack);
  }
  R4D_FN void send_to_all(u32 i, Pack pack) const { send(i, pack); }

  template <class Take>
  R4D_FN bool receive(u32 i, Take take) {
    // A peer that began together with this rank needs so long for its writes to land. An earlier
    // poll would miss them, and cost a whole round trip.
    if (!has_polled_) idle_briefly();
    has_polled_ = true;
    R4D_ROLLED
    for (u32 first = 0; first < round_.peers(); first += kBatch) {
      const u32 end = least(first + kBatch, round_.peers());
      Pack got[kBatch] = {};
      wait_for_batch(first, end, i, got);
      // Every peer is running, so waiting successors can no longer keep one from starting.
      if (end == round_.peers()) pdl_trigger();
      R4D_UNROLL
      for (u32 k = 0; k < kBatch; ++k) {
        if (first + k >= end) continue;
        if (R4D_RARELY(has_escaped(got[k]))) got[k] = unescaped(got[k], first + k, i);
        take(rank_at_index(first + k, round_.rank()), masked(got[k]));
      }
    }
    return !round_.failed();
  }

  template <class Reducer>
  R4D_FN Pack reduce(u32 i, Pack mine) {
    const Launch& launch = round_.launch;
    Reducer total;
    if (round_.rank() == 0) total.add(launch, mine);
    const bool has_all = receive(i, [&](u32 rank, Pack pack) {
      total.add(launch, pack);
      if (rank + 1 == round_.rank()) total.add(launch, mine);
    });
    return has_all ? total.result(launch) : poison();
  }

 private:
  R4D_FN u32 shard_segments() const { return segments_for(packs_for(round_.launch.bytes)); }

  R4D_FN void send(u32 i, Pack pack) const {
    if (round_.failed()) return;
    HostSegment* segment = round_.own.segment(i / HOST_SEGMENT_PACKS, round_.number);
    pack = masked(pack);
    if (R4D_RARELY(has_escaped(pack))) {
      const Halves escapes{2 * round_.number + pack.word[1] % 2,
                           2 * round_.number + pack.word[3] % 2};
      store_relaxed(escapes_in(segment, i), bit_cast<Pack>(escapes));
      pack.word[1] += !pack.word[1], pack.word[3] += !pack.word[3];
    }
    store_relaxed(payload_in(segment, i), pack);
    if (i % HOST_SEGMENT_PACKS == 0) round_.sign(i / HOST_SEGMENT_PACKS);
  }

  R4D_FN HostSegment* segment_of(u32 index, u32 i) const {
    return segment_from<kScatters>(round_.launch, index, i, round_.number);
  }

  // A pack that has arrived is not polled again. An escaped one always takes the long wait.
  R4D_FN void wait_for_batch(u32 first, u32 end, u32 i, Pack* got) {
    u32 missing = (1 << (end - first)) - 1;
    const auto poll = [&] {
      u64 headers[kBatch] = {};
      R4D_UNROLL
      for (u32 k = 0; k < kBatch; ++k) {
        if (!(missing >> k & 1)) continue;
        HostSegment* segment = segment_of(first + k, i);
        got[k] = load_relaxed(payload_in(segment, i));
        headers[k] = load_relaxed(&segment->header);
      }
      R4D_UNROLL
      for (u32 k = 0; k < kBatch; ++k) {
        const bool is_signed = headers[k] == header_of(round_.launch, round_.call());
        missing &= ~(u32(is_signed & !has_escaped(got[k])) << k);
      }
      return missing == 0;
    };
    round_.wait(poll, [&](u32 call, u32 others) {
      return wait_for_host_packs<kScatters>(round_.launch, call, others, first, end, i,
                                            round_.number);
    });
  }

  R4D_FN Pack unescaped(Pack pack, u32 index, u32 i) const {
    const Pack escapes = load_relaxed(escapes_in(segment_of(index, i), i));
    if (pack.word[1] < 2) pack.word[1] = escapes.word[0] % 2;
    if (pack.word[3] < 2) pack.word[3] = escapes.word[2] % 2;
    return pack;
  }

  HostRound& round_;
  bool has_polled_ = false;
};

}  // namespace r4d
