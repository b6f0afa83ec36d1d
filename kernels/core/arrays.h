// How a kernel sees the caller's arrays.
//
// In a short call every instruction shows in the time. So the host gives the instances for a fixed
// rank count only arrays that need no bounds or alignment checks: aligned, a whole number of packs,
// not empty, and with fewer than 2^31 packs. Registered arrays of peers are always aligned too.
#pragma once

#include "core/span.h"
#include "core/world.h"

namespace r4d {

class AlignedSpan {
 public:
  R4D_FN AlignedSpan(u64 address, u32) : packs_(reinterpret_cast<Pack*>(address)) {}
  R4D_FN Pack load(u32 i) const { return load_local(packs_ + i); }
  R4D_FN void store(u32 i, Pack pack) const { store_local(packs_ + i, pack); }

 private:
  Pack* packs_;
};

struct AlignedTile {
  R4D_FN Pack* at(u32 i) const { return first + i; }
  R4D_FN u64 address() const { return reinterpret_cast<u64>(first); }
  // A tile of the same length, elsewhere.
  R4D_FN AlignedTile moved_to(u64 address) const {
    return {reinterpret_cast<Pack*>(address), packs};
  }
  Pack* first;
  u32 packs;
};

template <u32 kWorld>
struct Arrays {
  using View = AlignedSpan;
  using Index = u32;
  static R4D_FN u32 packs(u64 bytes) { return bytes / PACK_BYTES; }
  // At most `most` packs, from pack `first` on, of the `bytes` at `array`.
  static R4D_FN AlignedTile tile(u64 array, u64 bytes, u32 first, u32 most) {
    return {reinterpret_cast<Pack*>(array) + first,
            least(packs(bytes) - least(packs(bytes), first), most)};
  }
};

template <>
struct Arrays<kAnyWorld> {
  using View = Span;
  using Index = u64;
  static R4D_FN u64 packs(u64 bytes) { return packs_for(bytes); }
  static R4D_FN Tile tile(u64 array, u64 bytes, u64 first, u32 most) {
    return Tile(array, bytes, first, most);
  }
};

template <u32 kWorld>
using ArrayOf = typename Arrays<kWorld>::View;

// This thread's packs of a message.
template <u32 kWorld>
class ThreadPacks {
 public:
  R4D_FN explicit ThreadPacks(u32 packs) : first(block() * threads() + thread()), end_(packs) {}

  R4D_FN bool is_empty() const { return first >= end_; }

  // Calls `visit(i)` for each.
  template <class Visit>
  R4D_FN void each(Visit visit) const {
    // On a GPU, the host gives an instance for a fixed rank count one thread for each pack.
    if constexpr (kWorld != kAnyWorld && kWarpSize > 1) {
      if (!is_empty()) visit(first);
    } else {
      R4D_ROLLED
      for (u32 i = first; i < end_; i += blocks() * threads()) visit(i);
    }
  }

  const u32 first;

 private:
  const u32 end_;
};

}  // namespace r4d
