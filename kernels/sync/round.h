// One launch's share of the state that outlives it: the call number and the sticky error.
//
// Everything in which a rank receives exists twice, and a launch uses the copy of its call number's
// parity. Two copies are enough, because in every launch every rank waits for every peer's
// greeting. A peer writes this copy again in call n + 2. It has then finished call n + 1, so it has
// had our greeting for n + 1, which we sent only after our launch n had ended, with all its reads
// and all its clearing done.
//
// Greetings need no fence of their own, since the end of a kernel is one, at system scope.
// (platform/hip.h says why they need none there either.)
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

// Each thread has its own. Threads learn of a fault at different times, so a barrier must never
// depend on `failed()`.
template <u32 kWorld>
class Round {
 public:
  // Greets the peers with the call's number and signature. Follows `await_predecessor`.
  R4D_FN explicit Round(const Launch& launch) : launch(launch) {
    // The last thread has the least else to do. Nothing waits for the answer until `advance`.
    if (block() == 0 && thread() == threads() - 1) others_ = add_local(unfinished(), blocks());
    call_ = load_local(seq() + block()) + 1;
    const u64 fault = load_at_start(&control()->fault), notice = load_at_start(&control()->notice);
    failed_ = fault | notice;
    if (failed_) {
      if (!fault) raise(launch, bit_cast<Fault>(notice));
    } else if (block() == 0) {
      share_peers([&](u32 peer) {
        store_relaxed(&control(peer)->greetings[parity()][lane_at(peer)], greeting());
      });
    }
  }

  // Counts the call; every thread of the block must come here, once. A block reads only its own
  // copy of the number, and also advances the copies of blocks that this launch lacks. So all
  // copies stay equal whatever the block count, with no counter shared by the grid.
  R4D_FN void advance() {
    sync_block();
    if (int32_t(others_) > 0) fail(FAULT_OVERLAP, rank());
    R4D_ROLLED
    for (u32 i = block() + thread() * blocks(); i < MAX_BLOCKS; i += threads() * blocks()) {
      store_local(seq() + i, call_);
    }
  }

  // Follows the block's last access to the group's memory; every thread must come here, once.
  R4D_FN void finish() const {
    sync_block();
    if (thread() == 0) add_local(unfinished(), ~0u);
  }

  // `wait_for`, unless this thread has failed already.
  template <class Poll>
  R4D_FN bool wait(Poll poll) {
    return !(failed_ = failed_ || !wait_for(launch, call_, poll));
  }

  // Whether `peer` has begun this same call. Nothing of a peer's may be used before that is so.
  R4D_FN bool greeted_by(u32 peer) const {
    return load_relaxed(&control()->greetings[parity()][lane_from(peer)]) == greeting();
  }

  // Ends this rank's part in the group, because of something that `peer` did.
  R4D_FN void fail(u8 kind, u32 peer) {
    raise(launch, Fault{kind, launch.algorithm, u8(peer), 0, call_});
    failed_ = true;
  }

  // Fails if a peer has reported a fault.
  R4D_FN void heed_notice() {
    if (const u64 notice = load_relaxed(&control()->notice)) {
      raise(launch, bit_cast<Fault>(notice));
      failed_ = true;
    }
  }

  // A block-wide barrier, after which all threads have failed or none has.
  R4D_FN bool block_failed() { return failed_ = any_in_block(failed_); }
  R4D_FN bool failed() const { return failed_; }

  // This thread calls `visit(peer)` for every peer.
  template <class Visit>
  R4D_FN void each_peer(Visit visit) const {
    if constexpr (kWorld == kAnyWorld) {
      R4D_ROLLED
      for (u32 lane = 0; lane < peers(); ++lane) visit(peer_in(lane));
    } else {
      R4D_UNROLL
      for (u32 lane = 0; lane < kWorld - 1; ++lane) visit(peer_in(lane));
    }
  }

  // The block calls `visit(peer)` for every peer; a peer always goes to the same thread.
  template <class Visit>
  R4D_FN void share_peers(Visit visit) const {
    R4D_ROLLED
    for (u32 lane = thread(); lane < peers(); lane += threads()) visit(peer_in(lane));
  }

  R4D_FN u32 rank() const { return launch.rank; }
  R4D_FN u32 world() const { return kWorld == kAnyWorld ? launch.world : kWorld; }
  R4D_FN u32 peers() const { return world() - 1; }
  R4D_FN u32 peer_in(u32 lane) const { return lane + (lane >= rank()); }
  R4D_FN u32 parity() const { return call_ % 2; }
  R4D_FN u32 lane_from(u32 peer) const { return lane_of(peer, rank()); }
  R4D_FN u32 lane_at(u32 peer) const { return lane_of(rank(), peer); }
  R4D_FN Control* control() const { return control_of(launch.own); }
  R4D_FN Control* control(u32 peer) const { return control_of(launch.inboxes[peer]); }

  const Launch& launch;

 private:
  R4D_FN u32* seq() const { return reinterpret_cast<u32*>(launch.seq); }
  R4D_FN u32* unfinished() const { return control()->unfinished; }
  R4D_FN u64 greeting() const { return launch.signature | call_ % (1 << GREETING_CALL_BITS); }

  u32 call_, others_ = 0;
  bool failed_;
};

}  // namespace r4d
