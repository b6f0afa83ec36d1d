// The 32 largest of many keys, by bitonic networks, whose time does not depend on the data.
#pragma once

#include "core/span.h"
#include "core/warp.h"

namespace r4d {

// A warp's keys. Where they are sorted, the largest comes first. 0 stands for no key.
using Keys = WarpVector<u64, 5>;
static_assert(CANDIDATES == 32);

// The sampler's blocks have no more.
constexpr u32 kMostWarps = 16;

// Of each pair that `mask` joins, the larger goes where the index lacks `bit`.
R4D_FN void order_pairs(Keys& keys, u32 mask, u32 bit) {
  keys.step(mask,
            [&](u64 own, u64 other, u32 i) { return (own < other) == !(i & bit) ? other : own; });
}

// Sorts each run of `1 << bits` keys that rises and then falls, or the reverse.
R4D_FN void sort_bitonic(Keys& keys, u32 bits) {
  R4D_UNROLL
  for (u32 k = 1; k <= 5; ++k) {
    if (k <= bits) order_pairs(keys, 1 << (bits - k), 1 << (bits - k));
  }
}

R4D_FN Keys sorted(Keys keys) {
  R4D_UNROLL
  for (u32 bits = 0; bits < 5; ++bits) {
    order_pairs(keys, (2 << bits) - 1, 1 << bits);
    sort_bitonic(keys, bits);
  }
  return keys;
}

R4D_FN Keys reversed(Keys keys) {
  keys.step(CANDIDATES - 1, [](u64, u64 other, u32) { return other; });
  return keys;
}

// The best of a sorted list and a reversed one.
R4D_FN Keys merged(Keys falling, Keys rising) {
  Keys best = Keys::of([&](u32, u32 k) { return most(falling.at[k], rising.at[k]); });
  sort_bitonic(best, 5);
  return best;
}

// Warp 0 gets the best of the first `count` warps' lists. Every thread of the block must call it.
R4D_FN Keys merge_warps(Keys best, u32 count) {
  R4D_SHARED u64 handed[kMostWarps][CANDIDATES];
  const u32 busy = least(count, warps());
  R4D_ROLLED
  for (u32 gap = 1; gap < busy; gap *= 2) {
    const u32 place = warp() & (2 * gap - 1);
    if (place == gap)
      Keys::each([&](u32 i, u32 k) { handed[warp()][CANDIDATES - 1 - i] = best.at[k]; });
    sync_block();
    if (place == 0 && warp() + gap < busy)
      best = merged(best, Keys::of([&](u32 i, u32) { return handed[warp() + gap][i]; }));
  }
  return best;
}

// Each of the next two gives warp 0 its result. Every thread of the block must call it, and pass a
// barrier before the next such call.

// The best of `chunks * 32` keys in any order.
template <class Key>
R4D_FN Keys best_of_keys(u32 chunks, Key key) {
  Keys best{};
  R4D_ROLLED
  for (u32 n = warp(); n < chunks; n += warps()) {
    const Keys keys = sorted(Keys::of([&](u32 i, u32) { return key(n * CANDIDATES + i); }));
    best = n == warp() ? keys : merged(best, reversed(keys));
  }
  return merge_warps(best, chunks);
}

// The best of `count` sorted lists, where `key(n, i)` is number i of list n. A warp takes
// `kAtOnce` of them together, so that their loads and their steps overlap.
template <u32 kAtOnce, class Key>
R4D_FN Keys best_of_lists(u32 count, Key key) {
  Keys best{};
  R4D_ROLLED
  for (u32 first = warp() * kAtOnce; first < count; first += warps() * kAtOnce) {
    Keys lists[kAtOnce];
    R4D_UNROLL
    for (u32 n = 0; n < kAtOnce; ++n) {
      lists[n] = Keys::of([&](u32 i, u32) {
        return first + n < count ? key(first + n, n % 2 ? CANDIDATES - 1 - i : i) : 0;
      });
    }
    R4D_UNROLL
    for (u32 gap = 1; gap < kAtOnce; gap *= 2) {
      R4D_UNROLL
      for (u32 n = 0; n < kAtOnce; n += 2 * gap)
        lists[n] = merged(lists[n], gap == 1 ? lists[n + 1] : reversed(lists[n + gap]));
    }
    best = first == warp() * kAtOnce ? lists[0] : merged(best, reversed(lists[0]));
  }
  return merge_warps(best, (count + kAtOnce - 1) / kAtOnce);
}

}  // namespace r4d
