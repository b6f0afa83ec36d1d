// The flag protocol through host memory. A block writes tiles to its own rank's send buffer, once
// for all readers, and then raises one flag, which all of them poll.
//
// Channels are as in flag.h, and so are "Ordering" and "Progress" there. The flag of channel c lies
// in segment c. host_round.h says who clears it, and when a launch may write to its copy of the
// scratch. So a channel needs no barrier at its end. The first barrier's flag is the segment's call
// header, so that a short wait polls only one word.
//
// A kernel that calls `barrier` has the steps and the two places of flag.h. What follows is for
// `one_shot` and `two_shot`.
//
// Overlap. PCIe carries both directions at once, but a block does one thing at a time. So between
// two barriers, even channels write first, and odd channels read first. A flag takes a fence, a
// write and a read to arrive. So a barrier has two halves, `arrive` and `wait`, and what does not
// depend on that flag may come between them.
//
// Start. If all blocks began together, they would share the link, and no tile could be read until
// all were written. So each block first idles for as long as PCIe 5 takes to carry the first tiles
// of the blocks before it. That never leaves a slower link idle, and only speed depends on it.
//
// Reuse. Step k has place `k % 3`, and barrier k releases its tiles.
// - A rank writes them after it has waited in barrier k - 2. Every peer has read the tiles of step
//   k - 3 before it arrives there.
// - A two-shot writes the sums of step k after it has waited in barrier k, and barrier k + 1
//   releases those. Every peer has read the sums of step k - 3 before it arrives at barrier k.
#pragma once

#include "sync/channels.h"
#include "sync/host_round.h"

namespace r4d {

// Whom a tile in a step's place is for. A place has a tile for each rank: the one for that peer, or
// at the writer's own rank, the one for all. These are also the parts of a two-shot's `Channel`.
constexpr u32 kForOne = 0, kForAll = 1;

// What a kernel's body uses to work on one channel. Every thread of the block must make each call.
class HostChannel : public Tiling<kAnyWorld> {
 public:
  R4D_FN HostChannel(HostRound& round, u32 channel, u32 width, const u64* scratch, TileList& list)
      : Tiling(round.launch, channel, width),
        round(round),
        channel_(channel),
        scratch_(scratch),
        list_(list) {}

  // A tile as long as `like`, for a kernel that calls `barrier`: in this rank's scratch for the
  // present step, and in the peer's for the last one.
  R4D_FN Tile outgoing(Peer peer, Tile like, u32 part) const {
    return outgoing_in(barriers_ % 2, peer, like, part);
  }
  R4D_FN Tile incoming(Peer peer, Tile like, u32 part) const {
    return incoming_in((barriers_ - 1) % 2, peer, like, part);
  }

  // Sends each peer `tile_for(peer)`.
  template <class TileFor>
  R4D_FN void scatter(u32 step, TileFor tile_for) {
    copy_peers(tile_for, [&](Peer peer) {
      return outgoing_in(step % HOST_PLACES, peer, tile_for(peer), kForOne);
    });
  }
  // Copies to `tile_of(peer)` what each peer sent to all.
  template <class TileOf>
  R4D_FN void gather(u32 step, TileOf tile_of) {
    const auto source = [&](Peer peer) {
      return incoming_in(step % HOST_PLACES, peer, tile_of(peer), kForAll);
    };
    copy_peers(source, tile_of);
  }
  // Sums `own` and what each peer sent this rank, into each of `targets`.
  template <class To>
  R4D_FN void sum(u32 step, Tile own, To targets) {
    const auto source = [&](u32 rank) {
      if (rank == round.rank()) return own;
      return incoming_in(step % HOST_PLACES, round.peer(rank), own, kForOne);
    };
    with_dtype<FloatSum>(round.launch, [&](auto total) {
      reduce<decltype(total)>(round.launch, list_, tiles(round.world(), source), targets);
    });
  }
  template <class To>
  R4D_FN void copy(Tile source, To targets) {
    r4d::copy(round.launch, list_, source, targets);
  }
  // `own`, and a tile as long for all peers.
  R4D_FN auto own_and_all(u32 step, Tile own) const {
    const Tile for_all = outgoing_in(step % HOST_PLACES, {}, own, kForAll);
    return tiles(2, [own, for_all](u32 k) { return k ? own : for_all; });
  }

  // All the steps of a one-shot, in which `send` writes `sent_tiles` over the link. The result is
  // false after a fault.
  template <class Send, class Receive>
  R4D_FN bool one_shot(u32 sent_tiles, Send send, Receive receive) {
    await_turn(sent_tiles);
    R4D_ROLLED
    for (u32 step = 0;; ++step) {
      bool passed = true;
      // A send may write to the output, so none must run between a fault and the poisoning.
      const auto writes = [&] {
        if (passed && has(step)) send(step);
      };
      const auto reads = [&] {
        if (step == 0) return;
        passed = wait();
        if (passed) receive(step - 1);
      };
      overlap(writes, reads);
      if (!passed || !has(step)) return passed;
      arrive();
    }
  }

  // The same for a two-shot. `sum` writes sums for all, and `gather` reads the peers'. The sums of
  // the last step need one more barrier, and are gathered after that.
  template <class Send, class Sum, class Gather>
  R4D_FN bool two_shot(Send send, Sum sum, Gather gather) {
    await_turn(round.peers());
    R4D_ROLLED
    for (u32 step = 0, sent = 0;; ++step) {
      const auto writes = [&] {
        if (!has(step)) return;
        send(step);
        ++sent;
      };
      const auto reads = [&] {
        if (step > 2) gather(step - 3);
      };
      overlap(writes, reads);
      if (step == sent + 2) return true;
      if (step > 0 && !wait()) return false;
      if ((step > 0) & (step <= sent)) sum(step - 1);
      if (step <= sent) arrive();
    }
  }

  // Ends a step, on this channel of all ranks. All threads get false after a fault.
  R4D_FN bool barrier() { return arrive(), wait(); }

  HostRound& round;

 private:
  template <class Source, class Target>
  R4D_FN void copy_peers(Source source, Target target) {
    copy_each(
        list_, round.peers(), [&](u32 index) { return source(round.peer_at_index(index)); },
        [&](u32 index) { return target(round.peer_at_index(index)); });
  }

  // See "Start" above.
  R4D_FN void await_turn(u32 sent_tiles) const {
    // What PCIe 5 carries during one `idle_briefly`.
    constexpr u32 kIdlePacks = 2048;
    if (channel_ != block()) return;
    const u32 ahead = block() * round.launch.ranks_per_gpu * sent_tiles * round.launch.tile_packs;
    R4D_ROLLED
    for (u32 packs = kIdlePacks; packs <= ahead; packs += kIdlePacks) idle_briefly();
  }

  // Calls both, in the order of "Overlap" above.
  template <class Writes, class Reads>
  R4D_FN void overlap(Writes writes, Reads reads) const {
    R4D_ROLLED
    for (u32 turn = 0; turn < 2; ++turn) turn == channel_ % 2 ? writes() : reads();
  }

  R4D_FN void arrive() {
    sync_block();
    ++barriers_;
    if ((thread() == 0) & !round.failed()) fence_and_store(flag_in(round.own), flag_value());
  }
  R4D_FN bool wait() {
    round.split_peers([&](u32 index) {
      const u64* theirs = flag_in(SendBuffer::of_peer(round.launch, index));
      round.wait_on(index, theirs, 1, barriers_, [&] {
        const u64 polled = poll_flag(theirs);
        return barriers_ == 1 ? polled == flag_value() : polled >= barriers_;
      });
      acquire_polled();
    });
    const bool passed = !round.block_failed();
    // Once every peer's block is running, waiting successors can no longer keep one from starting.
    if (channel_ + blocks() >= round.launch.channels) pdl_trigger();
    return passed;
  }
  R4D_FN u64* flag_in(SendBuffer buffer) const {
    HostSegment* segment = buffer.segment(channel_, round.number);
    return barriers_ == 1 ? &segment->header : &segment->step;
  }
  R4D_FN u64 flag_value() const {
    return barriers_ == 1 ? header_of(round.launch, round.call()) : barriers_;
  }

  R4D_FN Tile outgoing_in(u32 place, Peer peer, Tile like, u32 part) const {
    const u32 me = round.rank();
    return like.moved_to(scratch_[me] + offset_of(place, part == kForOne ? peer.rank : me));
  }
  R4D_FN Tile incoming_in(u32 place, Peer peer, Tile like, u32 part) const {
    const u32 tile = part == kForOne ? round.rank() : peer.rank;
    return like.moved_to(scratch_[peer.rank] + offset_of(place, tile));
  }
  R4D_FN u32 offset_of(u32 place, u32 tile) const {
    const Launch& launch = round.launch;
    return ((place * launch.channels + channel_) * launch.world + tile) * launch.tile_packs *
           u32{PACK_BYTES};
  }

  const u32 channel_;
  // By rank, this launch's copy of the scratch.
  const u64* scratch_;
  TileList& list_;
  // The barriers at which this block has arrived.
  u32 barriers_ = 0;
};

// `for_each_channel`, for a kernel of this protocol. A block without a channel only does the work
// of `HostRound::start`.
template <class Work>
R4D_FN void for_each_host_channel(const Launch& launch, u32 width, u32 shards, Work work) {
  R4D_SHARED u64 scratch[MAX_RANKS];
  R4D_SHARED TileList list;
  pdl_wait();
  HostRound round(launch);
  round.reserve(launch.channels);
  if (thread() == 0) scratch[launch.rank] = round.own.scratch(launch, round.number);
  round.split_peers([&](u32 index) {
    scratch[round.peer_at_index(index)] =
        SendBuffer::of_peer(launch, index).scratch(launch, round.number);
  });
  round.start();
  R4D_ROLLED
  for (u32 number = block(); number < launch.channels; number += blocks()) {
    HostChannel channel(round, number, width, scratch, list);
    if (!R4D_RARELY(round.block_failed() || !work(channel))) continue;
    R4D_ROLLED
    for (u32 shard = 0; shard < shards; ++shard)
      channel.poison_tiles(launch.output + shard * launch.stride);
  }
  round.finish();
}

}  // namespace r4d
