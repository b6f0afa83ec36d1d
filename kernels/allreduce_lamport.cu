// One-shot all-reduce for small messages: send everything to every peer, and sum what arrives.
// On the wire: (W - 1) * bytes from each rank, in one trip.
#include "sync/lamport.h"
#include "variants.h"

namespace r4d {

template <u32 kWorld, class Reducer>
R4D_FN void allreduce_lamport(const Launch& launch) {
  const Span input(launch.input, launch.bytes), output(launch.output, launch.bytes);
  const Share share(launch);

  await_predecessor();
  // This load and the round's are in flight together: one memory latency before the first send.
  const Pack head = share.first < share.end ? input.load(share.first) : Pack{};
  Round<kWorld> round(launch);
  Lamport<kWorld> channel(round);

  Pack mine = head;
  R4D_ROLLED
  for (u32 i = share.first; i < share.end; i += share.step) {
    const Pack next = i + share.step < share.end ? input.load(i + share.step) : Pack{};
    channel.send_to_all(i, mine);
    mine = next;
  }
  round.advance();

  R4D_ROLLED
  for (u32 i = share.first; i < share.end; i += share.step) {
    output.store(i, channel.template reduce<Reducer>(i, i == share.first ? head : input.load(i)));
  }
  round.finish();
}

}  // namespace r4d

R4D_REDUCING_KERNEL(allreduce_lamport)
