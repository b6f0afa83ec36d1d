// The top-32 sampler over a sharded vocabulary. Tiles find their best keys; the last tile of a row
// to finish merges them, swaps the result with the peers, and draws.
// On the wire: 272 bytes a row to each peer, in one trip.
//
// Progress. A block waits only for its peers' results of a row that it has finished, and blocks
// take their rows in ascending order. So the lowest unfinished row is being worked on every rank.
//
// Ordering. A tile's candidates precede a barrier, a fence and its count. The last to count fences
// again, and its barrier puts that before every thread's loads.
#include "sample/draw.h"
#include "sync/lamport.h"
#include "variants.h"

namespace r4d {

// What a rank sends for a row.
union Bid {
  struct {
    u64 keys[CANDIDATES];
    // Ranks that differ in these would draw different tokens.
    u32 winner, previous;
    // Shards that overlap would count tokens twice.
    u32 offset, width;
  } of;
  Pack packs[SAMPLE_ROW_PACKS];
};

// Gives team 0 the best of all tiles, if this block is the last of them. Another thread calls
// `meanwhile` during the count.
template <class Meanwhile>
R4D_FN bool join_tiles(const Launch& launch, u32 row, u32 tile, Keys& best, Meanwhile meanwhile) {
  if (launch.slices == 1) {
    if (thread() == threads() - 1) meanwhile();
    return true;
  }
  Tally* tally = reinterpret_cast<Tally*>(launch.sampling.tally);
  auto* lists = tally->candidates + row * launch.slices;
  if (team() == 0) Keys::each([&](u32 i, u32 k) { store_relaxed(&lists[tile][i], best.at[k]); });
  sync_block();
  bool is_last = false;
  if (thread() == 0) {
    fence_local();
    is_last = add_local(&tally->finished[row], 1) == launch.slices - 1;
    if (is_last) fence_local(), store_local(&tally->finished[row], 0u);
  }
  if (thread() == threads() - 1) meanwhile();
  if (!any_in_block(is_last)) return false;
  best = best_of_lists<kLanes == 1 ? 2 : 8>(
      launch.slices, [&](u32 n, u32 i) { return load_relaxed(&lists[n][i]); });
  return true;
}

// Fills in the peers' bids, and checks them. Every rank sees all, so all come to one verdict.
R4D_FN bool swap_bids(Round<kAnyWorld>& round, u32 row, Bid* bids) {
  Lamport<kAnyWorld> channel(round);
  const u32 first = row * SAMPLE_ROW_PACKS;
  sync_block();
  R4D_ROLLED
  for (u32 i = thread(); i < SAMPLE_ROW_PACKS; i += threads())
    channel.send_to_all(first + i, bids[round.rank()].packs[i]);
  R4D_ROLLED
  for (u32 i = thread(); i < SAMPLE_ROW_PACKS; i += threads())
    channel.receive(first + i, [&](u32 peer, Pack pack) { bids[peer].packs[i] = pack; });
  if (round.block_failed()) return false;

  round.share_lanes([&](u32 lane) {
    const u32 peer = round.peer_in(lane);
    R4D_ROLLED
    for (u32 rank = 0; rank < round.world(); ++rank) {
      const auto &a = bids[peer].of, &b = bids[rank].of;
      const bool overlap = most(a.offset, b.offset) < least(a.offset + a.width, b.offset + b.width);
      if (rank != peer && (overlap || a.winner != b.winner || a.previous != b.previous))
        round.fail(FAULT_MISMATCH, peer);
    }
  });
  return !round.block_failed();
}

R4D_FN void sample_top32(const Launch& launch) {
  R4D_SHARED Bid bids[MAX_RANKS];
  const Sampling& call = launch.sampling;
  const u32 tiles = launch.slices, chunks = (call.width + CANDIDATES - 1) / CANDIDATES;

  await_predecessor();
  Round<kAnyWorld> round(launch);
  round.check_start();

  R4D_ROLLED
  for (u32 item = block(); item < call.rows * tiles; item += blocks()) {
    const u32 row = item / tiles, tile = item % tiles;
    if (round.block_failed()) {
      if (team() == 0) give_no_token(call, row, true);
      continue;
    }
    const Logits logits(launch, row);
    const u32 each = (chunks + tiles - 1) / tiles, first = least(tile * each, chunks);
    Keys best = best_of_keys(least(each, chunks - first),
                             [&](u32 i) { return logits.key(first * CANDIDATES + i); });
    auto& own = bids[round.rank()].of;
    const auto state_terms = [&] {
      own.winner = winning_ticket(call, row), own.previous = logits.previous();
      own.offset = call.offset, own.width = call.width;
    };
    if (!join_tiles(launch, row, tile, best, state_terms)) continue;

    if (team() == 0) Keys::each([&](u32 i, u32 k) { own.keys[i] = best.at[k]; });
    if (!swap_bids(round, row, bids)) {
      if (team() == 0) give_no_token(call, row, true);
      continue;
    }
    best = best_of_lists<2>(round.world(), [&](u32 rank, u32 i) { return bids[rank].of.keys[i]; });
    if (team() == 0) draw(call, row, best, own.winner);
  }
  round.finish();
}

}  // namespace r4d

R4D_SINGLE_KERNEL(sample_top32)
