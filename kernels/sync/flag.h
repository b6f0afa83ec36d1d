// The flag protocol: a block writes a tile into its peers' scratch, and then says so.
//
// A message is cut into slices, each worked by one block on every rank, in steps. In a step the
// block writes to `outgoing`, calls `meet`, and may read `incoming` until the next `meet`.
//
// Ordering. The first barrier in `meet` puts every thread's accesses before the release of the step
// number, and the second puts the acquire of the peers' numbers before every thread's next access.
//
// Reuse. A slice has two tiles in each lane, and its steps alternate between them. Step k + 2
// writes after `meet` k + 1, which a peer enters only once it has read step k. The scratch that a
// launch touches therefore stays small, and in cache, however long the message.
//
// Progress. Blocks take their slices in ascending order. The lowest unfinished slice is thus being
// worked on every rank, even if the ranks have launched different numbers of blocks.
#pragma once

#include "sync/round.h"

namespace r4d {

template <u32 kWorld>
class Flags {
 public:
  R4D_FN Flags(Round<kWorld>& round, u32 slice) : round_(round), slice_(slice) {}

  // The peers have posted their last step, so the mailboxes can be emptied for a later launch.
  R4D_FN ~Flags() {
    round_.share_peers([&](u32 peer) { store_relaxed(&mailbox_from(peer)->step, u64{0}); });
  }

  R4D_FN Pack* outgoing(u32 peer) const {
    return tile(round_.launch.inboxes[peer], round_.lane_at(peer), steps_);
  }
  R4D_FN const Pack* incoming(u32 peer) const {
    return tile(round_.launch.own, round_.lane_from(peer), steps_ - 1);
  }

  // Ends a step. Every thread must come here, and all get the same answer: false after a fault.
  R4D_FN bool meet() {
    // A thread that knows of a fault has written nothing, so the block must not vouch for it.
    if (round_.block_failed()) return false;
    ++steps_;
    round_.share_peers([&](u32 peer) { store_release(&mailbox_at(peer)->step, steps_); });
    round_.share_peers([&](u32 peer) {
      round_.wait([&] {
        const bool greeted = steps_ > 1 || round_.greeted_by(peer);
        return (load_acquire(&mailbox_from(peer)->step) >= steps_) & greeted ? kNobody : peer;
      });
    });
    return !round_.block_failed();
  }

 private:
  R4D_FN Pack* tile(const Inbox& inbox, u32 lane, u32 step) const {
    const Launch& launch = round_.launch;
    const u64 slot = inbox.scratch + (lane * 2 + round_.parity()) * launch.slot_bytes;
    return reinterpret_cast<Pack*>(slot) + (step % 2 * launch.slices + slice_) * launch.tile_packs;
  }
  R4D_FN Mailbox* mailbox_from(u32 peer) const {
    return &round_.control()->mailboxes[round_.parity()][round_.lane_from(peer)][slice_];
  }
  R4D_FN Mailbox* mailbox_at(u32 peer) const {
    return &round_.control(peer)->mailboxes[round_.parity()][round_.lane_at(peer)][slice_];
  }

  Round<kWorld>& round_;
  const u32 slice_;
  u32 steps_ = 0;
};

}  // namespace r4d
