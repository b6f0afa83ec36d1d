// The bounded wait. No kernel waits in any other way.
#pragma once

#include "sync/fault.h"

namespace r4d {

// What `find_missing` returns when every peer's data has arrived.
constexpr u32 kNobody = ~0u;

// Repeats `poll` until it is true. Every `kPollsPerCheck` polls it also calls `find_missing`, which
// may be slower and more thorough, and which returns a rank whose data is missing, or `kNobody`.
// The result is false after a fault.
template <class Poll, class FindMissing>
R4D_FN bool wait_for(const Launch& launch, u32 call, Poll poll, FindMissing find_missing) {
  // The status words are in host memory, across the bus. They are read only this often, so that a
  // peer which is only a little late costs no such read.
  constexpr u32 kCheckIntervalNs = 1'000'000;
  u64 start = 0;
  // The time of the last check, with what `check_events` saw then in the low bits.
  u32 stamp = 0;
  R4D_ROLLED
  for (u32 polls = 1;; ++polls) {
    if (poll()) return true;
    relax(polls);
    if (polls % kPollsPerCheck) continue;
    const u32 awaited = find_missing();
    if (awaited == kNobody) return true;
    const u64 now = clock_ns();
    if (!start || now < start) start = now, stamp = now & ~kSeenBits;
    if (u32(now) - (stamp & ~kSeenBits) < kCheckIntervalNs) continue;
    stamp = (now & ~kSeenBits) | (stamp & kSeenBits);
    stamp = check_wait(launch, call, awaited, now - start, stamp);
    if (!stamp) return false;
  }
}

}  // namespace r4d
