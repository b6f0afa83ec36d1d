// One short chunk of a broadcast, which the root sends to every peer.
// On the wire: (W - 1) * bytes from the root, in one trip.
//
// If some rank has a progress callback, each peer then acknowledges the chunk to all, in a second
// trip. When the kernel ends on any rank, the chunk has then reached them all.
//
// A block takes whole tiles. The acknowledgement of tile n is pack n from its rank, whose Lamport
// buffers are otherwise unused. No block waits for one before it has sent all of its own.
#include "core/arrays.h"
#include "core/instances.h"
#include "sync/lamport.h"

namespace r4d {

template <u32 kWorld>
R4D_FN void broadcast_lamport(const Launch& launch) {
  constexpr u32 kTilePacks = BROADCAST_TILE_WARPS * kWarpSize;
  const ArrayOf<kWorld> array(launch.output, launch.bytes);
  const u32 packs = Arrays<kWorld>::packs(launch.bytes);
  const bool is_root = launch.rank == launch.root;
  const auto each_tile = [&](auto visit) {
    R4D_ROLLED
    for (u32 tile = block(); tile * kTilePacks < packs; tile += blocks()) visit(tile);
  };
  const auto each_pack = [&](auto visit) {
    each_tile([&](u32 tile) {
      const u32 end = least(packs, (tile + 1) * kTilePacks);
      R4D_ROLLED
      for (u32 i = tile * kTilePacks + thread(); i < end; i += threads()) visit(i);
    });
  };

  pdl_wait();
  // This load and the round's are in flight together: one memory latency before the first send.
  const u32 first = block() * kTilePacks + thread();
  const Pack head = is_root && first < packs ? array.load(first) : Pack{};
  const bool has_callbacks = any_rank_has_callback(launch);
  Round<kWorld> round(launch);
  Lamport<kWorld> lamport(round);
  if (is_root) each_pack([&](u32 i) { lamport.send_to_all(i, i == first ? head : array.load(i)); });
  round.start();
  const u32 root = round.peer(launch.root).index;
  if (!is_root) each_pack([&](u32 i) { array.store(i, lamport.receive_from(root, i)); });
  // The root may have nothing to receive, but every round must wait for the headers.
  if (is_root && Round<kWorld>::kHasFewPeers) {
    round.await_headers();
  } else {
    round.block_failed();
  }

  // A fault from here on poisons nothing, since another rank may already have reported the chunk as
  // complete.
  if (!is_root || !has_callbacks) pdl_trigger();
  if (!has_callbacks) return round.finish();
  round.split_peers([&](u32 index) {
    if (!is_root) each_tile([&](u32 tile) { lamport.send_to(index, tile, Pack{}); });
  });
  round.split_peers([&](u32 index) {
    if (is_root || index != root) each_tile([&](u32 tile) { lamport.receive_from(index, tile); });
    pdl_trigger();
  });
  round.finish();
}

}  // namespace r4d

R4D_COPYING_KERNEL(broadcast_lamport)
