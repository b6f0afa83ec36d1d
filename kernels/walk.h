// The frame of every flag kernel: its walk over slices and steps.
#pragma once

#include "move.h"
#include "sync/flag.h"

namespace r4d {

// One slice's way through a message. A step covers `width` neighbouring tiles.
class Walk {
 public:
  R4D_FN Walk(const Launch& launch, u32 slice, u32 width)
      : launch_(launch), slice_(slice), width_(width) {}

  R4D_FN bool has(u32 step) const { return first(step, 0) < packs_for(launch_.bytes); }
  // Tile `k` of a step, in the array at `address`. Past the array's end it is empty.
  R4D_FN Tile tile(u64 address, u32 step, u32 k = 0) const {
    return Tile(address, launch_.bytes, first(step, k), launch_.tile_packs);
  }
  R4D_FN u32 bytes(u32 step, u32 k = 0) const { return tile(0, step, k).bytes(); }
  // The pack at which it begins.
  R4D_FN u64 first(u32 step, u32 k) const {
    return (u64{step} * launch_.slices + slice_) * (width_ * launch_.tile_packs) +
           k * launch_.tile_packs;
  }

  // Poisons this slice of the array at `address`.
  R4D_FN void spoil(u64 address) const {
    R4D_ROLLED
    for (u32 n = 0; has(n / width_); ++n) {
      const Tile spoilt = tile(address, n / width_, n % width_);
      R4D_ROLLED
      for (u32 i = thread(); i < spoilt.packs(); i += threads()) spoilt.store(i, poison());
    }
  }

 private:
  const Launch& launch_;
  const u32 slice_, width_;
};

// All that a block has in hand while it works on one slice.
template <u32 kParts>
struct Slice : Walk, Flags<kParts> {
  R4D_FN Slice(Round<kAnyWorld>& round, u32 slice, u32 width, Offer* arrays, Route& route)
      : Walk(round.launch, slice, width),
        Flags<kParts>(round, slice, arrays),
        round(round),
        route(route) {}

  template <class Reducer, class Source, class To>
  R4D_FN void reduce_ranks(Source source, To targets) {
    reduce<Reducer>(round.launch, route, tiles(round.world(), source), targets);
  }
  template <class To>
  R4D_FN void copy(Tile source, To targets) {
    r4d::copy(round.launch, route, source, targets);
  }
  // Copies `source(peer)` to `target(peer)` for every peer.
  template <class Source, class Target>
  R4D_FN void copy_peers(Source source, Target target) {
    copy_each(route, round.peers(), peers(source).at, peers(target).at);
  }

  // `at(peer)` for every peer.
  template <class At>
  R4D_FN auto peers(At at) const {
    return tiles(round.peers(), [this, at](u32 lane) { return at(round.peer_in(lane)); });
  }

  Round<kAnyWorld>& round;
  Route& route;
};

// A whole flag kernel. `work(slice)` returns false after a fault, whereupon the slice is poisoned
// in each of the output's `shards`.
template <u32 kParts, class Work>
R4D_FN void for_each_slice(const Launch& launch, u32 width, u32 shards, Work work) {
  R4D_SHARED Offer arrays[MAX_RANKS];
  R4D_SHARED Route route;
  await_predecessor();
  Round<kAnyWorld> round(launch);
  round.advance();
  R4D_ROLLED
  for (u32 number = block(); number < launch.slices; number += blocks()) {
    Slice<kParts> slice(round, number, width, arrays, route);
    if (slice.open() && work(slice)) continue;
    slice.withdraw_offers();
    R4D_ROLLED
    for (u32 shard = 0; shard < shards; ++shard) slice.spoil(launch.output + shard * launch.stride);
  }
  round.finish();
}

}  // namespace r4d
