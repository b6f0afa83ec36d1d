// A round is one launch on every rank. This file has the state that carries over from round to
// round: the call number, which counts rounds and not API calls, and the sticky error. The only
// launch that is no round is a broadcast's closing barrier, when all ranks leave that out.
//
// Call headers. Each launch first sends every peer a header: the call's signature (length, kernel,
// dtype and reduction) and the low bits of the call number. A rank uses nothing from a peer until
// that peer's header equals its own. Pull and host kernels read a second copy of it.
//
// Double buffering. All receive buffers exist in two copies, and round n uses copy `n % 2`. Two
// copies are enough, because in every launch every rank waits for every peer's header:
//   1. A peer next writes to our copy `n % 2` in its round n + 2.
//   2. By then it has finished round n + 1, so it has received our header for n + 1. If that round
//      failed instead, the peer's abort flag is set, and it sends nothing more. It also leaves its
//      own scratch alone, which a late rank may still be reading.
//   3. We sent that header only after our launch n had ended, with all its reads, clears and
//      discards done.
// An empty message counts as one pack (`packs_for`), so its round waits for the headers too.
//
// Step 3 needs no fence before the header. On NVIDIA it rests on the hardware, and not on PTX's
// memory model: when a launch has ended, its loads have returned, and its clears and discards have
// taken effect in this GPU's L2 cache, where the peers' writes land. For AMD and the CPU, see
// `pdl_wait` in platform/hip.h and platform/cpu.h. A workspace in host memory lies behind no such
// cache. There every thread begins with a fence, which releases the last launch's clears and
// acquires the headers that it received. host_round.h has the rounds that do without that fence.
//
// Wrapping. Call numbers may wrap. Only the headers hold them, and every launch rewrites those, so
// no header is ever more than two rounds old. Lamport buffers and channel flags hold zero when they
// are not in use.
//
// PDL. Each protocol triggers its successor when it has heard from every peer. Any earlier, that
// successor could fill the GPU, and keep out a kernel for which a peer is waiting: that of another
// rank on this GPU, or of another communicator. `TRIGGERS_EARLY` says that neither can happen.
//
// Overlap. All this holds only if a rank's launches run one after another. To check that, the first
// block of a launch adds the block count to `Counters::unfinished`, and each block subtracts one as
// its first thread ends. Blocks that do so before the addition make the word negative. A first
// block that finds the word positive has met another launch. The check can miss an overlap, since
// each such early block hides one block of the other launch, and since other threads may outlast
// the first.
#pragma once

#include "sync/wait.h"

namespace r4d {

R4D_FN bool has_large_blocks(const Launch& launch) { return launch.options & HAS_LARGE_BLOCKS; }

// Each thread has its own `Round`. Threads learn of a fault at different times, so whether a thread
// reaches a block-wide barrier must never depend on `failed()`.
template <u32 kWorld>
class Round {
 public:
  // With a few peers and a short message, every thread polls the headers together with its Lamport
  // payload. Otherwise those polls would crowd the headers' cache line. So one thread of each block
  // first waits for each header. With many peers, the headers are also sent before the payload.
  static constexpr bool kHasFewPeers = kWorld != kAnyWorld && kWorld != kUpToEight;

  // It must follow `pdl_wait`. A kernel's own first loads should come before it.
  R4D_FN explicit Round(const Launch& launch) : launch(launch) {
    if (kWorld == kAnyWorld && R4D_RARELY(launch.options & FENCES_ROUNDS)) fence_round();
    call_ = load_local(counters()->calls + block()) + 1;
    const u64 abort_flag = load_at_start(&control()->abort_flag);
    if (launch.options & TRIGGERS_EARLY) pdl_trigger();
    // A `Fault` has its kind in the low half.
    failed_ = u32(abort_flag);
    if (!kHasFewPeers) send_header();
  }

  // Every thread must call it before it waits. A kernel's first sends may come before it.
  R4D_FN void announce() {
    if (kHasFewPeers) send_header();
    // Nothing needs the result before a long wait, `block_failed` or `finish`. The first thread
    // comes to one of those whenever its block waits.
    if ((block() == 0) & (thread() == 0)) others_ = add_local(unfinished(), blocks());
  }

  // Waits for every peer's header, and ends with `block_failed`.
  R4D_FN void await_headers() {
    each_header(
        [&](u32 index) { wait_on(index, nullptr, 0, 0, [&] { return has_header_from(index); }); });
    block_failed();
  }

  // Counts the call. Unless the round fails, every thread must call it at least once, after a
  // block-wide barrier. A block reads only its own copy of the call number. It also advances the
  // copies of the blocks that this launch lacks, so all copies stay equal whatever the block count.
  R4D_FN void count_call() const {
    u32 i = block() + thread() * blocks();
    if (i < MAX_BLOCKS) store_local(counters()->calls + i, call_);
    if (!R4D_RARELY(threads() * blocks() < MAX_BLOCKS)) return;
    R4D_ROLLED
    while ((i += threads() * blocks()) < MAX_BLOCKS) store_local(counters()->calls + i, call_);
  }

  // What a Lamport kernel does between its sends and its first receive. A kernel that may get a
  // long message passes `has_large_blocks`.
  R4D_FN void start(bool is_long = false) {
    announce();
    polls_headers_ = !R4D_RARELY(is_long);
    if constexpr (kHasFewPeers) {
      polls_headers_ ? sync_block() : await_headers_compactly();
    } else {
      await_headers();
    }
    count_call();
  }

  // Reports what was wrong at the start. Every thread must call it once, after its last wait.
  R4D_FN void finish() const {
    if (thread() == 0) subtract_one(unfinished());
    if (R4D_RARELY(failed_ | (int32_t(others_) > 0))) raise_found(launch, call_, others_);
  }

  // Repeats `poll` until it is true. If that takes long, `wait_long(call, others)` finishes the
  // wait, and `poll` runs once more to load what has arrived. The result is false after a fault.
  template <class Poll, class WaitLong>
  R4D_FN bool wait(Poll poll, WaitLong wait_long) {
    R4D_ROLLED
    for (u32 left = failed_ ? 0 : kPollsPerCheck; !poll() & (left > 0);) {
      relax(kPollsPerCheck - --left);
      if (R4D_RARELY(left == 0)) failed_ = !wait_long(call_, others_);
    }
    return !failed_;
  }
  // `poll` is true once a peer's header has come, and `count` words are all at least `least`.
  template <class Poll>
  R4D_FN bool wait_on(u32 index, const u64* words, u32 count, u64 least, Poll poll) {
    return wait(poll, [&](u32 call, u32 others) {
      return wait_for_words(launch, call, others, index, words, count, least);
    });
  }

  // Whether a peer has begun this same call.
  R4D_FN bool has_header_from(u32 index) const { return has_header(launch, call_, index); }

  // If the threads do not poll them, `start` has seen to that.
  R4D_FN bool has_all_headers() const {
    if (!kHasFewPeers || !polls_headers_) return true;
    bool all = kWorld % 2 || has_header_from(kWorld - 2);
    if constexpr (kWorld > 2) {
      const Pack* pair = reinterpret_cast<const Pack*>(control()->headers[parity()]);
      const Halves two = bit_cast<Halves>(load_relaxed(pair));
      all &= (two.low == header_of(launch, call_)) & (two.high == header_of(launch, call_));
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

  // Sets the abort flags of peers that may be reading this rank's arrays. Every thread must call it
  // between a fault and any poisoning. `raise` is not enough: another block may have found the
  // fault, and be slow to tell the peers.
  R4D_FN void warn_peers() const {
    if (thread() == 0) raise_found(launch, call_, 0), repeat_fault(launch);
    sync_block();
  }

  // A block-wide barrier, after which all threads have failed or none has.
  R4D_FN bool block_failed() {
    if (R4D_RARELY(int32_t(others_) > 0)) raise_found(launch, call_, others_), failed_ = true;
    return failed_ = any_in_block(failed_);
  }
  R4D_FN bool failed() const { return failed_; }

  // This thread calls `visit(index)` for every peer index.
  template <class Visit>
  R4D_FN void each_peer(Visit visit) const {
    if constexpr (kWorld == kAnyWorld) {
      R4D_ROLLED
      for (u32 index = 0; index < peers(); ++index) visit(index);
    } else {
      R4D_UNROLL
      for (u32 index = 0; index < kWorld - 1; ++index) {
        if (has_peer<kWorld>(launch, index)) visit(index);
      }
    }
  }

  // This thread calls `visit(peer)` for every peer, from the next rank on. At any one turn, the
  // ranks then all visit different peers.
  template <class Visit>
  R4D_FN void each_peer_from_neighbour(Visit visit) const {
    R4D_ROLLED
    for (u32 turn = 1; turn < world(); ++turn)
      visit(peer(rank() + turn - (rank() + turn < world() ? 0 : world())));
  }

  // `r4d::split_peers`, in which an index always goes to the same thread.
  template <class Visit>
  R4D_FN void split_peers(Visit visit) const {
    r4d::split_peers<kWorld>(launch, thread(), visit);
  }

  R4D_FN u32 rank() const { return launch.rank; }
  R4D_FN u32 world() const { return world_of<kWorld>(launch); }
  R4D_FN u32 peers() const { return world() - 1; }
  R4D_FN Peer peer_at_index(u32 index) const { return {index, rank_at_index(index, rank())}; }
  R4D_FN Peer peer(u32 other) const { return {peer_index(other, rank()), other}; }
  R4D_FN u32 call() const { return call_; }
  // Which copy of the receive buffers this call uses.
  R4D_FN u32 parity() const { return call_ % 2; }
  R4D_FN Control* control() const { return own_control(launch); }

  const Launch& launch;

 protected:
  // For a round that has other means to know of an earlier fault, and to order its launches.
  R4D_FN Round(const Launch& launch, bool has_failed) : launch(launch), failed_(has_failed) {
    call_ = load_local(counters()->calls + block()) + 1;
    if (launch.options & TRIGGERS_EARLY) pdl_trigger();
    send_header();
  }

 private:
  // For a workspace in host memory. See "Other protocols" in host_round.h.
  R4D_FN void fence_round() const {
    fence();
    if ((block() == 0) & (thread() == 0))
      store_local(&local_state(launch)->host.follows_other_protocol, 1u);
  }
  // `await_headers` in few instructions, since short calls must jump over them.
  R4D_FN void await_headers_compactly() {
    each_header([&](u32 index) {
      if (failed_) return;
      R4D_ROLLED
      for (u32 polls = 0; polls < kPollsPerCheck; relax(++polls)) {
        if (has_header_from(index)) return;
      }
      failed_ = !wait_for_words(launch, call_, others_, index, nullptr, 0, 0);
    });
    block_failed();
  }
  // The last threads have the least else to do.
  template <class Visit>
  R4D_FN void each_header(Visit visit) const {
    r4d::split_peers<kWorld>(launch, threads() - 1 - thread(), visit);
  }
  R4D_FN void send_header() const {
    if ((block() > 0) | failed_) return;
    each_header([&](u32 index) {
      u64* even = reinterpret_cast<u64*>(outbox_for<kWorld>(launch, index).header);
      store_relaxed(even + parity() * MAX_RANKS, header_of(launch, call_));
    });
  }

  R4D_FN Counters* counters() const { return counters_of(launch); }
  R4D_FN u32* unfinished() const { return &counters()->unfinished; }

  // The call number, and how many blocks of another launch were still running at the start.
  u32 call_, others_ = 0;
  bool failed_, polls_headers_ = true;
};

}  // namespace r4d
