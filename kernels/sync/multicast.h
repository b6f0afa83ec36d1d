// Reaches one place in every rank's workspace at once: through NVSwitch (NVLS) if there is one, and
// otherwise in a loop, so that the multimem kernels also run where multimem instructions cannot.
//
// A place is named by this rank's ordinary address of it. `fence` must stand between an access
// here and an ordinary access to the same place, in either order.
#pragma once

#include "core/sum.h"
#include "sync/peers.h"

namespace r4d {

class Multicast {
 public:
  R4D_FN explicit Multicast(const Launch& launch) : launch_(launch) {}

  // The switch adds in an order of its own.
  template <class Type>
  R4D_FN Pack sum(u64 place) const {
#if R4D_HAS_MULTIMEM
    if (launch_.multicast) return multimem_sum<Type::kType>(shared(place));
#endif
    Sum<Type> total;
    each_copy(place, [&](Pack* copy) { total.add(launch_, load_payload(copy)); });
    return total.result(launch_);
  }

  // For payload that a flag will follow.
  R4D_FN void store(u64 place, Pack pack) const {
#if R4D_HAS_MULTIMEM
    if (launch_.multicast) return multimem_store(shared(place), pack);
#endif
    each_copy(place, [&](Pack* copy) { store_payload(copy, pack); });
  }

  // For payload that is polled: each 8-byte half arrives whole.
  R4D_FN void store_halves(u64 place, Pack pack) const {
#if R4D_HAS_MULTIMEM
    if (launch_.multicast) {
      multimem_store(shared(place), bit_cast<Halves>(pack).low);
      return multimem_store(shared(place) + 8, bit_cast<Halves>(pack).high);
    }
#endif
    each_copy(place, [&](Pack* copy) { store_relaxed(copy, pack); });
  }

  R4D_FN void fence() const {
#if R4D_HAS_MULTIMEM
    fence_aliases();
#endif
  }

 private:
  R4D_FN u64 shared(u64 place) const { return launch_.multicast + (place - launch_.control); }

  template <class Visit>
  R4D_FN void each_copy(u64 place, Visit visit) const {
    R4D_ROLLED
    for (u32 rank = 0; rank < launch_.world; ++rank) {
      visit(reinterpret_cast<Pack*>(control_of_rank(launch_, rank) + (place - launch_.control)));
    }
  }

  const Launch& launch_;
};

}  // namespace r4d
