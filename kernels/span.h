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

// The packs that carry `bytes`. An empty message has one too, so that its ranks still meet.
R4D_FN u64 packs_for(u64 bytes) { return bytes ? (bytes + PACK_BYTES - 1) / PACK_BYTES : 1; }

R4D_COLD_FN Pack load_ragged(const u8* from, u32 bytes) {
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

R4D_COLD_FN void store_ragged(u8* to, u32 bytes, Pack pack) {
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

// The index of a pack that is known to be aligned and complete, so its access needs no test.
struct Whole {
  u32 index;
  R4D_FN operator u32() const { return index; }
};

// Up to 4 GiB of an array. Bytes past its end read as zero, and are never written.
class Span {
 public:
  // At most `packs` packs, from pack `first` on, of the `bytes` at `address`.
  R4D_FN Span(u64 address, u64 bytes, u64 first, u32 packs)
      : Span(address + first * PACK_BYTES,
             least(bytes - least(bytes, first * PACK_BYTES), packs * PACK_BYTES)) {}
  R4D_FN Span(u64 address, u32 bytes) : start_(reinterpret_cast<u8*>(address)), bytes_(bytes) {}

  R4D_FN u32 packs() const { return (bytes_ + u32{PACK_BYTES - 1}) / u32{PACK_BYTES}; }
  // How many packs, from the first, may be accessed as `Whole`.
  R4D_FN u32 whole() const {
    return reinterpret_cast<uintptr_t>(start_) % PACK_BYTES ? 0 : bytes_ / u32{PACK_BYTES};
  }

  R4D_FN Pack load(Whole i) const { return load_local(reinterpret_cast<Pack*>(start_) + i.index); }
  R4D_FN Pack load(u32 i) const {
    return i < whole() ? load(Whole{i}) : load_ragged(start_ + i * PACK_BYTES, bytes_in(i));
  }

  R4D_FN void store(Whole i, Pack pack) const {
    store_local(reinterpret_cast<Pack*>(start_) + i.index, pack);
  }
  R4D_FN void store(u32 i, Pack pack) const {
    i < whole() ? store(Whole{i}, pack) : store_ragged(start_ + i * PACK_BYTES, bytes_in(i), pack);
  }

 private:
  R4D_FN u32 bytes_in(u32 i) const { return least<u32>(bytes_ - i * PACK_BYTES, PACK_BYTES); }

  u8* start_;
  u32 bytes_;
};

// The block calls `put(i, get(i))` for every i below `packs`. Below `whole`, i is a `Whole` and a
// thread has `kInFlight` gets under way at once. Pack i always goes to thread i % threads().
template <u32 kInFlight, class Get, class Put>
R4D_FN void sweep(u32 packs, u32 whole, Get get, Put put) {
  u32 i = thread();
  R4D_ROLLED
  for (; i + (kInFlight - 1) * threads() < whole; i += kInFlight * threads()) {
    Pack got[kInFlight];
    R4D_UNROLL
    for (u32 k = 0; k < kInFlight; ++k) got[k] = get(Whole{i + k * threads()});
    R4D_UNROLL
    for (u32 k = 0; k < kInFlight; ++k) put(Whole{i + k * threads()}, got[k]);
  }
  R4D_ROLLED
  for (; i < packs; i += threads()) put(i, get(i));
}

R4D_FN void fill_with_poison(const Span& span) {
  R4D_ROLLED
  for (u32 i = thread(); i < span.packs(); i += threads()) span.store(i, poison());
}

}  // namespace r4d
