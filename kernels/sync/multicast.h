// Reaches one place in every rank's workspace at once: through NVSwitch (NVLS) if there is one, and
// otherwise in a loop, so that the multimem kernels also run where multimem instructions cannot.
//
// A place is named by this rank's ordinary address of it. To order an access here against an
// ordinary access to the same place, `fence` must stand between them. A word that is polled needs
// no order, and so no fence: both addresses lead to one line of its owner's L2 cache.
//
// A peer that leaves unbinds its memory, and a multimem instruction would then fault. The loop
// still works, since the ordinary mappings keep that memory alive. So a launch that begins after a
// peer has left takes the loop, and then fails like any other. Ranks may differ in which they take.
#pragma once

#include "core/sum.h"
#include "sync/peers.h"

namespace r4d {

class Multicast {
 public:
  // It must follow `pdl_wait`. Without `is_used` it loads nothing.
  R4D_FN explicit Multicast(const Launch& launch, bool is_used = true)
      : launch_(launch),
        uses_switch_(is_used && launch.multicast &&
                     !load_relaxed(&own_control(launch)->multicast_has_ended)) {}

  // The switch adds in an order of its own.
  template <class Type>
  R4D_FN Pack sum(u64 place) const {
#if R4D_HAS_MULTIMEM
    if (uses_switch_) return multimem_sum<Type::kType>(shared(place));
#endif
    Sum<Type> total;
    each_copy<Pack>(place, [&](Pack* copy) { total.add(launch_, load_payload(copy)); });
    return total.result(launch_);
  }

  // For payload that a flag will follow.
  R4D_FN void store(u64 place, Pack pack) const {
#if R4D_HAS_MULTIMEM
    if (uses_switch_) return multimem_store(shared(place), pack);
#endif
    each_copy<Pack>(place, [&](Pack* copy) { store_payload(copy, pack); });
  }

  // For payload that is polled. The word arrives whole.
  R4D_FN void store(u64 place, u64 word) const {
#if R4D_HAS_MULTIMEM
    if (uses_switch_) return multimem_store(shared(place), word);
#endif
    each_copy<u64>(place, [&](u64* copy) { store_relaxed(copy, word); });
  }

  R4D_FN void fence() const {
#if R4D_HAS_MULTIMEM
    fence_aliases();
#endif
  }

 private:
  R4D_FN u64 shared(u64 place) const { return launch_.multicast + (place - launch_.control); }

  template <class T, class Visit>
  R4D_FN void each_copy(u64 place, Visit visit) const {
    R4D_ROLLED
    for (u32 rank = 0; rank < launch_.world; ++rank) {
      visit(reinterpret_cast<T*>(control_of_rank(launch_, rank) + (place - launch_.control)));
    }
  }

  const Launch& launch_;
  const bool uses_switch_;
};

}  // namespace r4d
