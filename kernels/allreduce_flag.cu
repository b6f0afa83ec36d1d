// One-shot all-reduce for large messages: tile by tile, send to every peer, meet, and sum.
// On the wire: (W - 1) * bytes from each rank. Each step waits for its writes, then sends a flag.
#include "span.h"
#include "sync/flag.h"
#include "variants.h"

namespace r4d {

template <u32 kWorld, class Reducer>
R4D_FN void allreduce_flag(const Launch& launch) {
  await_predecessor();
  Round<kWorld> round(launch);
  const u64 packs = packs_for(launch.bytes), stride = u64{launch.slices} * launch.tile_packs;

  for (u32 slice = block(); slice < launch.slices; slice += blocks()) {
    Flags<kWorld> channel(round, slice);
    for (u64 first = u64{slice} * launch.tile_packs; first < packs; first += stride) {
      const Span input(launch.input, launch.bytes, first, launch.tile_packs);
      const Span output(launch.output, launch.bytes, first, launch.tile_packs);

      if (!round.failed()) {
        sweep<4>(
            input.packs(), input.whole(), [&](auto i) { return input.load(i); },
            [&](u32 i, Pack pack) {
              round.each_peer([&](u32 peer) { store_payload(channel.outgoing(peer) + i, pack); });
            });
      }
      if (!channel.meet()) {
        fill_with_poison(output);
        continue;
      }
      sweep<kWorld == 2 ? 4 : 2>(
          input.packs(), least(input.whole(), output.whole()),
          [&](auto i) {
            Reducer total;
            R4D_UNROLL
            for (u32 rank = 0; rank < kWorld; ++rank) {
              total.add(rank == round.rank() ? input.load(i)
                                             : load_payload(channel.incoming(rank) + u32{i}));
            }
            return total.result();
          },
          [&](auto i, Pack pack) { output.store(i, pack); });
    }
  }
  round.advance();
}

}  // namespace r4d

R4D_REDUCING_KERNEL(allreduce_flag)
