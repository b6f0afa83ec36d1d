// Stores one 8-byte word at `output`: the word at `input`, or if that is 0, `tail.words[0]`. With
// it the host reaches a peer's memory by the path that the collectives take. A driver's copy may
// take another path, and HIP queues it on the peer's default stream, behind the peer's kernels.
#include "core/instances.h"

namespace r4d {

R4D_FN void copy_word(const Launch& launch) {
  pdl_wait();
  if (thread() != 0) return;
  const u64* from = reinterpret_cast<const u64*>(launch.input);
  store_relaxed(reinterpret_cast<u64*>(launch.output),
                from ? load_relaxed(from) : launch.tail.words[0]);
  fence();
}

}  // namespace r4d

R4D_SINGLE_KERNEL(copy_word)
