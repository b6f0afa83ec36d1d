// The slow side of waiting: the deadline, aborts, peers that have left, and reporting a fault.
#pragma once

#include "platform/platform.h"

namespace r4d {

template <class Box>
R4D_FN Control* control_of(const Box& box) {
  return reinterpret_cast<Control*>(box.control);
}

// A rank receives from each peer in a lane of its own, numbered in rank order. With two ranks the
// lane is 0 in both directions, so both may call themselves rank 0.
R4D_FN u32 lane_of(u32 sender, u32 receiver) { return sender - (sender > receiver); }
R4D_FN u32 sender_of(u32 lane, u32 receiver) { return lane + (lane >= receiver); }

// The address of any rank's `Control`, this rank's included.
R4D_FN u64 control_at(const Launch& launch, u32 rank) {
  return rank == launch.rank ? launch.control
                             : launch.neighbours[lane_of(rank, launch.rank)].control;
}

R4D_FN void notify_peers(const Launch& launch, Fault fault) {
  const bool is_timeout = fault.kind == FAULT_TIMEOUT || fault.kind == FAULT_LEFT_BEHIND;
  if (!fault.relayed_from) fault.relayed_from = launch.rank + 1;
  R4D_ROLLED
  for (u32 lane = 0; lane < launch.world - 1; ++lane) {
    const u32 peer = sender_of(lane, launch.rank);
    if (is_timeout) fault.kind = fault.awaited == peer ? FAULT_LEFT_BEHIND : FAULT_TIMEOUT;
    store_relaxed(&control_of(launch.neighbours[lane])->notice, bit_cast<u64>(fault));
  }
}

// Makes `fault` this rank's sticky error unless it has one, and tells the host and the peers.
R4D_COLD_FN void raise(const Launch& launch, Fault fault) {
  if (!claim(&control_of(launch)->fault, bit_cast<u64>(fault))) return;
  store_relaxed(&reinterpret_cast<Watch*>(launch.watch)->fault, bit_cast<u64>(fault));
  if (!fault.relayed_from) notify_peers(launch, fault);
}

// Whether a greeting is that of call number `call`, whatever its signature.
R4D_FN bool is_of_call(u64 greeting, u32 call) {
  return greeting && (greeting - call) % (1 << GREETING_CALL_BITS) == 0;
}

// The `Fault` for which a wait for rank `awaited` that began `waited_ns` ago must end, or 0.
R4D_COLD_FN u64 reason_to_give_up(const Launch& launch, u32 call, u32 awaited, u64 waited_ns) {
  const Control* control = control_of(launch);
  const Watch* watch = reinterpret_cast<const Watch*>(launch.watch);
#if R4D_RUNS_ON_CALLER
  while_waiting(watch, waited_ns);
#endif
  const auto found = [&](u8 kind, u32 peer) {
    return bit_cast<u64>(Fault{kind, launch.algorithm, u8(peer), 0, call});
  };
  if (const u64 fault = load_relaxed(&control->fault)) return fault;
  R4D_ROLLED
  for (u32 lane = launch.world - 1; lane-- > 0;) {
    const u64 greeting = load_relaxed(&control->greetings[call % 2][lane]);
    if (is_of_call(greeting, call) && (greeting ^ launch.signature) >> GREETING_CALL_BITS)
      return found(FAULT_MISMATCH, sender_of(lane, launch.rank));
  }
  if (const u64 notice = load_relaxed(&control->notice)) return notice;
  if (load_relaxed(&watch->abort)) return found(FAULT_ABORTED, awaited);
  return waited_ns >= load_relaxed(&watch->timeout_ns) ? found(FAULT_TIMEOUT, awaited) : 0;
}

// A wait has no register to spare. So it keeps what it last saw of `Watch::events` in these low
// bits of a time stamp: a 1, then 4 bits of the interrupt count, then how many peers had left.
constexpr u32 kSeenBits = 0x3ff, kHasSeen = 0x200, kInterruptBits = 0x1e0, kDepartureBits = 0x1f;

// Whether an interrupt or a peer's departure ends a wait for rank `awaited`. Gives the `Fault`; or
// else zero in the low half, and in the high half `stamp` with its `kSeenBits` renewed.
//
// A peer that has left may simply have finished first. But all that it sent had arrived by the last
// review, if it had left before that. So it did not finish if a look has lacked its data since, or
// if its greeting is missing. A peer that died or failed also ends the wait while any other peer
// has yet to begin the call, since that one might never come.
R4D_COLD_FN u64 review_events(const Launch& launch, u32 call, u32 awaited, u32 stamp) {
  const Watch* watch = reinterpret_cast<const Watch*>(launch.watch);
  const u32 events = load_acquire(&watch->events);
  u32 seen = kHasSeen | (events / ONE_INTERRUPT << 5 & kInterruptBits), kind = 0;
  R4D_ROLLED
  for (u32 left = events % ONE_INTERRUPT; left; left &= left - 1) ++seen;
  if ((seen & kDepartureBits) && !((seen ^ stamp) & kDepartureBits)) {
    if (events >> awaited & 1) kind = FAULT_DEPARTED;
    const u32 needed = events % ONE_INTERRUPT & ~u32(load_relaxed(&watch->closed)) ? ~0u : events;
    R4D_ROLLED
    for (u32 lane = launch.world - 1; lane-- > 0;) {
      if ((needed >> sender_of(lane, launch.rank) & 1) &&
          !is_of_call(load_relaxed(&control_of(launch)->greetings[call % 2][lane]), call))
        kind = FAULT_DEPARTED;
    }
    R4D_ROLLED
    while (!(events >> awaited & 1)) awaited = (awaited + 1) % MAX_RANKS;
  }
  if ((stamp & kHasSeen) && ((seen ^ stamp) & kInterruptBits)) kind = FAULT_INTERRUPTED;
  return kind ? bit_cast<u64>(Fault{u8(kind), launch.algorithm, u8(awaited), 0, call})
              : u64{(stamp & ~kSeenBits) | seen} << 32;
}

}  // namespace r4d
