// The application's side of the bare API.
#pragma once

#include "rank.h"

constexpr size_t kMaxBytes = 8 << 20;

// Zeroed memory on every rank, at this rank's addresses. It lasts until the process ends.
inline std::vector<void*> share(const Rank& me, size_t bytes) {
  struct Handle {
    uint64_t length = R4D_AR_HANDLE_MAX_BYTES;
    char bytes[R4D_AR_HANDLE_MAX_BYTES];
  } mine;
  std::vector<void*> pointers(me.world);
  R4D(r4d_ar_ipc_alloc(bytes, 1, &pointers[me.rank], mine.bytes, &mine.length));
  const std::vector<Handle> all = me.exchange(mine);
  for (int r = 0; r < me.world; ++r) {
    if (r != me.rank) R4D(r4d_ar_ipc_open(all[r].bytes, all[r].length, &pointers[r]));
  }
  return pointers;
}

struct BareBuffers {
  explicit BareBuffers(const Rank& me)
      : me(me),
        scratch(share(me, (me.world - 1) * 2 * kMaxBytes)),
        flags(share(me, (me.world - 1) * R4D_AR_MAX_BLOCKS * 4)),
        seq(me.allocate(R4D_AR_MAX_BLOCKS * 4)) {}

  void all_reduce(const void* in, void* out, size_t numel, int dtype, int blocks) const {
    const int own = me.rank, lo = own == 0 ? 1 : 0, hi = own == 2 ? 1 : 2;
    if (me.world == 2) {
      R4D(r4d_ar_oneshot_2rank_exact(scratch[lo], scratch[own], flags[lo], flags[own], seq,
                                     kMaxBytes / 16, in, out, numel, dtype, me.stream, blocks, 1024,
                                     3, 0));
    } else {
      R4D(r4d_ar_oneshot_3rank_exact(scratch[own], scratch[lo], scratch[hi], flags[own], flags[lo],
                                     flags[hi], seq, kMaxBytes / 16, own, in, out, numel, dtype,
                                     me.stream, blocks, 1024, 3, 0));
    }
  }

  void compressed(const void* in, void* out, size_t numel) const {
    const int own = me.rank, peer = 1 - own;
    R4D(r4d_ar_oneshot_2rank_wht6(scratch[peer], scratch[own], flags[peer], flags[own], seq,
                                  nullptr, kMaxBytes, kMaxBytes / 2, in, out, numel, R4D_DTYPE_BF16,
                                  me.stream, 48, 1024, 3, 0));
  }

  const Rank& me;
  const std::vector<void*> scratch, flags;
  void* const seq;
};
