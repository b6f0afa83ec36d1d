// A round is one launch on every rank. This file has the state that carries over from round to
// round: the call number, which counts rounds and not API calls, and the sticky error.
//
// Call headers. Each launch first sends every peer a header: the call's signature (length, kernel,
// dtype and reduction) and the low bits of the call number. A rank uses nothing from a peer until
// that peer's header equals its own.
//
// Double buffering. All receive buffers exist in two copies, and round n uses copy `n % 2`. Two
// copies are enough, because in every launch every rank waits for every peer's header:
//   1. A peer next writes to our copy `n % 2` in its round n + 2.
//   2. By then it has finished round n + 1, so it has received our header for n + 1. If that round
//      failed instead, the peer's abort flag is set, and it sends nothing more.
//   3. We sent that header only after our launch n had ended, with all its reads, clears and
//      discards done.
// An empty message counts as one pack (`packs_for`), so its round waits for the headers too.
//
// Step 3 needs no fence before the header. On NVIDIA it rests on the hardware, and not on PTX's
// memory model: when a launch has ended, its loads have returned, and its clears and discards have
// taken effect in this GPU's L2 cache, where the peers' writes land. For AMD and the CPU, see
// `pdl_wait` in platform/hip.h and platform/cpu.h. A workspace in host memory lies behind no such
// cache. There every thread begins with a fence, which releases the last launch's clears and
// acquires the headers that it received.
//
// Wrapping. Call numbers may wrap. Only the headers hold them, and every launch rewrites those, so
// no header is ever more than two rounds old. Lamport buffers and channel flags hold zero when they
// are not in use.
//
// Overlap. All this holds only if a rank's launches run one after another. To check that, the first
// block of a launch adds the block count to `Counters::unfinished`, and each block subtracts one as
// it ends. Blocks that end before the addition make the word negative. A first block that finds the
// word positive has met another launch. The check can miss an overlap, since each such early block
// hides one block of the other launch.
#pragma once

#include "sync/wait.h"

namespace r4d {

// Each thread has its own `Round`. Threads learn of a fault at different times, so whether a thread
// reaches a block-wide barrier must never depend on `failed()`.
template <u32 kWorld>
class Round {
 public:
  // Sends the call header to every peer. It must follow `pdl_wait`.
  R4D_FN explicit Round(const Launch& launch) : launch(launch) {
    if (kWorld == kAnyWorld && R4D_RARELY(launch.options & FENCES_ROUNDS)) fence();
    // The last threads have the least else to do. Nothing waits for the result until `check_start`.
    if (block() == 0 && thread() == threads() - 1) others_ = add_local(unfinished(), blocks());
    call_ = load_local(counters()->calls + block()) + 1;
    abort_flag_at_start_ = load_at_start(&control()->abort_flag);
    failed_ = abort_flag_at_start_;
    split_peers(threads() - 1 - thread(), [&](u32 index) {
      u64* even = reinterpret_cast<u64*>(outbox_for<kWorld>(launch, index).header);
      if ((block() == 0) & !failed_) store_relaxed(even + parity() * MAX_RANKS, header());
    });
  }

  // Reports what the constructor's loads found. Every thread must call it before it waits.
  R4D_FN void check_start() {
    if (!R4D_RARELY(failed_ | (int32_t(others_) > 0))) return;
    fail_if_set(abort_flag_at_start_);
    if (int32_t(others_) > 0) fail(FAULT_OVERLAP, rank());
  }

  // Counts the call. Every thread must call it once, after the block's last access to the
  // workspace. A block reads only its own copy of the call number. It also advances the copies of
  // the blocks that this launch lacks, so all copies stay equal whatever the block count.
  R4D_FN void finish() const {
    sync_block();
    R4D_ROLLED
    for (u32 i = block() + thread() * blocks(); i < MAX_BLOCKS; i += threads() * blocks()) {
      store_local(counters()->calls + i, call_);
    }
    if (thread() == 0) add_local(unfinished(), ~0u);
  }

  // `wait_for`, unless this thread has failed already.
  template <class Poll, class FindMissing>
  R4D_FN bool wait(Poll poll, FindMissing find_missing) {
    return !(failed_ = failed_ || !wait_for(launch, call_, poll, find_missing));
  }
  template <class Poll>
  R4D_FN bool wait_on(u32 peer, Poll poll) {
    return wait(poll, [=] { return peer; });
  }

  // Whether a peer has begun this same call. Nothing from that peer may be used before it has.
  R4D_FN bool has_header_from(u32 index) const {
    return load_relaxed(headers() + index) == header();
  }
  // Every thread of a launch polls this one cache line, so it pays to load two headers at once.
  R4D_FN bool has_all_headers() const {
    bool all = kWorld % 2 || has_header_from(kWorld - 2);
    R4D_UNROLL
    for (u32 index = 0; index + 2 < kWorld; index += 2) {
      const Halves two =
          bit_cast<Halves>(load_relaxed(reinterpret_cast<const Pack*>(headers() + index)));
      all &= (two.low == header()) & (two.high == header());
    }
    return all;
  }

  // Fails this rank for good, because of something that `peer` did.
  R4D_FN void fail(u8 kind, u32 peer) {
    raise(launch, Fault{kind, launch.kernel, u8(peer), 0, call_});
    failed_ = true;
  }

  // The `Fault` that some rank has reported, or 0.
  R4D_FN u64 load_abort_flag() const { return load_relaxed(&control()->abort_flag); }
  R4D_FN void fail_if_set(u64 abort_flag) {
    if (!R4D_RARELY(abort_flag)) return;
    raise(launch, bit_cast<Fault>(abort_flag));
    failed_ = true;
  }

  // A block-wide barrier, after which all threads have failed or none has.
  R4D_FN bool block_failed() { return failed_ = any_in_block(failed_); }
  R4D_FN bool failed() const { return failed_; }

  // This thread calls `visit(index)` for every peer index.
  template <class Visit>
  R4D_FN void each_peer(Visit visit) const {
    if constexpr (kWorld == kAnyWorld) {
      R4D_ROLLED
      for (u32 index = 0; index < peers(); ++index) visit(index);
    } else {
      R4D_UNROLL
      for (u32 index = 0; index < kWorld - 1; ++index) visit(index);
    }
  }

  // The block's threads divide the peer indices among them, and call `visit(index)` once for each.
  // An index always goes to the same thread.
  template <class Visit>
  R4D_FN void split_peers(Visit visit) const {
    split_peers(thread(), visit);
  }

  R4D_FN u32 rank() const { return launch.rank; }
  R4D_FN u32 world() const { return world_of<kWorld>(launch); }
  R4D_FN u32 peers() const { return world() - 1; }
  R4D_FN Peer peer_at_index(u32 index) const { return {index, rank_at_index(index, rank())}; }
  R4D_FN Peer peer(u32 other) const { return {peer_index(other, rank()), other}; }
  // Which copy of the receive buffers this call uses.
  R4D_FN u32 parity() const { return call_ % 2; }
  R4D_FN Control* control() const { return own_control(launch); }

  const Launch& launch;

 private:
  template <class Visit>
  R4D_FN void split_peers(u32 first, Visit visit) const {
    if constexpr (kWarpSize >= MAX_RANKS) {
      if (first < peers()) visit(first);
    } else {
      for (u32 index = first; index < peers(); index += threads()) visit(index);
    }
  }

  R4D_FN Counters* counters() const { return reinterpret_cast<Counters*>(launch.counters); }
  R4D_FN u32* unfinished() const { return &counters()->unfinished; }
  R4D_FN const u64* headers() const { return control()->headers[parity()]; }
  R4D_FN u64 header() const { return launch.signature | call_ % (1 << HEADER_CALL_BITS); }

  u64 abort_flag_at_start_;
  // The call number, and how many blocks of another launch were still running at the start.
  u32 call_, others_ = 0;
  bool failed_;
};

}  // namespace r4d
