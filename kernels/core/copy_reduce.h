// A block's work on tiles: copying and reducing. Every thread of the block must make these calls.
//
// The block first lists the tiles in shared memory. Its loops then spend one load on an address,
// whatever the rank count and wherever the tiles lie. So one instance of a kernel serves all the
// calls that copy_reduce_aligned.h cannot.
#pragma once

#include "core/span.h"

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
template <class One>
R4D_FN auto only(One tile) {
  return tiles(1, [=](u32) { return tile; });
}

R4D_FN void fill(Tile tile, Pack pack) {
  R4D_ROLLED
  for (u32 i = thread(); i < tile.packs(); i += threads()) tile.store(i, pack);
}

struct TileList {
  Tile from[MAX_RANKS], to[MAX_RANKS];

  // Lists the tiles, and says whether all of them are aligned to packs.
  template <class From, class To>
  R4D_FN bool fill_in(From sources, To targets) {
    bool is_unaligned = false;
    sync_block();
    R4D_ROLLED
    for (u32 k = thread(); k < sources.count; k += threads())
      is_unaligned |= !(from[k] = sources.at(k)).is_aligned();
    // From the block's other end, so that the two lists are made at once.
    R4D_ROLLED
    for (u32 k = threads() - 1 - thread(); k < targets.count; k += threads())
      is_unaligned |= !(to[k] = targets.at(k)).is_aligned();
    return !any_in_block(is_unaligned);
  }
};

// The reducer of a single source.
struct Identity {
  R4D_FN void add(const Launch&, Pack pack) { kept = pack; }
  R4D_FN Pack result(const Launch&) const { return kept; }
  Pack kept{};
};

// Calls `visit(n, index)` for this thread's next `kInFlight` packs from `i` on, as far as
// `aligned`.
template <u32 kInFlight, class Visit>
R4D_FN void each_in_flight(u32 i, u32 aligned, Visit visit) {
  R4D_UNROLL
  for (u32 n = 0; n < kInFlight; ++n) {
    if (n == 0 || i + n * threads() < aligned) visit(n, Aligned{i + n * threads()});
  }
}

template <u32 kInFlight>
R4D_FN void store_in_flight(const TileList& list, u32 targets, u32 i, u32 aligned,
                            const Pack* results) {
  R4D_ROLLED
  for (u32 k = 0; k < targets; ++k) {
    const Tile target = list.to[k];
    each_in_flight<kInFlight>(i, aligned, [&](u32 n, Aligned at) { target.store(at, results[n]); });
  }
}

// Copies the `aligned` packs of the one source, with several loads in flight.
R4D_FN void copy_many(const TileList& list, u32 targets, u32 aligned) {
  constexpr u32 kInFlight = 4;
  R4D_ROLLED
  for (u32 i = thread(); i < aligned; i += kInFlight * threads()) {
    Pack got[kInFlight] = {};
    const Tile source = list.from[0];
    each_in_flight<kInFlight>(i, aligned, [&](u32 n, Aligned at) { got[n] = source.load(at); });
    store_in_flight<kInFlight>(list, targets, i, aligned, got);
  }
}

// Reduces the `aligned` packs of the sources, with loads from a batch of sources in flight at once.
template <class Reducer>
R4D_FN void reduce_many(const Launch& launch, const TileList& list, u32 sources, u32 targets,
                        u32 aligned) {
  constexpr u32 kBatch = Reducer::kIsTuned ? 8 : 2;
  R4D_ROLLED
  for (u32 i = thread(); i < aligned; i += threads()) {
    Reducer total;
    R4D_ROLLED
    for (u32 first = 0; first < sources; first += kBatch) {
      Pack got[kBatch] = {};
      R4D_UNROLL
      for (u32 k = 0; k < kBatch; ++k) {
        if (first + k < sources) got[k] = list.from[first + k].load(Aligned{i});
      }
      R4D_UNROLL
      for (u32 k = 0; k < kBatch; ++k) {
        if (first + k < sources) total.add(launch, got[k]);
      }
    }
    const Pack result = total.result(launch);
    store_in_flight<1>(list, targets, i, aligned, &result);
  }
}

// Reduces the sources, in order, into each target. All have one length. `bulk(aligned)` does the
// packs that are aligned and complete in all of them; if `kTakesUnaligned`, aligned or not.
template <class Reducer, bool kTakesUnaligned = false, class From, class To, class Bulk>
R4D_FN void reduce_with(const Launch& launch, TileList& list, From sources, To targets, Bulk bulk) {
  const bool is_aligned = list.fill_in(sources, targets);
  u32 aligned = is_aligned ? list.from[0].aligned_packs() : 0;
  if (kTakesUnaligned) aligned = list.from[0].bytes() / PACK_BYTES;
  bulk(aligned);
  R4D_ROLLED
  for (u32 i = aligned + thread(); i < list.from[0].packs(); i += threads()) {
    Reducer total;
    R4D_ROLLED
    for (u32 k = 0; k < sources.count; ++k) total.add(launch, list.from[k].load(i));
    const Pack result = total.result(launch);
    R4D_ROLLED
    for (u32 k = 0; k < targets.count; ++k) list.to[k].store(i, result);
  }
}

#if R4D_HAS_RUNS

// The first `bytes` of a `Sum`, in loops over words that the compiler vectorises.
template <class Sum>
R4D_FN void sum_runs(const TileList* list, u32 sources, u32 targets, u64 bytes) {
  constexpr u64 kWords = 128;
  const auto word = [](const u8* run, u64 i) {
    u32 value;
    memcpy(&value, run + 4 * i, 4);
    return value;
  };
  // Several targets get their copies from here, not from the first, which a peer may poison.
  alignas(64) u8 results[4 * kWords];
  alignas(64) float low[kWords], high[kWords];
  const u64 most = sources == 2 && targets == 1 ? bytes : sizeof results;
  for (u64 done = 0; done < bytes; done += most) {
    const u64 words = least(bytes - done, most) / 4;
    const u8 *first = list->from[0].start() + done, *last = list->from[sources - 1].start() + done;
    u8* to = targets == 1 ? list->to[0].start() + done : results;
    const auto end_with_last = [&](auto total_of) {
      R4D_INDEPENDENT
      for (u64 i = 0; i < words; ++i) {
        Floats total = total_of(i);
        Sum::add_word(total, word(last, i));
        const u32 result = Sum::Element::narrow(total);
        memcpy(to + 4 * i, &result, 4);
      }
    };
    // Two sources take one pass, since adding the first to -0.0 would change nothing.
    if (sources == 2) {
      end_with_last([&](u64 i) { return Sum::Element::widen(word(first, i)); });
    } else {
      for (u64 i = 0; i < words; ++i) low[i] = high[i] = -0.0f;
      for (u32 k = 0; k < sources - 1; ++k) {
        const u8* from = list->from[k].start() + done;
        for (u64 i = 0; i < words; ++i) {
          Floats total{low[i], high[i]};
          Sum::add_word(total, word(from, i));
          low[i] = total.low;
          if (Sum::Element::kPerWord == 2) high[i] = total.high;
        }
      }
      end_with_last([&](u64 i) { return Floats{low[i], high[i]}; });
    }
    if (targets == 1) continue;
    for (u32 k = 0; k < targets; ++k) memmove(list->to[k].start() + done, results, 4 * words);
  }
}

template <class Reducer, class From, class To>
R4D_FN void reduce(const Launch& launch, TileList& list, From sources, To targets) {
  reduce_with<Reducer, Reducer::kIsTuned>(launch, list, sources, targets, [&](u32 aligned) {
    if constexpr (Reducer::kIsTuned) {
      vectorised<sum_runs<Reducer>>(&list, sources.count, targets.count, aligned * PACK_BYTES);
    } else {
      reduce_many<Reducer>(launch, list, sources.count, targets.count, aligned);
    }
  });
}

R4D_FN void copy_run(Tile from, Tile to) {
  move_run(to.start(), from.start(), least(from.bytes(), to.bytes()));
}

template <class To>
R4D_FN void copy(const Launch&, TileList&, Tile source, To targets) {
  for (u32 k = 0; k < targets.count; ++k) copy_run(source, targets.at(k));
}

template <class From, class To>
R4D_FN void copy_each(TileList&, u32 count, From source, To target) {
  for (u32 k = 0; k < count; ++k) copy_run(source(k), target(k));
}

#else

template <class Reducer, class From, class To>
R4D_FN void reduce(const Launch& launch, TileList& list, From sources, To targets) {
  reduce_with<Reducer>(launch, list, sources, targets, [&](u32 aligned) {
    reduce_many<Reducer>(launch, list, sources.count, targets.count, aligned);
  });
}

template <class To>
R4D_FN void copy(const Launch& launch, TileList& list, Tile source, To targets) {
  reduce_with<Identity>(launch, list, only(source), targets,
                        [&](u32 aligned) { copy_many(list, targets.count, aligned); });
}

// Copies source k to target k. No pair is longer than the one before.
template <class From, class To>
R4D_FN void copy_each(TileList& list, u32 count, From source, To target) {
  constexpr u32 kInFlight = 4;
  if (count == 0) return;
  const bool is_aligned = list.fill_in(tiles(count, source), tiles(count, target));

  // As far as the shortest pair goes, a thread takes one pack of each, then its next of each.
  const u32 aligned = is_aligned ? list.from[count - 1].aligned_packs() : 0;
  u32 pair = 0, i = thread();
  R4D_ROLLED
  while (i < aligned) {
    Pack got[kInFlight] = {};
    u32 pairs[kInFlight], at[kInFlight];
    R4D_UNROLL
    for (u32 k = 0; k < kInFlight; ++k) {
      pairs[k] = pair, at[k] = i;
      if (i < aligned) got[k] = list.from[pair].load(Aligned{i});
      if (++pair == count) pair = 0, i += threads();
    }
    R4D_UNROLL
    for (u32 k = 0; k < kInFlight; ++k) {
      if (at[k] < aligned) list.to[pairs[k]].store(Aligned{at[k]}, got[k]);
    }
  }
  if (aligned == list.from[0].packs()) return;

  R4D_ROLLED
  for (pair = 0; pair < count; ++pair) {
    const Tile from = list.from[pair], to = list.to[pair];
    const u32 both_aligned = least(from.aligned_packs(), to.aligned_packs());
    R4D_ROLLED
    for (i = aligned + thread(); i < both_aligned; i += kInFlight * threads()) {
      Pack got[kInFlight] = {};
      each_in_flight<kInFlight>(i, both_aligned,
                                [&](u32 n, Aligned at) { got[n] = from.load(at); });
      each_in_flight<kInFlight>(i, both_aligned, [&](u32 n, Aligned at) { to.store(at, got[n]); });
    }
    R4D_ROLLED
    for (i = both_aligned + thread(); i < from.packs(); i += threads()) to.store(i, from.load(i));
  }
}

#endif

}  // namespace r4d
