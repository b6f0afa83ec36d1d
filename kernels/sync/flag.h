// The flag protocol, r4d's counterpart of NCCL's Simple. A block writes a tile into its peers'
// scratch, and then raises a flag.
//
// A message is divided among channels. On every rank one block works through a channel, in steps.
// In a step the block writes to `outgoing` and calls `barrier`. It may then read `incoming` until
// its next `barrier`.
//
// Ordering. `barrier` has a block-wide barrier at each end. The first puts every thread's accesses
// before the release of this rank's step number. The second puts the acquire of the peers' step
// numbers before every thread's next access.
//
// Reuse. A channel has two places in each scratch buffer, and its steps alternate between them.
// Step k + 2 writes after `barrier` k + 1. A peer enters that barrier only once it has read step k,
// and discarded it. So the scratch that a launch touches stays small, and in cache, however long
// the message is.
//
// Clearing. When a channel ends, its block zeroes the flags in which it receives, so round n + 2
// finds nothing of round n. No store of a peer's can land after that. The block has waited for the
// peer's last step number. It has either waited for the peer's addresses too, or the peer's thread
// fenced between those and its first step number. So every channel needs at least one `barrier`.
//
// Progress. Blocks take their channels in ascending order. So every rank is working on the lowest
// unfinished channel, even if the ranks have launched different numbers of blocks.
//
// Zero copy. A channel begins with an exchange of registered addresses. Each rank sends the
// addresses of its input and output, or says that they are not registered.
// - Every rank gets every rank's addresses, so all decide alike. A rank with nothing registered
//   knows the decision without waiting.
// - A rank sends its addresses after its earlier work has ended, so its input is ready and its
//   output is free.
// - A channel that used the addresses ends with a `barrier`, so no kernel ends while a peer still
//   touches its arrays.
// - The exception is a rank that gives up after a fault. It sets its peers' abort flags before it
//   poisons its arrays, and before its application can reuse them. So a rank that read those arrays
//   too late finds its abort flag set in its `barrier`. So does a rank that got sums from that
//   reader.
// - Nothing can stop a peer that is already writing. So the output of a rank that gave up may still
//   be overwritten.
#pragma once

#include "core/arrays.h"
#include "sync/round.h"

namespace r4d {

// A table in shared memory of where a block reads each rank's data, and where it writes data for
// that rank. With it, a loop spends one load on an address. This rank's own entries are 0.
struct AddressTable {
  // The distance from this rank's input and output to each rank's registered ones.
  ArrayAddresses registered[MAX_RANKS];
  // As `input`, the scratch in which this rank receives from each rank. As `output`, the scratch in
  // which that rank receives from this one.
  ArrayAddresses scratch[MAX_RANKS];

  // Fills in `scratch`. A block-wide barrier must follow.
  template <u32 kWorld>
  R4D_FN void fill_in(const Launch& launch) {
    if (thread() == 0) registered[launch.rank] = scratch[launch.rank] = {0, 0};
    split_peers<kWorld>(launch, thread(), [&](u32 index) {
      ArrayAddresses& entry = scratch[rank_at_index(index, launch.rank)];
      entry.input = launch.scratch + index * 2 * launch.scratch_bytes;
      entry.output = scratch_for<kWorld>(launch, index).scratch;
    });
  }
};

// The protocol for one channel. A step may carry `kParts` tiles to each peer.
template <u32 kWorld, u32 kParts>
class Flags {
 public:
  R4D_FN Flags(Round<kWorld>& round, u32 channel, AddressTable& table)
      : round_(round), channel_(channel), table_(table) {}

  // See "Clearing" above.
  R4D_FN ~Flags() {
    round_.split_peers([&](u32 index) {
      ChannelFlag* flag = flag_from(index);
      store_relaxed(&flag->step, u64{0});
      store_relaxed(&flag->input, u64{0});
      store_relaxed(&flag->output, u64{0});
    });
  }

  // Begins the channel with the exchange of registered addresses. Every thread must call it, and
  // all get false after a fault.
  R4D_FN bool open() {
    if (!(launch().options & EXCHANGES_ADDRESSES) || round_.peers() == 0)
      return !round_.block_failed();
    const ArrayAddresses own = arrays_at_peer<kWorld>(launch(), 0);
    const bool has_registered = own.input | own.output;
    bool lacks_input = !own.input, lacks_output = !own.output;
    round_.split_peers([&](u32 index) {
      const ArrayAddresses ours = arrays_at_peer<kWorld>(launch(), index);
      if (round_.failed()) return;
      if (has_registered && fences_zero_copy()) fence();
      store_relaxed(&flag_to(index)->output, ours.output ? ours.output : kUnregistered);
      has_registered
          ? store_after_launches(&flag_to(index)->input, ours.input ? ours.input : kUnregistered)
          : store_relaxed(&flag_to(index)->input, kUnregistered);
    });
    if (!has_registered) return !round_.block_failed();

    round_.split_peers([&](u32 index) {
      ArrayAddresses theirs{};
      round_.wait_on(index, &flag_from(index)->input, 2, 1, [&] {
        // `poll_flag` comes last, because an acquire holds up the loads that follow it.
        const bool has_header = round_.has_header_from(index);
        theirs.output = load_relaxed(&flag_from(index)->output);
        theirs.input = poll_flag(&flag_from(index)->input);
        return has_header & (theirs.input != 0) & (theirs.output != 0);
      });
      acquire_polled();
      table_.registered[round_.peer_at_index(index)] = {theirs.input - launch().input,
                                                        theirs.output - launch().output};
      lacks_input |= theirs.input == kUnregistered;
      lacks_output |= theirs.output == kUnregistered;
    });
    reads_ = own.input, writes_ = own.output;
    // Usually every peer has registered what this rank has, and one vote is enough.
    if (R4D_RARELY(
            any_in_block((reads_ & lacks_input) | (writes_ & lacks_output) | round_.failed()))) {
      reads_ = !any_in_block(lacks_input | round_.failed());
      writes_ = !any_in_block(lacks_output | round_.failed());
      if (round_.block_failed()) return false;
    }
    trigger();
    return true;
  }

  // Whether every rank's input is registered, so that the ranks read each other's inputs directly.
  R4D_FN bool reads_remotely() const { return reads_; }
  // Whether every rank's output is registered, so that they write each other's outputs directly.
  R4D_FN bool writes_remotely() const { return writes_; }

  // `own` is a tile of this rank's input. This gives the same tile of `rank`'s input: in that
  // rank's registered array, or else in the scratch where the last step put it.
  template <class Own>
  R4D_FN Own source(u32 rank, Own own) const {
    const u64 base = (reads_ ? table_.registered : table_.scratch)[rank].input;
    return own.moved_to(base + (reads_ | is_me(rank) ? own.address() : last_step()));
  }
  // `own` is a tile of this rank's output. This gives the place to write the same tile of `rank`'s
  // output: that rank's registered array, or else its scratch for the present step.
  template <class Own>
  R4D_FN Own target(u32 rank, Own own, u32 part = 0) const {
    const u64 base = (writes_ ? table_.registered : table_.scratch)[rank].output;
    return own.moved_to(base + (writes_ | is_me(rank) ? own.address() : this_step(part)));
  }

  // A tile as long as `like` in the scratch, whatever is registered: the peer's scratch for the
  // present step, and this rank's for the last one.
  template <class Like>
  R4D_FN Like outgoing(Peer peer, Like like, u32 part = 0) const {
    return like.moved_to(scratch_for<kWorld>(launch(), peer.index).scratch + this_step(part));
  }
  template <class Like>
  R4D_FN Like incoming(Peer peer, Like like, u32 part = 0) const {
    return like.moved_to(own_scratch(peer.index) + last_step(part));
  }

  // `AddressTable::scratch`.
  R4D_FN const ArrayAddresses* scratches() const { return table_.scratch; }
  // The start of this rank's scratch for one sender.
  R4D_FN u64 own_scratch(u32 index) const {
    return launch().scratch + index * 2 * launch().scratch_bytes;
  }
  // The offset, in any sender's scratch, of a part of the present step, and of the step that the
  // last `barrier` ended.
  R4D_FN u64 this_step(u32 part = 0) const { return offset_of(barriers_, part); }
  R4D_FN u64 last_step(u32 part = 0) const { return offset_of(barriers_ - 1, part); }

  // Ends a step, on this channel of all ranks. Every thread must call it, and all get false after a
  // fault. The fence is most of the cost, and `after_writes = false` saves it. That is safe only if
  // this channel has written nothing to a peer, and has stored something that depends on each of
  // its remote loads. Those loads have then completed, so their source may be overwritten.
  //
  // With `reads_scratch`, the ranks read each other's scratch, which is then like a registered
  // input: the barrier fails if that may have happened after its owner gave up.
  R4D_FN bool barrier(bool after_writes = true, bool reads_scratch = false) {
    sync_block();
    ++barriers_;
    round_.split_peers([&](u32 index) {
      u64* step = &flag_to(index)->step;
      after_writes || fences_zero_copy() ? fence_and_store(step, barriers_)
                                         : store_after_loads(step, barriers_);
    });
    round_.split_peers([&](u32 index) {
      // A peer that gives up sets our abort flag before it poisons its input. So we load that flag
      // after our remote reads. If we also use sums that the peers made from their own remote
      // reads, we load it after their barrier.
      const bool reads = reads_ || reads_scratch;
      const u64 early = reads && !after_writes ? round_.load_abort_flag() : 0;
      round_.wait_on(index, &flag_from(index)->step, 1, barriers_, [&] {
        const bool has_header = barriers_ > 1 || round_.has_header_from(index);
        return (poll_flag(&flag_from(index)->step) >= barriers_) & has_header;
      });
      acquire_polled();
      round_.fail_if_set(reads && after_writes ? round_.load_abort_flag() : early);
    });
    const bool passed = !round_.block_failed();
    trigger();
    return passed;
  }

  // Tells the cache that the block has finished with a part of the last step's incoming data, so
  // that the cache need never write it to memory. Every thread must call it, and any later
  // `barrier` must have `after_writes`.
  R4D_FN void discard_incoming([[maybe_unused]] u32 part = 0) const {
#if R4D_HAS_DISCARD
    if (!(launch().options & MAY_DISCARD)) return;
    sync_block();
    const u32 bytes = launch().tile_packs * u32{PACK_BYTES};
    round_.each_peer([&](u32 index) {
      // With the bare API's scratch sizes, a tile may share a cache line with its neighbour.
      const u64 start = own_scratch(index) + last_step(part);
      R4D_ROLLED
      for (u32 at = -u32(start) % kLineBytes + thread() * kLineBytes; at + kLineBytes <= bytes;
           at += threads() * kLineBytes)
        discard_line(start + at);
    });
#endif
  }

  // `Round::warn_peers`, if they may be reading this rank's arrays.
  R4D_FN void warn_readers() {
    if (reads_) round_.warn_peers();
  }

 private:
  // Zero means that nothing has arrived, and no array begins at address 1.
  static constexpr u64 kUnregistered = 1;

  R4D_FN const Launch& launch() const { return round_.launch; }
  // Once every peer's block is running, waiting successors can no longer keep one from starting.
  R4D_FN void trigger() const {
    if (channel_ + blocks() >= launch().channels) pdl_trigger();
  }
  R4D_FN bool fences_zero_copy() const { return launch().options & FENCES_ZERO_COPY; }
  R4D_FN bool is_me(u32 rank) const { return rank == round_.rank(); }
  R4D_FN u64 offset_of(u32 step, u32 part) const {
    const u32 tile = (step % 2 * launch().channels + channel_) * kParts + part;
    return round_.parity() * launch().scratch_bytes + tile * launch().tile_packs * u32{PACK_BYTES};
  }
  R4D_FN ChannelFlag* flag_from(u32 index) const {
    return &round_.control()->flags[round_.parity()][index][channel_];
  }
  R4D_FN ChannelFlag* flag_to(u32 index) const {
    Control* theirs = peer_control<kWorld>(launch(), index);
    return &theirs->flags[round_.parity()][own_index_at(launch(), index)][channel_];
  }

  Round<kWorld>& round_;
  const u32 channel_;
  AddressTable& table_;
  // The barriers so far, and so the number of the present step.
  u32 barriers_ = 0;
  bool reads_ = false, writes_ = false;
};

}  // namespace r4d
