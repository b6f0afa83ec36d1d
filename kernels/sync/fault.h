// The slow side of waiting: the deadline, the abort word, and reporting a fault.
#pragma once

#include "platform/platform.h"

namespace r4d {

R4D_FN Control* control_of(const Inbox& inbox) { return reinterpret_cast<Control*>(inbox.control); }

// A rank receives from each peer in a lane of its own, numbered in rank order. With two ranks the
// lane is 0 in both directions, so both may call themselves rank 0.
R4D_FN u32 lane_of(u32 sender, u32 receiver) { return sender - (sender > receiver); }

R4D_FN void notify_peers(const Launch& launch, Fault fault) {
  const bool is_timeout = fault.kind == FAULT_TIMEOUT || fault.kind == FAULT_LEFT_BEHIND;
  if (!fault.relayed_from) fault.relayed_from = launch.rank + 1;
  R4D_ROLLED
  for (u32 peer = 0; peer < launch.world; ++peer) {
    if (peer == launch.rank) continue;
    if (is_timeout) fault.kind = fault.awaited == peer ? FAULT_LEFT_BEHIND : FAULT_TIMEOUT;
    store_relaxed(&control_of(launch.inboxes[peer])->notice, bit_cast<u64>(fault));
  }
}

// Makes `fault` this rank's sticky error unless it has one, and tells the host and the peers.
R4D_COLD_FN void raise(const Launch& launch, Fault fault) {
  if (!claim(&control_of(launch.own)->fault, bit_cast<u64>(fault))) return;
  store_relaxed(&reinterpret_cast<Watch*>(launch.watch)->fault, bit_cast<u64>(fault));
  if (!fault.relayed_from) notify_peers(launch, fault);
}

// Whether a wait for rank `awaited` that began `waited_ns` ago must end. If so, the fault is
// raised.
R4D_COLD_FN bool must_give_up(const Launch& launch, u32 call, u32 awaited, u64 waited_ns) {
  const Control* control = control_of(launch.own);
  const Watch* watch = reinterpret_cast<const Watch*>(launch.watch);
  if (load_relaxed(&control->fault)) return true;

  Fault fault{0, launch.algorithm, u8(awaited), 0, call};
  R4D_ROLLED
  for (u32 peer = 0; peer < launch.world; ++peer) {
    if (peer == launch.rank) continue;
    const u64 greeting = load_relaxed(&control->greetings[call % 2][lane_of(peer, launch.rank)]);
    const bool is_current = greeting && (greeting - call) % (1 << GREETING_CALL_BITS) == 0;
    if (is_current && (greeting ^ launch.signature) >> GREETING_CALL_BITS) {
      fault.kind = FAULT_MISMATCH;
      fault.awaited = peer;
    }
  }
  if (!fault.kind) {
    if (const u64 notice = load_relaxed(&control->notice)) {
      fault = bit_cast<Fault>(notice);
    } else if (load_relaxed(&watch->abort)) {
      fault.kind = FAULT_ABORTED;
    } else if (waited_ns >= load_relaxed(&watch->timeout_ns)) {
      fault.kind = FAULT_TIMEOUT;
    } else {
      return false;
    }
  }
  raise(launch, fault);
  return true;
}

}  // namespace r4d
