// The Lamport protocol: the receiver polls the payload itself, so a message costs one trip.
//
// A stage holds zero where nothing has arrived. Each 8-byte half of a pack proves its own arrival
// by not being zero, so a pack may tear between its halves. No fence is needed, because no access
// vouches for another. The thread that reads a pack clears it, and round.h shows why the sender
// cannot write there again before that.
//
// Halves travel XORed with a constant that real data all but never holds. The two values that this
// turns into 0 and 1 both travel as 1, and a note byte behind the stage says which it was. The note
// too is zero until it arrives, and is cleared by its reader. So every payload keeps its bits.
#pragma once

#include "span.h"
#include "sync/multicast.h"
#include "sync/round.h"

namespace r4d {

// A multicast store lands at the same place on every rank, the sender included. So with
// `kMulticast` there is a lane for every rank, and a rank receives from itself too.
template <u32 kWorld, bool kMulticast = false>
class Lamport {
 public:
  // How many lanes a thread polls at once.
  static constexpr u32 kBatch = kWorld == kAnyWorld ? 4 : kWorld - !kMulticast;

  R4D_FN explicit Lamport(Round<kWorld>& round) : round_(round) {
    if (kMulticast) multicast().fence();
  }

  // Sends `packs[k]` to the peer in lane `first + k`, as its pack `i` from this rank.
  R4D_FN void send_batch(u32 first, u32 i, const Pack* packs) const {
    if (round_.failed()) return;
    bool needs_notes = false;
    in_batch(first, [&](u32 k, u32 lane) {
      store_relaxed(stage_at(lane) + i, encoded(packs[k]));
      needs_notes |= has_reserved(masked(packs[k]));
    });
    if (!R4D_RARELY(needs_notes)) return;
    in_batch(first, [&](u32 k, u32 lane) { send_notes(stage_at(lane), i, packs[k]); });
  }

  R4D_FN void send_to_all(u32 i, Pack pack) const {
    if (round_.failed()) return;
    if (kMulticast) {
      multicast().store_halves(reinterpret_cast<u64>(stage_at(round_.rank()) + i), encoded(pack));
    } else {
      round_.each_lane([&](u32 lane) { store_relaxed(stage_at(lane) + i, encoded(pack)); });
    }
    if (!R4D_RARELY(has_reserved(masked(pack)))) return;
    // There is no multicast store of a byte.
    R4D_ROLLED
    for (u32 lane = 0; lane < lanes(); ++lane) send_notes(stage_at(lane), i, pack);
  }

  // Waits for pack `i` of every sender, and calls `take(sender, pack)` in rank order. After a fault
  // it returns false, and what `take` got is worthless.
  template <class Take>
  R4D_FN bool receive(u32 i, Take take) {
    return receive_lanes(i, [&](u32 lane, Pack pack) { take(sender_in(lane), pack); });
  }

  // Likewise, with the sender's lane in place of its rank.
  template <class Take>
  R4D_FN bool receive_lanes(u32 i, Take take) {
    R4D_ROLLED
    for (u32 first = 0; first < lanes(); first += kBatch) {
      Pack got[kBatch];
      if (!round_.wait([&] { return glance(first, i, got); }, [&] { return look(first, i, got); }))
        return false;
      // Any sooner, and waiting successors could fill a GPU on which a peer has yet to start.
      if (first + kBatch >= lanes()) admit_successor();
      in_batch(first, [&](u32 k, u32 lane) {
        take(lane, masked(got[k]));
        store_relaxed(stage_in(lane) + i, Pack{});
      });
    }
    greeted_ = true;
    return !round_.failed();
  }

  // Pack `i` of every rank, with `mine` in this rank's place, reduced; or poison.
  template <class Reducer>
  R4D_FN Pack reduce(u32 i, Pack mine) {
    const Launch& launch = round_.launch;
    Reducer total;
    // From this rank's place on, each pack is held back by one turn. The first two commute.
    const bool arrived = receive_lanes(i, [&](u32 lane, Pack pack) {
      const bool holds = lane > 0 && lane >= round_.rank();
      const Pack held = mine;
      total.add(launch, holds ? held : pack);
      mine = holds ? pack : held;
    });
    if (!arrived) return poison();
    total.add(launch, mine);
    return total.result(launch);
  }

  // Calls `visit(k, first + k)` for each lane of the batch that begins at `first`.
  template <class Visit>
  R4D_FN void in_batch(u32 first, Visit visit) const {
    R4D_UNROLL
    for (u32 k = 0; k < kBatch; ++k) {
      if (kWorld != kAnyWorld || first + k < lanes()) visit(k, first + k);
    }
  }

 private:
  R4D_FN bool is_greeted(u32 lane) const {
    if (greeted_ || (kMulticast && lane == round_.rank())) return true;
    return round_.greeted_in(kMulticast ? round_.peer(lane).lane : lane);
  }

  // Loads a batch, and says whether it has all arrived and needs no notes.
  R4D_FN bool glance(u32 first, u32 i, Pack* got) {
    bool is_plain = true;
    if (kMulticast) multicast().fence();
    R4D_UNROLL
    for (u32 k = 0; k < kBatch; ++k) got[k] = {};
    in_batch(first, [&](u32 k, u32 lane) {
      got[k] = load_relaxed(stage_in(lane) + i);
      if (kWorld == kAnyWorld) is_plain &= is_greeted(lane);
    });
    if constexpr (kWorld != kAnyWorld) {
      greeted_ = greeted_ || round_.greeted_by_all();
      is_plain &= greeted_;
    }
    in_batch(first, [&](u32 k, u32) { is_plain &= !has_reserved(got[k]); });
    return is_plain;
  }

  // Gives a sender of the batch whose pack or notes are still awaited. Or else it completes `got`
  // from the notes, clears those, and gives `kNobody`.
  R4D_FN u32 look(u32 first, u32 i, Pack* got) const {
    if (kMulticast) multicast().fence();
    u32 odd_halves = 0;
    R4D_ROLLED
    for (u32 lane = first; lane < least(first + kBatch, lanes()); ++lane) {
      const Pack pack = load_relaxed(stage_in(lane) + i);
      bool is_complete = is_greeted(lane) & has_arrived(pack);
      each_reserved(pack, [&](u32 half) {
        const u8 says = load_relaxed(note(stage_in(lane), i, half));
        is_complete &= says != 0;
        odd_halves |= says / 2u << (2 * lane + half);
      });
      if (!is_complete) return sender_in(lane);
    }
    in_batch(first, [&](u32 k, u32 lane) {
      got[k] = load_relaxed(stage_in(lane) + i);
      each_reserved(got[k], [&](u32 half) {
        got[k].word[2 * half] = odd_halves >> (2 * lane + half) & 1;
        store_relaxed(note(stage_in(lane), i, half), u8{0});
      });
    });
    return kNobody;
  }

  R4D_FN void send_notes(Pack* stage, u32 i, Pack pack) const {
    pack = masked(pack);
    each_reserved(
        pack, [&](u32 half) { store_relaxed(note(stage, i, half), u8(pack.word[2 * half] + 1)); });
  }

  static R4D_FN Pack masked(Pack pack) {
    // Signalling or oddly marked NaNs in every float type. tests/support/reference.py has these too.
    constexpr u32 kLow = 0xffb57fa3, kHigh = 0xfff67f9d;
    return {{pack.word[0] ^ kLow, pack.word[1] ^ kHigh, pack.word[2] ^ kLow, pack.word[3] ^ kHigh}};
  }
  static R4D_FN bool is_reserved(Pack pack, u32 half) {
    return ((pack.word[2 * half] & ~1u) | pack.word[2 * half + 1]) == 0;
  }
  static R4D_FN bool has_reserved(Pack pack) { return is_reserved(pack, 0) | is_reserved(pack, 1); }
  static R4D_FN bool has_arrived(Pack pack) {
    return ((pack.word[0] | pack.word[1]) != 0) & ((pack.word[2] | pack.word[3]) != 0);
  }

  template <class Visit>
  static R4D_FN void each_reserved(Pack pack, Visit visit) {
    if (is_reserved(pack, 0)) visit(0);
    if (is_reserved(pack, 1)) visit(1);
  }

  static R4D_FN Pack encoded(Pack pack) {
    pack = masked(pack);
    each_reserved(pack, [&](u32 half) { pack.word[2 * half] = 1; });
    return pack;
  }

  R4D_FN Multicast multicast() const { return Multicast(round_.launch); }
  R4D_FN u32 lanes() const { return kMulticast ? round_.world() : round_.peers(); }
  R4D_FN u32 sender_in(u32 lane) const { return kMulticast ? lane : round_.peer_in(lane).rank; }
  // Stage `n` of those that begin at `first`, counting only this call's.
  R4D_FN Pack* stage(u64 first, u32 n) const {
    const u32 payload = round_.launch.stage_bytes, stride = payload + payload / u32{BYTES_PER_NOTE};
    return reinterpret_cast<Pack*>(first + (n * 2 + round_.parity()) * stride);
  }
  R4D_FN Pack* stage_in(u32 lane) const {
    return stage(reinterpret_cast<u64>(round_.control() + 1), lane);
  }
  R4D_FN Pack* stage_at(u32 lane) const {
    return kMulticast ? stage(control_at(round_.launch, lane) + sizeof(Control), round_.rank())
                      : stage(round_.launch.outboxes[lane].stage, 0);
  }
  R4D_FN u8* note(Pack* stage, u32 i, u32 half) const {
    return reinterpret_cast<u8*>(stage) + round_.launch.stage_bytes + 2 * i + half;
  }

  Round<kWorld>& round_;
  bool greeted_ = false;
};

}  // namespace r4d
