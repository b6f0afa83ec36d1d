// The Lamport all-gather by multicast. On the wire: one shard from each rank and W to it, in one
// trip.
#include "collectives/gather_by_lamport.h"
#include "core/instances.h"

namespace r4d {

R4D_FN void all_gather_lamport_multimem(const Launch& launch) {
  gather_by_lamport<kAnyWorld, true>(launch);
}

}  // namespace r4d

R4D_NOT_FOR_AMD
R4D_SINGLE_KERNEL(all_gather_lamport_multimem)
