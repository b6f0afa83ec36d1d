// Reduce-scatter for small messages: send each peer its shard, and sum what arrives.
// On the wire: W - 1 shards from each rank, in one trip.
#include "sync/lamport.h"
#include "variants.h"

namespace r4d {

template <u32 kWorld, class Reducer>
R4D_FN void reduce_scatter_lamport(const Launch& launch) {
  const auto shard = [&](u32 rank) {
    return Span(launch.input + rank * launch.stride, launch.bytes);
  };
  const Span output(launch.output, launch.bytes);
  const Share share(launch);

  await_predecessor();
  Round<kWorld> round(launch);
  Lamport<kWorld> channel(round);

  R4D_ROLLED
  for (u32 i = share.first; i < share.end; i += share.step) {
    R4D_ROLLED
    for (u32 first = 0; first < round.peers(); first += Lamport<kWorld>::kBatch) {
      Pack got[Lamport<kWorld>::kBatch];
      channel.each_lane(first,
                        [&](u32 k, u32 lane) { got[k] = shard(round.peer_in(lane)).load(i); });
      channel.each_lane(first,
                        [&](u32 k, u32 lane) { channel.send(round.peer_in(lane), i, got[k]); });
    }
  }
  round.advance();

  R4D_ROLLED
  for (u32 i = share.first; i < share.end; i += share.step) {
    output.store(i, channel.template reduce<Reducer>(i, shard(round.rank()).load(i)));
  }
  round.finish();
}

}  // namespace r4d

R4D_REDUCING_KERNEL(reduce_scatter_lamport)
