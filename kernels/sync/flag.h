// The flag protocol: a block writes a tile into its peers' scratch, and then says so.
//
// A message is cut into slices, each worked by one block on every rank, in steps. In a step the
// block writes to `outgoing`, calls `meet`, and may read `incoming` until the next `meet`.
//
// Ordering. The first barrier in `meet` puts every thread's accesses before the release of the step
// number, and the second puts the acquire of the peers' numbers before every thread's next access.
//
// Reuse. A slice has two places in each lane, and its steps alternate between them. Step k + 2
// writes after `meet` k + 1, which a peer enters only once it has read step k. The scratch that a
// launch touches therefore stays small, and in cache, however long the message.
//
// Progress. Blocks take their slices in ascending order. The lowest unfinished slice is thus being
// worked on every rank, even if the ranks have launched different numbers of blocks.
//
// Zero copy. Each rank offers its arrays, or says that it cannot. All ranks see all offers, so they
// decide alike; a rank that offers nothing knows the decision without waiting. An offer follows the
// end of the rank's earlier work, so its input is ready and its output free. A slice that used the
// offers ends with a `meet`, so no kernel ends while a peer still touches its arrays. The exception
// is a rank that gives up. It posts a notice before it poisons its arrays or its host can
// reuse them, and so a rank that read them too late finds that notice after its `meet`.
// Nothing can stop a peer that is already writing, so such a rank's output may yet be overwritten.
#pragma once

#include "span.h"
#include "sync/round.h"

namespace r4d {

// A step may carry `kParts` tiles to each peer.
template <u32 kParts>
class Flags {
 public:
  // `arrays` is shared by the block, and has room for every rank's.
  R4D_FN Flags(Round<kAnyWorld>& round, u32 slice, Offer* arrays)
      : round_(round), slice_(slice), arrays_(arrays) {}

  // The peers have posted their last step, so the mailboxes can be emptied for a later launch.
  R4D_FN ~Flags() {
    round_.share_peers([&](u32 peer) {
      Mailbox* mailbox = mailbox_from(peer);
      store_relaxed(&mailbox->step, u64{0});
      store_relaxed(&mailbox->input, u64{0});
      store_relaxed(&mailbox->output, u64{0});
    });
  }

  // Begins the slice. Like `meet`, every thread must come here, and all get false after a fault.
  R4D_FN bool open() {
    if (round_.block_failed()) return false;
    if (!launch().settles || round_.peers() == 0) return true;
    const Offer own = launch().extra.offers[round_.peer_in(0)];
    const bool offers = own.input | own.output;
    round_.share_peers([&](u32 peer) {
      const Offer offer = launch().extra.offers[peer];
      store_relaxed(&mailbox_at(peer)->output, offer.output ? offer.output : kNothing);
      offers ? fence_and_store(&mailbox_at(peer)->input, offer.input ? offer.input : kNothing)
             : store_relaxed(&mailbox_at(peer)->input, kNothing);
    });
    if (!offers) return true;

    if (thread() == 0) arrays_[round_.rank()] = {launch().input, launch().output};
    round_.share_peers([&](u32 peer) {
      round_.wait([&] {
        const bool greeted = round_.greeted_by(peer);
        const Offer offer{load_acquire(&mailbox_from(peer)->input),
                          load_relaxed(&mailbox_from(peer)->output)};
        arrays_[peer] = offer;
        return greeted & (offer.input != 0) & (offer.output != 0) ? kNobody : peer;
      });
    });
    if (round_.block_failed()) return false;
    pulls_ = own.input, pushes_ = own.output;
    round_.each_peer([&](u32 peer) {
      pulls_ &= arrays_[peer].input != kNothing;
      pushes_ &= arrays_[peer].output != kNothing;
    });
    return true;
  }

  // Whether every rank may read every input, and whether every rank may write every output.
  R4D_FN bool pulls() const { return pulls_; }
  R4D_FN bool pushes() const { return pushes_; }
  R4D_FN u64 input_of(u32 rank) const { return arrays_[rank].input; }
  R4D_FN u64 output_of(u32 rank) const { return arrays_[rank].output; }

  R4D_FN u64 outgoing(u32 peer, u32 part = 0) const {
    return place(launch().inboxes[peer], round_.lane_at(peer), steps_, part);
  }
  R4D_FN u64 incoming(u32 peer, u32 part = 0) const {
    return last_step(round_.lane_from(peer), part);
  }

  // For multicast, which has a lane for every rank: places in this rank's own scratch.
  R4D_FN u64 this_step(u32 lane, u32 part = 0) const {
    return place(launch().own, lane, steps_, part);
  }
  R4D_FN u64 last_step(u32 lane, u32 part = 0) const {
    return place(launch().own, lane, steps_ - 1, part);
  }

  // Ends a step.
  R4D_FN bool meet() {
    sync_block();
    ++steps_;
    round_.share_peers([&](u32 peer) { fence_and_store(&mailbox_at(peer)->step, steps_); });
    round_.share_peers([&](u32 peer) {
      round_.wait([&] {
        const bool greeted = steps_ > 1 || round_.greeted_by(peer);
        return (load_acquire(&mailbox_from(peer)->step) >= steps_) & greeted ? kNobody : peer;
      });
      if (pulls_) round_.heed_notice();
    });
    const bool met = !round_.block_failed();
    // Every peer's block is running, so waiting successors can no longer keep one from starting.
    if (slice_ + blocks() >= launch().slices) admit_successor();
    return met;
  }

  // Follows a fault, and precedes any poisoning. Another block may have found the fault, and be
  // slow to tell the peers.
  R4D_FN void withdraw_offers() {
    if (!pulls_) return;
    if (thread() == 0) {
      notify_peers(launch(), bit_cast<Fault>(load_relaxed(&round_.control()->fault)));
      fence();
    }
    sync_block();
  }

 private:
  // No array begins at address 1.
  static constexpr u64 kNothing = 1;

  R4D_FN const Launch& launch() const { return round_.launch; }
  R4D_FN u64 place(const Inbox& inbox, u32 lane, u32 step, u32 part) const {
    const u32 tile = (step % 2 * launch().slices + slice_) * kParts + part;
    return inbox.scratch + (lane * 2 + round_.parity()) * launch().slot_bytes +
           tile * launch().tile_packs * u32{PACK_BYTES};
  }
  R4D_FN Mailbox* mailbox_from(u32 peer) const {
    return &round_.control()->mailboxes[round_.parity()][round_.lane_from(peer)][slice_];
  }
  R4D_FN Mailbox* mailbox_at(u32 peer) const {
    return &round_.control(peer)->mailboxes[round_.parity()][round_.lane_at(peer)][slice_];
  }

  Round<kAnyWorld>& round_;
  const u32 slice_;
  Offer* const arrays_;
  u32 steps_ = 0;
  bool pulls_ = false, pushes_ = false;
};

}  // namespace r4d
