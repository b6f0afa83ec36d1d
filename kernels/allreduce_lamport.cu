// One-shot all-reduce for small messages: send everything to every peer, and sum what arrives.
// On the wire: (W - 1) * bytes from each rank, in one trip.
#include "span.h"
#include "sync/lamport.h"
#include "variants.h"

namespace r4d {

template <u32 kWorld, class Reducer>
R4D_FN void allreduce_lamport(const Launch& launch) {
  const Span input(launch.input, launch.bytes), output(launch.output, launch.bytes);
  const u32 packs = packs_for(launch.bytes);
  const u32 first = block() * threads() + thread(), stride = blocks() * threads();

  await_predecessor();
  if (launch.tile_packs == 1) admit_successor();  // TUNE
  // This load and the round's are in flight together: one memory latency before the first send.
  const Pack head = first < packs ? input.load(first) : Pack{};
  Round<kWorld> round(launch);
  Lamport<kWorld> channel(round);

  Pack mine = head;
  R4D_ROLLED
  for (u32 i = first; i < packs; i += stride) {
    const Pack next = i + stride < packs ? input.load(i + stride) : Pack{};
    channel.send_to_all(i, mine);
    mine = next;
  }
  round.advance();
  if (launch.tile_packs == 2) admit_successor();  // TUNE

  R4D_ROLLED
  for (u32 i = first; i < packs; i += stride) {
    Reducer total;
    mine = i == first ? head : input.load(i);
    const bool arrived = channel.receive(i, mine, [&](Pack pack) { total.add(pack); });
    // Any sooner, and waiting successors could fill a GPU on which a peer has yet to start.
    if (launch.tile_packs == 3) admit_successor();  // TUNE
    output.store(i, arrived ? total.result() : poison());
  }
}

}  // namespace r4d

R4D_REDUCING_KERNEL(allreduce_lamport)
