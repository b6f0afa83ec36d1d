// The 32 largest of many keys, by bitonic networks, whose time does not depend on the data.
#pragma once

#include "span.h"
#include "spread.h"

namespace r4d {

// A team's keys. Where they are sorted, the largest comes first. 0 stands for no key.
using Keys = Spread<u64, 5>;
static_assert(CANDIDATES == 32);

// The sampler's blocks have no more.
constexpr u32 kMostTeams = 16;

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

R4D_OUTLINED_FN Keys sorted(Keys keys) {
  R4D_UNROLL
  for (u32 bits = 0; bits < 5; ++bits) {
    order_pairs(keys, (2 << bits) - 1, 1 << bits);
    sort_bitonic(keys, bits);
  }
  return keys;
}

// The best of two sorted lists.
R4D_OUTLINED_FN Keys merged(Keys a, Keys b) {
  b.step(CANDIDATES - 1, [](u64, u64 other, u32) { return other; });
  Keys best = Keys::of([&](u32, u32 k) { return most(a.at[k], b.at[k]); });
  sort_bitonic(best, 5);
  return best;
}

// Team 0 gets the best of `count` lists, which `list(n)` gives to the team that asks. Every thread
// of the block must come here.
template <class List>
R4D_FN Keys best_of(u32 count, bool are_sorted, List list) {
  R4D_SHARED u64 handed[kMostTeams][CANDIDATES];
  Keys best{}, next = team() < count ? list(team()) : Keys{};
  R4D_ROLLED
  for (u32 n = team(); n < count; n += teams()) {
    Keys keys = next;
    // Its loads are under way during the networks.
    if (n + teams() < count) next = list(n + teams());
    if (!are_sorted) keys = sorted(keys);
    best = n == team() ? keys : merged(best, keys);
  }

  const u32 busy = least(count, teams());
  sync_block();
  R4D_ROLLED
  for (u32 gap = 1; gap < busy; gap *= 2) {
    const u32 place = team() & (2 * gap - 1);
    if (place == gap) Keys::each([&](u32 i, u32 k) { handed[team()][i] = best.at[k]; });
    sync_block();
    if (place == 0 && team() + gap < busy)
      best = merged(best, Keys::of([&](u32 i, u32) { return handed[team() + gap][i]; }));
  }
  return best;
}

}  // namespace r4d
