// A caller's array, of any length and alignment, seen as packs.
#pragma once

#include "platform/platform.h"

namespace r4d {

template <class T>
R4D_FN T least(T a, T b) {
  return a < b ? a : b;
}

// Stands in for a result that a failed wait could not produce. It is NaN in every float type.
R4D_FN Pack poison() { return {{~0u, ~0u, ~0u, ~0u}}; }

// The packs that carry `bytes`. An empty message has one too, so that its ranks still synchronise.
R4D_FN u64 packs_for(u64 bytes) { return bytes ? (bytes + PACK_BYTES - 1) / PACK_BYTES : 1; }

R4D_FN u32 bytes_in_pack(u32 length, u32 i) {
  return least<u32>(length - least<u32>(length, i * PACK_BYTES), PACK_BYTES);
}

// Pack `i` of the `length` bytes at `start`, whatever their alignment.
R4D_OUTLINED_FN Pack load_unaligned(const u8* start, u32 length, u32 i) {
  const u8* from = start + i * PACK_BYTES;
  const u32 bytes = bytes_in_pack(length, i);
  if (bytes == PACK_BYTES && reinterpret_cast<uintptr_t>(from) % 4 == 0) {
    const u32* word = reinterpret_cast<const u32*>(from);
    return {{load_local(word), load_local(word + 1), load_local(word + 2), load_local(word + 3)}};
  }
  Pack pack{};
  R4D_UNROLL
  for (u32 k = 0; k < PACK_BYTES; ++k) {
    if (k < bytes) pack.word[k / 4] |= u32{load_local(from + k)} << k % 4 * 8;
  }
  return pack;
}

R4D_OUTLINED_FN void store_unaligned(u8* start, u32 length, u32 i, Pack pack) {
  u8* to = start + i * PACK_BYTES;
  const u32 bytes = bytes_in_pack(length, i);
  if (bytes == PACK_BYTES && reinterpret_cast<uintptr_t>(to) % 4 == 0) {
    R4D_UNROLL
    for (u32 k = 0; k < 4; ++k) store_local(reinterpret_cast<u32*>(to) + k, pack.word[k]);
    return;
  }
  R4D_UNROLL
  for (u32 k = 0; k < PACK_BYTES; ++k) {
    if (k < bytes) store_local(to + k, u8(pack.word[k / 4] >> k % 4 * 8));
  }
}

// The index of a pack that is known to be aligned and complete, so its access needs no check.
struct Aligned {
  u32 index;
  R4D_FN operator u32() const { return index; }
};

// Up to 4 GiB of an array. Bytes past its end read as zero, and are never written. If `kIsShared`,
// the previous or the next access to the bytes may be a peer's, with a release and an acquire
// between.
template <bool kIsShared>
class SpanOf {
 public:
  // At most `packs` packs, from pack `first` on, of the `bytes` at `address`.
  R4D_FN SpanOf(u64 address, u64 bytes, u64 first, u32 packs)
      : SpanOf(address + first * PACK_BYTES,
               least(bytes - least(bytes, first * PACK_BYTES), packs * PACK_BYTES)) {}
  R4D_FN SpanOf(u64 address, u32 bytes) : start_(reinterpret_cast<u8*>(address)), bytes_(bytes) {}

  SpanOf() = default;

  R4D_FN u8* start() const { return start_; }
  R4D_FN u64 address() const { return reinterpret_cast<u64>(start_); }
  R4D_FN SpanOf moved_to(u64 address) const { return SpanOf(address, bytes_); }
  R4D_FN u32 bytes() const { return bytes_; }
  R4D_FN u32 packs() const { return (bytes_ + u32{PACK_BYTES - 1}) / u32{PACK_BYTES}; }
  R4D_FN bool is_aligned() const { return reinterpret_cast<uintptr_t>(start_) % PACK_BYTES == 0; }
  // How many packs, from the first, may be accessed as `Aligned`.
  R4D_FN u32 aligned_packs() const { return is_aligned() ? bytes_ / u32{PACK_BYTES} : 0; }

  R4D_FN Pack load(Aligned i) const { return kIsShared ? load_payload(at(i)) : load_local(at(i)); }
  R4D_FN Pack load(u32 i) const {
    return !kIsShared && i < aligned_packs() ? load(Aligned{i}) : load_unaligned(start_, bytes_, i);
  }

  R4D_FN void store(Aligned i, Pack pack) const {
    kIsShared ? store_payload(at(i), pack) : store_local(at(i), pack);
  }
  R4D_FN void store(u32 i, Pack pack) const {
    !kIsShared&& i < aligned_packs() ? store(Aligned{i}, pack)
                                     : store_unaligned(start_, bytes_, i, pack);
  }

 private:
  R4D_FN Pack* at(Aligned i) const { return reinterpret_cast<Pack*>(start_) + i.index; }

  u8* start_;
  u32 bytes_;
};

using Span = SpanOf<false>;
using Tile = SpanOf<true>;

}  // namespace r4d
