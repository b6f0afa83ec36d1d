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

// This thread's packs of a Lamport message: `for (u32 i = mine.first; i < mine.end; i +=
// mine.step)`.
struct Share {
  R4D_FN explicit Share(const Launch& launch)
      : first(block() * threads() + thread()),
        end(packs_for(launch.bytes)),
        step(blocks() * threads()) {}
  const u32 first, end, step;
};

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

  // Sends `pack` to `peer`, as its pack `i` from this rank.
  R4D_FN void send(u32 peer, u32 i, Pack pack) const {
    if (round_.failed()) return;
    store_relaxed(stage_at(peer) + i, encode(pack, [&](u32 half, u8 says) {
                    store_relaxed(note(stage_at(peer), i, half), says);
                  }));
  }

  R4D_FN void send_to_all(u32 i, Pack pack) const {
    if (round_.failed()) return;
    pack = encode(pack, [&](u32 half, u8 says) {
      // There is no multicast store of a byte.
      if (kMulticast) store_relaxed(note(stage_at(round_.rank()), i, half), says);
      round_.each_peer([&](u32 peer) { store_relaxed(note(stage_at(peer), i, half), says); });
    });
    if (kMulticast) {
      multicast().store_halves(reinterpret_cast<u64>(stage_at(round_.rank()) + i), pack);
    } else {
      round_.each_peer([&](u32 peer) { store_relaxed(stage_at(peer) + i, pack); });
    }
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
      bool has_notes;
      if (!round_.wait([&] { return poll(first, i, got, has_notes); })) return false;
      // Any sooner, and waiting successors could fill a GPU on which a peer has yet to start.
      if (first + kBatch >= lanes()) admit_successor();
      each_lane(first, [&](u32 k, u32 lane) {
        take(lane, masked(got[k]));
        store_relaxed(stage_in(lane) + i, Pack{});
      });
      if (!has_notes) continue;
      each_lane(first, [&](u32 k, u32 lane) {
        each_reserved(got[k],
                      [&](u32 half) { store_relaxed(note(stage_in(lane), i, half), u8{0}); });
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
    total.add(launch, mine);
    return arrived ? total.result(launch) : poison();
  }

  // Calls `visit(k, first + k)` for each lane of the batch that begins at `first`.
  template <class Visit>
  R4D_FN void each_lane(u32 first, Visit visit) const {
    R4D_UNROLL
    for (u32 k = 0; k < kBatch; ++k) {
      if (kWorld != kAnyWorld || first + k < lanes()) visit(k, first + k);
    }
  }

 private:
  // Loads a batch, and gives a sender that is still awaited, or `kNobody`. `got` is then complete.
  R4D_FN u32 poll(u32 first, u32 i, Pack* got, bool& has_notes) const {
    bool greeted[kBatch];
    R4D_UNROLL
    for (u32 k = 0; k < kBatch; ++k) got[k] = {}, greeted[k] = true;
    if (kMulticast) multicast().fence();
    each_lane(first, [&](u32 k, u32 lane) {
      got[k] = load_relaxed(stage_in(lane) + i);
      const bool is_self = kMulticast && lane == round_.rank();
      greeted[k] = greeted_ || is_self || round_.greeted_by(sender_in(lane));
    });
    u32 awaited = kNobody;
    has_notes = false;
    each_lane(first, [&](u32 k, u32 lane) {
      if (!(greeted[k] & has_arrived(got[k]))) awaited = sender_in(lane);
      has_notes |= is_reserved(got[k], 0) | is_reserved(got[k], 1);
    });
    if (awaited != kNobody || !has_notes) return awaited;
    each_lane(first, [&](u32 k, u32 lane) {
      each_reserved(got[k], [&](u32 half) {
        const u8 says = load_relaxed(note(stage_in(lane), i, half));
        if (!says) awaited = sender_in(lane);
        got[k].word[2 * half] = says - 1;
      });
    });
    return awaited;
  }

  static R4D_FN Pack masked(Pack pack) {
    // Signalling or oddly marked NaNs in every float type. tests/reference.py has these too.
    constexpr u32 kLow = 0xffb57fa3, kHigh = 0xfff67f9d;
    return {{pack.word[0] ^ kLow, pack.word[1] ^ kHigh, pack.word[2] ^ kLow, pack.word[3] ^ kHigh}};
  }
  static R4D_FN bool is_reserved(Pack pack, u32 half) {
    return ((pack.word[2 * half] & ~1u) | pack.word[2 * half + 1]) == 0;
  }
  static R4D_FN bool has_arrived(Pack pack) {
    return ((pack.word[0] | pack.word[1]) != 0) & ((pack.word[2] | pack.word[3]) != 0);
  }

  template <class Visit>
  static R4D_FN void each_reserved(Pack pack, Visit visit) {
    if (!(is_reserved(pack, 0) | is_reserved(pack, 1))) return;
    if (is_reserved(pack, 0)) visit(0);
    if (is_reserved(pack, 1)) visit(1);
  }

  template <class SendNote>
  static R4D_FN Pack encode(Pack pack, SendNote send_note) {
    pack = masked(pack);
    each_reserved(pack, [&](u32 half) {
      send_note(half, u8(pack.word[2 * half] + 1));
      pack.word[2 * half] = 1;
    });
    return pack;
  }

  R4D_FN Multicast multicast() const { return Multicast(round_.launch); }
  R4D_FN u32 lanes() const { return kMulticast ? round_.world() : round_.peers(); }
  R4D_FN u32 sender_in(u32 lane) const { return kMulticast ? lane : round_.peer_in(lane); }
  R4D_FN Pack* stage(Control* control, u32 lane) const {
    const u32 payload = round_.launch.stage_bytes, stride = payload + payload / u32{BYTES_PER_NOTE};
    u8* stages = reinterpret_cast<u8*>(control + 1);
    return reinterpret_cast<Pack*>(stages + (lane * 2 + round_.parity()) * stride);
  }
  R4D_FN Pack* stage_in(u32 lane) const { return stage(round_.control(), lane); }
  R4D_FN Pack* stage_at(u32 peer) const {
    return stage(round_.control(peer), kMulticast ? round_.rank() : round_.lane_at(peer));
  }
  R4D_FN u8* note(Pack* stage, u32 i, u32 half) const {
    return reinterpret_cast<u8*>(stage) + round_.launch.stage_bytes + 2 * i + half;
  }

  Round<kWorld>& round_;
  bool greeted_ = false;
};

}  // namespace r4d
