// One chunk of a broadcast. The root writes registered outputs, or else goes through the scratch,
// where each barrier is also the receivers' acknowledgement of the step before. On the wire: (W -
// 1) * bytes from the root.
#include "core/instances.h"
#include "sync/channels.h"

namespace r4d {

R4D_FN void broadcast_chunked(const Launch& launch) {
  const bool is_root = launch.rank == launch.root;
  // A fault leaves the root's data as it is.
  for_each_channel<kAnyWorld, 1>(launch, 1, !is_root, [&](Channel<kAnyWorld, 1>& channel) {
    const bool has_callbacks = any_rank_has_callback(launch);
    for (u32 step = 0; channel.has(step); ++step) {
      const Tile own = channel.tile(launch.output, step);
      if (is_root)
        channel.copy(own, channel.peers([&](Peer peer) { return channel.target(peer, own); }));
      if (channel.writes_remotely()) continue;
      if (!channel.barrier()) return false;
      if (!is_root) channel.copy(channel.incoming(channel.round.peer(launch.root), own), only(own));
    }
    if (channel.writes_remotely() && !channel.barrier()) return false;
    // A progress callback needs the chunk to have reached every rank. A fault in this last barrier
    // poisons nothing, since another rank may already have reported the chunk as complete.
    if (has_callbacks) channel.barrier();
    return true;
  });
}

}  // namespace r4d

R4D_SINGLE_KERNEL(broadcast_chunked)
