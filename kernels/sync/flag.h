// The flag protocol: a block writes a tile into its peers' scratch, and then says so.
//
// A message is cut into slices, each worked by one block on every rank, in steps. In a step the
// block writes to `outgoing`, calls `meet`, and may read `incoming` until the next `meet`.
//
// Ordering. The first barrier in `meet` puts every thread's accesses before the posting of the step
// number, and the second puts the acquire of the peers' numbers before every thread's next access.
//
// Reuse. A slice has two places in each lane, and its steps alternate between them. Step k + 2
// writes after `meet` k + 1, which a peer enters only once it has read step k, and discarded it.
// The scratch that a launch touches therefore stays small, and in cache, however long the message.
//
// Progress. Blocks take their slices in ascending order. The lowest unfinished slice is thus being
// worked on every rank, even if the ranks have launched different numbers of blocks.
//
// Zero copy. Each rank offers its arrays, or says that it cannot. All ranks see all offers, so they
// decide alike; a rank that offers nothing knows the decision without waiting. An offer follows the
// end of the rank's earlier work, so its input is ready and its output free. A slice that used the
// offers ends with a `meet`, so no kernel ends while a peer still touches its arrays. The exception
// is a rank that gives up. It posts a notice before it poisons its arrays or its host can
// reuse them. So a rank that read them too late finds that notice in its `meet`, as does one that
// got its sums from such a reader.
// Nothing can stop a peer that is already writing, so such a rank's output may yet be overwritten.
#pragma once

#include "arrays.h"
#include "sync/round.h"

namespace r4d {

// Where a block finds each rank's data, and puts data for it. Loops then spend one load on that.
struct Places {
  // The distances from this rank's arrays to that rank's; and the lanes of the scratch. This rank's
  // own entries are 0.
  Offer offered[MAX_RANKS], staged[MAX_RANKS];

  // A barrier must follow.
  template <u32 kWorld>
  R4D_FN void list(const Round<kWorld>& round) {
    const Launch& launch = round.launch;
    if (thread() == 0) offered[launch.rank] = staged[launch.rank] = {0, 0};
    round.share_lanes([&](u32 lane) {
      Offer& entry = staged[round.peer_in(lane).rank];
      entry.input = launch.scratch + lane * 2 * launch.slot_bytes;
      entry.output = launch.neighbours[lane].slot;
    });
  }
};

// A step may carry `kParts` tiles to each peer.
template <u32 kWorld, u32 kParts>
class Flags {
 public:
  R4D_FN Flags(Round<kWorld>& round, u32 slice, Places& places)
      : round_(round), slice_(slice), places_(places) {}

  // The peers have posted their last step, so the mailboxes can be emptied for a later launch.
  R4D_FN ~Flags() {
    round_.share_lanes([&](u32 lane) {
      Mailbox* mailbox = mailbox_in(lane);
      store_relaxed(&mailbox->step, u64{0});
      store_relaxed(&mailbox->input, u64{0});
      store_relaxed(&mailbox->output, u64{0});
    });
  }

  // Begins the slice. Like `meet`, every thread must come here, and all get false after a fault.
  R4D_FN bool open() {
    if (round_.block_failed()) return false;
    if (!launch().settles || round_.peers() == 0) return true;
    const Offer own = launch().neighbours[0].offer;
    const bool offers = own.input | own.output;
    round_.share_lanes([&](u32 lane) {
      const Offer offer = launch().neighbours[lane].offer;
      store_relaxed(&mailbox_at(lane)->output, offer.output ? offer.output : kNothing);
      offers ? store_after_launches(&mailbox_at(lane)->input, offer.input ? offer.input : kNothing)
             : store_relaxed(&mailbox_at(lane)->input, kNothing);
    });
    if (!offers) return true;

    bool lacks_input = !own.input, lacks_output = !own.output;
    round_.share_lanes([&](u32 lane) {
      Offer offer{};
      round_.wait_on(round_.peer_in(lane), [&] {
        // The acquire holds up the loads that follow it.
        const bool greeted = round_.greeted_in(lane);
        offer.output = load_relaxed(&mailbox_in(lane)->output);
        offer.input = load_acquire(&mailbox_in(lane)->input);
        return greeted & (offer.input != 0) & (offer.output != 0);
      });
      places_.offered[round_.peer_in(lane)] = {offer.input - launch().input,
                                               offer.output - launch().output};
      lacks_input |= offer.input == kNothing, lacks_output |= offer.output == kNothing;
    });
    pulls_ = !any_in_block(lacks_input | round_.failed());
    pushes_ = !any_in_block(lacks_output | round_.failed());
    return pulls_ || pushes_ || !round_.block_failed();
  }

  // Whether every rank may read every input, and whether every rank may write every output.
  R4D_FN bool pulls() const { return pulls_; }
  R4D_FN bool pushes() const { return pushes_; }

  // Where to read `rank`'s counterpart of `own`, a tile of this rank's input: in that rank's input,
  // or else where the last step brought it.
  template <class Own>
  R4D_FN Own source(u32 rank, Own own) const {
    const u64 base = (pulls_ ? places_.offered : places_.staged)[rank].input;
    return own.moved_to(base + (pulls_ | is_me(rank) ? own.address() : last_step()));
  }
  // Likewise, where to write `rank`'s counterpart of a tile of this rank's output.
  template <class Own>
  R4D_FN Own target(u32 rank, Own own, u32 part = 0) const {
    const u64 base = (pushes_ ? places_.offered : places_.staged)[rank].output;
    return own.moved_to(base + (pushes_ | is_me(rank) ? own.address() : this_step(part)));
  }

  // The scratch, whatever was offered, for a tile as long as `like`.
  template <class Like>
  R4D_FN Like outgoing(Peer peer, Like like, u32 part = 0) const {
    return like.moved_to(launch().neighbours[peer.lane].slot + this_step(part));
  }
  template <class Like>
  R4D_FN Like incoming(Peer peer, Like like, u32 part = 0) const {
    return like.moved_to(own_lane(peer.lane) + last_step(part));
  }

  // The start of a lane of this rank's scratch, and the offset in any lane of a part of the step
  // under way, and of the one that `meet` has ended.
  R4D_FN u64 own_lane(u32 lane) const { return launch().scratch + lane * 2 * launch().slot_bytes; }
  R4D_FN u64 this_step(u32 part = 0) const { return place(steps_, part); }
  R4D_FN u64 last_step(u32 part = 0) const { return place(steps_ - 1, part); }

  // Ends a step. The fence is most of the cost, and `after_writes` may be false to save it, if
  // every rank has only read offered inputs, and has stored something that came of each load.
  R4D_FN bool meet(bool after_writes = true) {
    sync_block();
    ++steps_;
    round_.share_lanes([&](u32 lane) {
      u64* step = &mailbox_at(lane)->step;
      after_writes ? fence_and_store(step, steps_) : store_after_loads(step, steps_);
    });
    round_.share_lanes([&](u32 lane) {
      // Peers may have written sums of what they read, so then only a later notice will do.
      const u64 notice = pulls_ && !after_writes ? round_.notice() : 0;
      round_.wait_on(round_.peer_in(lane), [&] {
        const bool greeted = steps_ > 1 || round_.greeted_in(lane);
        return (load_acquire(&mailbox_in(lane)->step) >= steps_) & greeted;
      });
      round_.heed(pulls_ && after_writes ? round_.notice() : notice);
    });
    const bool met = !round_.block_failed();
    // Every peer's block is running, so waiting successors can no longer keep one from starting.
    if (slice_ + blocks() >= launch().slices) admit_successor();
    return met;
  }

  // The block has done with a part of what the last `meet` brought, so the cache need never write
  // it to memory. Every thread must come here, and any later `meet` must be one `after_writes`.
  R4D_FN void discard_incoming([[maybe_unused]] u32 part = 0) const {
#if R4D_HAS_DISCARD
    sync_block();
    const u32 bytes = launch().tile_packs * u32{PACK_BYTES};
    round_.each_lane([&](u32 lane) {
      // A bare host's slot size may leave a line shared with a neighbouring tile.
      const u64 start = own_lane(lane) + last_step(part);
      R4D_ROLLED
      for (u32 at = -u32(start) % kLineBytes + thread() * kLineBytes; at + kLineBytes <= bytes;
           at += threads() * kLineBytes)
        discard_line(start + at);
    });
#endif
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
  R4D_FN bool is_me(u32 rank) const { return rank == round_.rank(); }
  R4D_FN u64 place(u32 step, u32 part) const {
    const u32 tile = (step % 2 * launch().slices + slice_) * kParts + part;
    return round_.parity() * launch().slot_bytes + tile * launch().tile_packs * u32{PACK_BYTES};
  }
  R4D_FN Mailbox* mailbox_in(u32 lane) const {
    return &round_.control()->mailboxes[round_.parity()][lane][slice_];
  }
  R4D_FN Mailbox* mailbox_at(u32 lane) const {
    const u32 there = round_.lane_at(round_.peer_in(lane));
    return &control_of(launch().neighbours[lane])->mailboxes[round_.parity()][there][slice_];
  }

  Round<kWorld>& round_;
  const u32 slice_;
  Places& places_;
  u32 steps_ = 0;
  bool pulls_ = false, pushes_ = false;
};

}  // namespace r4d
