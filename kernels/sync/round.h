// One launch's share of the state that outlives it: the call number and the sticky error.
//
// Everything in which a rank receives exists twice, and a launch uses the copy of its call number's
// parity. Two copies are enough, because in every launch every rank waits for every peer's
// greeting. A peer writes this copy again in call n + 2. It has then finished call n + 1, so it has
// had our greeting for n + 1, which we sent only after our launch n had ended, with all its reads
// and all its clearing and discarding done.
//
// Greetings need no fence of their own: see `store_after_launches` in platform/cuda.h, and
// `await_predecessor` in platform/hip.h.
//
// Call numbers may wrap. Only the greetings hold them, and those are rewritten in every launch, so
// none is ever more than two calls old. Stages and mailboxes hold zero when they are not in use.
//
// All this holds only if a rank's launches follow one another. So the first block of a launch adds
// the block count to a word, from which each block takes one as it ends. Blocks that end sooner can
// make the word negative, but a first block that finds it positive has met another launch. The
// check is not airtight, since such early blocks hide as many of the other launch's.
#pragma once

#include "sync/wait.h"

namespace r4d {

// As `kWorld`: the rank count is the launch's, not known to the compiler.
constexpr u32 kAnyWorld = 0;
template <u32 kWorld>
R4D_FN u32 world_of(const Launch& launch) {
  return kWorld == kAnyWorld ? launch.world : kWorld;
}

// Another rank, and the lane in which this one receives from it.
struct Peer {
  u32 lane, rank;
  R4D_FN operator u32() const { return rank; }
};

// Each thread has its own. Threads learn of a fault at different times, so a barrier must never
// depend on `failed()`.
template <u32 kWorld>
class Round {
 public:
  // Greets the peers with the call's number and signature. Follows `await_predecessor`.
  R4D_FN explicit Round(const Launch& launch) : launch(launch) {
    // The last threads have the least else to do. Nothing waits for the answer until `check_start`.
    if (block() == 0 && thread() == threads() - 1) others_ = add_local(unfinished(), blocks());
    call_ = load_local(seq() + block()) + 1;
    fault_ = load_at_start(&control()->fault), notice_ = load_at_start(&control()->notice);
    failed_ = fault_ | notice_;
    share_lanes(threads() - 1 - thread(), [&](u32 lane) {
      u64* even = reinterpret_cast<u64*>(launch.outboxes[lane].greeting);
      if ((block() == 0) & !failed_) store_relaxed(even + parity() * MAX_RANKS, greeting());
    });
  }

  // Reports what the first loads found. Every thread comes here before it waits for anything.
  R4D_FN void check_start() {
    if (!R4D_RARELY(failed_ | (int32_t(others_) > 0))) return;
    if (!fault_) heed(notice_);
    if (int32_t(others_) > 0) fail(FAULT_OVERLAP, rank());
  }

  // Counts the call. It follows the block's last access to the group's memory, and every thread
  // must come here, once. A block reads only its own copy of the number, and also advances the
  // copies of blocks that this launch lacks. So all copies stay equal whatever the block count.
  R4D_FN void finish() const {
    sync_block();
    R4D_ROLLED
    for (u32 i = block() + thread() * blocks(); i < MAX_BLOCKS; i += threads() * blocks()) {
      store_local(seq() + i, call_);
    }
    if (thread() == 0) add_local(unfinished(), ~0u);
  }

  // `wait_for`, unless this thread has failed already.
  template <class Glance, class Look>
  R4D_FN bool wait(Glance glance, Look look) {
    return !(failed_ = failed_ || !wait_for(launch, call_, glance, look));
  }
  template <class Glance>
  R4D_FN bool wait_on(u32 peer, Glance glance) {
    return wait(glance, [=] { return peer; });
  }

  // Whether a peer has begun this same call. Nothing of a peer's may be used before that is so.
  R4D_FN bool greeted_in(u32 lane) const { return load_relaxed(greetings() + lane) == greeting(); }
  // Every thread of a launch polls this one cache line, so it pays to load two greetings at once.
  R4D_FN bool greeted_by_all() const {
    bool all = kWorld % 2 || greeted_in(kWorld - 2);
    R4D_UNROLL
    for (u32 lane = 0; lane + 2 < kWorld; lane += 2) {
      const Halves two =
          bit_cast<Halves>(load_relaxed(reinterpret_cast<const Pack*>(greetings() + lane)));
      all &= (two.low == greeting()) & (two.high == greeting());
    }
    return all;
  }

  // Ends this rank's part in the group, because of something that `peer` did.
  R4D_FN void fail(u8 kind, u32 peer) {
    raise(launch, Fault{kind, launch.algorithm, u8(peer), 0, call_});
    failed_ = true;
  }

  // The fault that a peer has reported, or 0; and failing for it.
  R4D_FN u64 notice() const { return load_relaxed(&control()->notice); }
  R4D_FN void heed(u64 notice) {
    if (!R4D_RARELY(notice)) return;
    raise(launch, bit_cast<Fault>(notice));
    failed_ = true;
  }

  // A block-wide barrier, after which all threads have failed or none has.
  R4D_FN bool block_failed() { return failed_ = any_in_block(failed_); }
  R4D_FN bool failed() const { return failed_; }

  // This thread calls `visit(lane)` for every peer's lane.
  template <class Visit>
  R4D_FN void each_lane(Visit visit) const {
    if constexpr (kWorld == kAnyWorld) {
      R4D_ROLLED
      for (u32 lane = 0; lane < peers(); ++lane) visit(lane);
    } else {
      R4D_UNROLL
      for (u32 lane = 0; lane < kWorld - 1; ++lane) visit(lane);
    }
  }

  // The block calls `visit(lane)` for every peer's lane; a lane always goes to the same thread.
  template <class Visit>
  R4D_FN void share_lanes(Visit visit) const {
    share_lanes(thread(), visit);
  }

  R4D_FN u32 rank() const { return launch.rank; }
  R4D_FN u32 world() const { return world_of<kWorld>(launch); }
  R4D_FN u32 peers() const { return world() - 1; }
  R4D_FN Peer peer_in(u32 lane) const { return {lane, sender_of(lane, rank())}; }
  R4D_FN Peer peer(u32 other) const { return {lane_of(other, rank()), other}; }
  // The lane in which that peer receives from this rank.
  R4D_FN u32 lane_at(Peer peer) const { return lane_of(rank(), peer); }
  R4D_FN u32 parity() const { return call_ % 2; }
  R4D_FN Control* control() const { return control_of(launch); }

  const Launch& launch;

 private:
  template <class Visit>
  R4D_FN void share_lanes(u32 first, Visit visit) const {
    if constexpr (kLanes >= MAX_RANKS) {
      if (first < peers()) visit(first);
    } else {
      for (u32 lane = first; lane < peers(); lane += threads()) visit(lane);
    }
  }

  R4D_FN u32* seq() const { return reinterpret_cast<u32*>(launch.seq); }
  R4D_FN u32* unfinished() const { return control()->unfinished; }
  R4D_FN const u64* greetings() const { return control()->greetings[parity()]; }
  R4D_FN u64 greeting() const { return launch.signature | call_ % (1 << GREETING_CALL_BITS); }

  u64 fault_, notice_;
  u32 call_, others_ = 0;
  bool failed_;
};

}  // namespace r4d
