// A block's work on tiles: copying and reducing. Every thread of the block must make these calls.
//
// The tiles are listed in shared memory first. The loops then spend one load on an address,
// whatever the rank count and wherever the tiles lie, so one instance of a kernel serves them all.
#pragma once

#include "span.h"

namespace r4d {

// `count` tiles, given by `at(k)`.
template <class At>
struct Tiles {
  u32 count;
  At at;
};
template <class At>
R4D_FN Tiles<At> tiles(u32 count, At at) {
  return {count, at};
}
R4D_FN auto only(Tile tile) {
  return tiles(1, [=](u32) { return tile; });
}

struct Route {
  Tile from[MAX_RANKS], to[MAX_RANKS];

  template <class From, class To>
  R4D_FN void list(From sources, To targets) {
    sync_block();
    R4D_ROLLED
    for (u32 k = thread(); k < MAX_RANKS; k += threads()) {
      if (k < sources.count) from[k] = sources.at(k);
      if (k < targets.count) to[k] = targets.at(k);
    }
    sync_block();
  }
};

// The reducer of a single source.
struct Verbatim {
  R4D_FN void add(const Launch&, Pack pack) { kept = pack; }
  R4D_FN Pack result(const Launch&) const { return kept; }
  Pack kept{};
};

// Reduces the sources, in order, into each target. All have one length. A thread has `kRows` packs
// of `kBatch` sources under way at once.
template <class Reducer, u32 kRows = 2, u32 kBatch = 4, class From, class To>
R4D_FN void reduce(const Launch& launch, Route& route, From sources, To targets) {
  route.list(sources, targets);
  u32 whole = ~0u;
  R4D_ROLLED
  for (u32 k = 0; k < sources.count; ++k) whole = least(whole, route.from[k].whole());
  R4D_ROLLED
  for (u32 k = 0; k < targets.count; ++k) whole = least(whole, route.to[k].whole());

  R4D_ROLLED
  for (u32 i = thread(); i < whole; i += kRows * threads()) {
    const auto each_row = [&](auto visit) {
      R4D_UNROLL
      for (u32 row = 0; row < kRows; ++row) {
        if (row == 0 || i + row * threads() < whole) visit(row, Whole{i + row * threads()});
      }
    };
    Reducer rows[kRows];
    R4D_ROLLED
    for (u32 first = 0; first < sources.count; first += kBatch) {
      const auto each = [&](auto visit) {
        R4D_UNROLL
        for (u32 k = 0; k < kBatch; ++k) {
          if (k == 0 || first + k < sources.count) visit(k);
        }
      };
      Pack got[kBatch][kRows] = {};
      each([&](u32 k) {
        const Tile source = route.from[first + k];
        each_row([&](u32 row, Whole at) { got[k][row] = source.load(at); });
      });
      each([&](u32 k) {
        R4D_UNROLL
        for (u32 row = 0; row < kRows; ++row) rows[row].add(launch, got[k][row]);
      });
    }
    Pack results[kRows];
    R4D_UNROLL
    for (u32 row = 0; row < kRows; ++row) results[row] = rows[row].result(launch);
    R4D_ROLLED
    for (u32 k = 0; k < targets.count; ++k) {
      const Tile target = route.to[k];
      each_row([&](u32 row, Whole at) { target.store(at, results[row]); });
    }
  }

  R4D_ROLLED
  for (u32 i = whole + thread(); i < route.from[0].packs(); i += threads()) {
    Reducer total;
    R4D_ROLLED
    for (u32 k = 0; k < sources.count; ++k) total.add(launch, route.from[k].load(i));
    const Pack result = total.result(launch);
    R4D_ROLLED
    for (u32 k = 0; k < targets.count; ++k) route.to[k].store(i, result);
  }
}

template <class To>
R4D_FN void copy(const Launch& launch, Route& route, Tile source, To targets) {
  reduce<Verbatim, 4, 1>(launch, route, only(source), targets);
}

// Copies source k to target k. No pair is longer than the first.
template <class From, class To>
R4D_FN void copy_each(Route& route, u32 count, From source, To target) {
  constexpr u32 kInFlight = 4;
  if (count == 0) return;
  route.list(tiles(count, source), tiles(count, target));
  const auto whole = [&](u32 k) { return least(route.from[k].whole(), route.to[k].whole()); };

  // A thread goes through the pairs, then on to its next pack.
  const u32 end = route.from[0].packs();
  u32 pair = 0, i = thread();
  R4D_ROLLED
  while (i < end) {
    Pack got[kInFlight] = {};
    u32 pairs[kInFlight], at[kInFlight];
    R4D_UNROLL
    for (u32 k = 0; k < kInFlight; ++k) {
      pairs[k] = i < whole(pair) ? pair : count, at[k] = i;
      if (pairs[k] < count) got[k] = route.from[pair].load(Whole{i});
      if (++pair == count) pair = 0, i += threads();
    }
    R4D_UNROLL
    for (u32 k = 0; k < kInFlight; ++k) {
      if (pairs[k] < count) route.to[pairs[k]].store(Whole{at[k]}, got[k]);
    }
  }

  R4D_ROLLED
  for (pair = 0; pair < count; ++pair) {
    R4D_ROLLED
    for (i = whole(pair) + thread(); i < route.from[pair].packs(); i += threads()) {
      route.to[pair].store(i, route.from[pair].load(i));
    }
  }
}

}  // namespace r4d
