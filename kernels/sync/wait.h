// The bounded wait. No kernel waits in any other way.
#pragma once

#include "sync/fault.h"

namespace r4d {

// What a look returns when it lacks nothing.
constexpr u32 kNobody = ~0u;

// Repeats `glance` until it is true. Now and then it calls `look`, which may be slower and more
// thorough, and returns a rank that it still lacks or `kNobody`. False after a fault.
template <class Glance, class Look>
R4D_FN bool wait_for(const Launch& launch, u32 call, Glance glance, Look look) {
  // The host's words are across the bus, so a rank that is only a little late costs no such read.
  constexpr u32 kQuietNs = 1'000'000;
  u64 start = 0;
  // The time of the last review, and what that saw.
  u32 stamp = 0;
  R4D_ROLLED
  for (u32 polls = 1;; ++polls) {
    if (glance()) return true;
    relax(polls);
    if (polls % kPollsPerLook) continue;
    const u32 awaited = look();
    if (awaited == kNobody) return true;
    const u64 now = clock_ns();
    if (!start || now < start) start = now, stamp = now & ~kSeenBits;
    if (u32(now) - (stamp & ~kSeenBits) < kQuietNs) continue;
    stamp = (now & ~kSeenBits) | (stamp & kSeenBits);
    u64 review = reason_to_give_up(launch, call, awaited, now - start);
    if (!review) review = review_events(launch, call, awaited, stamp);
    if (u32(review)) {
      raise(launch, bit_cast<Fault>(review));
      return false;
    }
    stamp = review >> 32;
  }
}

}  // namespace r4d
