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

#include "sync/round.h"

namespace r4d {

template <u32 kWorld>
class Lamport {
 public:
  R4D_FN explicit Lamport(Round<kWorld>& round) : round_(round) {}

  // Sends `pack` to every peer, as their pack `i` from this rank.
  R4D_FN void send_to_all(u32 i, Pack pack) const {
    if (round_.failed()) return;
    pack = masked(pack);
    R4D_UNROLL
    for (u32 half = 0; half < 2; ++half) {
      if (!is_reserved(pack, half)) continue;
      const u8 says = pack.word[2 * half] + 1;
      round_.each_peer([&](u32 peer) { store_relaxed(note(stage_at(peer), i, half), says); });
      pack.word[2 * half] = 1;
    }
    round_.each_peer([&](u32 peer) { store_relaxed(stage_at(peer) + i, pack); });
  }

  // Waits for pack `i` of every peer, then calls `take(pack)` in rank order, with `mine` in this
  // rank's place. After a fault it returns false, and what `take` got is worthless.
  template <class Take>
  R4D_FN bool receive(u32 i, Pack mine, Take take) {
    Pack got[kPeers];
    const bool arrived = round_.wait([&] {
      bool greeted[kPeers];
      R4D_UNROLL
      for (u32 lane = 0; lane < kPeers; ++lane) {
        got[lane] = load_relaxed(stage_in(lane) + i);
        greeted[lane] = greeted_ || round_.greeted_by(peer_in(lane));
      }
      u32 awaited = kNobody;
      R4D_UNROLL
      for (u32 lane = 0; lane < kPeers; ++lane) {
        if (!(greeted[lane] & has_arrived(got[lane]))) awaited = peer_in(lane);
      }
      return awaited;
    });
    if (!arrived) return false;
    greeted_ = true;

    R4D_UNROLL
    for (u32 lane = 0; lane < kPeers; ++lane) {
      if (lane == round_.rank()) take(mine);
      take(decode(lane, i, got[lane]));
      store_relaxed(stage_in(lane) + i, Pack{});
    }
    if (round_.rank() == kPeers) take(mine);
    return !round_.failed();
  }

 private:
  static constexpr u32 kPeers = kWorld - 1;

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

  R4D_FN Pack decode(u32 lane, u32 i, Pack pack) {
    R4D_UNROLL
    for (u32 half = 0; half < 2; ++half) {
      if (!is_reserved(pack, half)) continue;
      u8* at = note(stage_in(lane), i, half);
      u8 says = 0;
      round_.wait([&] { return (says = load_relaxed(at)) ? kNobody : peer_in(lane); });
      store_relaxed(at, u8{0});
      pack.word[2 * half] = says - 1;
    }
    return masked(pack);
  }

  R4D_FN u32 peer_in(u32 lane) const { return lane + (lane >= round_.rank()); }
  R4D_FN Pack* stage(Control* control, u32 lane) const {
    const u32 payload = round_.launch.stage_bytes, stride = payload + payload / u32{BYTES_PER_NOTE};
    u8* stages = reinterpret_cast<u8*>(control + 1);
    return reinterpret_cast<Pack*>(stages + (lane * 2 + round_.parity()) * stride);
  }
  R4D_FN Pack* stage_in(u32 lane) const { return stage(round_.control(), lane); }
  R4D_FN Pack* stage_at(u32 peer) const {
    return stage(round_.control(peer), round_.lane_at(peer));
  }
  R4D_FN u8* note(Pack* stage, u32 i, u32 half) const {
    return reinterpret_cast<u8*>(stage) + round_.launch.stage_bytes + 2 * i + half;
  }

  Round<kWorld>& round_;
  bool greeted_ = false;
};

}  // namespace r4d
