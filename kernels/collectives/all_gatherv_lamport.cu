// The Lamport all-gather of shards that differ in length, or that are not contiguous.
// On the wire: W - 1 times its own shard from each rank, in one trip.
#include "collectives/gather_by_lamport.h"
#include "core/instances.h"
#include "core/shards.h"

namespace r4d {

// Equal shards along a later dimension need no more of the launch than a plain all-gather does.
template <u32 kWorld>
R4D_FN void gather_equal_runs(const Launch& launch, u32 run_packs) {
  const auto in_first_shard = [&](u32 i) {
    return i + i / run_packs * (world_of<kWorld>(launch) - 1) * run_packs;
  };
  // One division, beside the first loads, serves all the stores of a thread that has one pack.
  const u32 first = ThreadPacks<kWorld>(0).first, head = in_first_shard(first);
  gather_by_lamport<kWorld, false>(launch, [&](u32 rank, u32 i, Pack pack) {
    const u32 at = (i == first ? head : in_first_shard(i)) + rank * run_packs;
    ArrayOf<kWorld>(launch.output, 0).store(at, pack);
  });
}

template <u32 kWorld>
R4D_FN void all_gatherv_lamport(const Launch& launch) {
  if constexpr (kWorld != kAnyWorld) {
    if (const u32 run_packs = launch.stride >> 32)
      return gather_equal_runs<kWorld>(launch, run_packs);
  }
  const ThreadPacks<kWorld> share(Arrays<kWorld>::packs(launch.bytes));

  pdl_wait();
  // This load and the round's are in flight together: one memory latency before the first send.
  const Pack head = share.is_empty() ? Pack{} : Place<kWorld>(launch, share.first).own().load();
  const auto mine = [&](u32 i, ShardPack<kWorld> own) {
    return i == share.first ? head : own.load();
  };
  Round<kWorld> round(launch);
  Lamport<kWorld> lamport(round);
  share.each([&](u32 i) {
    const ShardPack<kWorld> own = Place<kWorld>(launch, i).own();
    if (own.exists()) lamport.send_to_all(i, mine(i, own));
  });
  round.start(has_large_blocks(launch));

  share.each([&](u32 i) {
    const Place<kWorld> place(launch, i);
    const auto joined = [&](u32 rank) { return place.in(shard_of(launch, rank)); };
    const auto store = [&](u32 rank, Pack pack) { joined(rank).store(pack); };
    store(round.rank(), mine(i, place.own()));
    if (!lamport.receive_if(i, [&](u32 rank) { return joined(rank).exists(); }, store))
      poison_joined(launch, place);
  });
  round.finish();
}

}  // namespace r4d

R4D_COPYING_KERNEL(all_gatherv_lamport)
