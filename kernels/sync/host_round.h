// A round of the two host protocols, for a workspace in host memory. There every access crosses
// PCIe, a read takes over a microsecond, and reads of one cache line wait for each other.
//
// So a rank writes its data once, to its own send buffer, and all its peers read it there. Threads
// with payload make no read over the link before they send, and each warp polls lines of its own.
//
// Launch numbers. A rank counts the launches of these protocols from 1, in 64 bits. All ranks make
// the same calls, so all have the same count. Launch m uses copy `m % 8` of the segments, and copy
// `m % 4` of the scratch.
//
// Call headers. Every segment that a launch uses has a copy of the call header, so a reader finds
// one beside the data that it polls. The ordinary headers are sent too, for fault.h.
//
// Reuse. Readers never write to a send buffer, so its owner clears it. Launch m clears the segments
// of launch m - 4. Besides the order of a stream, that relies only on releases and acquires:
//   1. In launch m, one thread stores m in its rank's `started`, with a release. That releases all
//      the reads and clears of the rank's earlier launches.
//   2. Launch m does not end until it has acquired `started >= m - 2` from every peer.
//   3. So the start of launch m happens after the end of every peer's launch m - 4.
//   4. That launch was the last to read the segments that launch m clears, and the scratch that it
//      writes. It also cleared the segments that launch m polls, so a poll sees no older data.
// The lag keeps the fence, and the wait for it, out of the time that the payload takes.
//
// Other protocols. Step 3 of round.h needs a release and an acquire in the round that follows one
// of those protocols. So their rounds set `follows_other_protocol`, and a launch m that finds it
// set acquires `started >= m`. That launch clears it.
//
// Faults. A launch learns of an earlier fault from its rank's device memory. One thread also reads
// the abort flag, while the payload is under way. A fault that only a peer knew of thus fails the
// call, but may leave right results in its output in place of poison.
#pragma once

#include "core/span.h"
#include "sync/host_buffers.h"
#include "sync/round.h"

namespace r4d {

class HostRound : public Round<kAnyWorld> {
 public:
  // It must follow `pdl_wait`.
  R4D_FN explicit HostRound(const Launch& launch)
      : Round(launch, load_at_start(&local_state(launch)->fault) |
                          load_at_start(&local_state(launch)->has_aborted)),
        own(SendBuffer::own(launch)),
        number(load_local(state()->launches + block()) + 1),
        follows_other_(is_last_block() ? load_local(&state()->follows_other_protocol) : 0) {}

  // Says how many segments this launch may write to. Every thread must call it once.
  R4D_FN void reserve(u32 segments) const {
    if ((block() == 0) & (thread() == 0))
      store_local(state()->segments + number % HOST_SEGMENT_COPIES, segments);
  }

  // Every thread must call it once, before its first wait. A kernel's first sends may come before
  // it. It takes the last 64 threads of the last block some microseconds.
  R4D_FN void start(bool = false) {
    announce();
    if (!failed()) clear(number + HOST_SEGMENT_COPIES / 2);
    sync_block();
    count_call();
    R4D_ROLLED
    for (u32 i = block() + thread() * blocks(); i < MAX_BLOCKS; i += threads() * blocks())
      store_local(state()->launches + i, number);
    if (is_last_block() & !failed()) order_launches();
  }

  // Writes the call header to one of this launch's segments.
  R4D_FN void sign(u32 segment) const {
    store_relaxed(&own.segment(segment, number)->header, header_of(launch, call()));
  }

  const SendBuffer own;
  // The launch's number.
  const u64 number;

 private:
  R4D_FN HostState* state() const { return &local_state(launch)->host; }
  static R4D_FN bool is_last_block() { return block() + 1 == blocks(); }

  R4D_FN void clear(u32 turn) const {
    const u32 segments = load_local(state()->segments + turn % HOST_SEGMENT_COPIES);
    R4D_ROLLED
    for (u32 i = block() * threads() + thread(); i < segments * u32{HOST_SEGMENT_PACKS};
         i += blocks() * threads()) {
      HostSegment* segment = own.segment(i / HOST_SEGMENT_PACKS, turn);
      store_relaxed(payload_in(segment, i), Pack{});
      if (i % HOST_SEGMENT_PACKS == 0)
        store_relaxed(reinterpret_cast<Pack*>(&segment->header), Pack{});
    }
  }

  // Steps 1 and 2 of "Reuse", in two warps if there are two. The release comes first, since a
  // peer's acquire may be waiting for it.
  R4D_FN void order_launches() {
    const u32 from_end = threads() - 1 - thread();
    if (from_end == least(kWarpSize, threads() - 1)) {
      store_local(&state()->follows_other_protocol, 0u);
      fence_and_store(own.started(), number);
    }
    const u64 abort_flag = from_end == 0 ? load_abort_flag() : 0;
    const u64 needed = follows_other_ ? number : number - least<u64>(number, 2);
    r4d::split_peers<kAnyWorld>(launch, from_end, [&](u32 index) {
      const u64* started = SendBuffer::of_peer(launch, index).started();
      wait_on(index, started, 1, needed, [&] { return poll_flag(started) >= needed; });
      acquire_polled();
    });
    fail_if_set(abort_flag);
  }

  const u32 follows_other_;
};

}  // namespace r4d
