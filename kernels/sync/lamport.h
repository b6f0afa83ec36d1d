// The Lamport protocol, r4d's counterpart of NCCL's LL. The receiver polls the payload itself, so a
// message takes one trip over the link, and no flag travels with it.
//
// Arrival. A Lamport buffer holds zero where nothing has arrived. Each 8-byte half of a pack proves
// its own arrival by not being zero, so a link may split a 16-byte store between its halves. No
// fence is needed, because no access stands as proof of another.
//
// Reuse. The thread that reads a pack clears it. round.h shows why the sender cannot write there
// again before that.
//
// Escapes. A half that is zero must still get through. So 0 and 1 both travel as 1, and an escape
// byte behind the buffer says which of the two it was. The escape byte too is zero until it
// arrives, and its reader clears it. So every payload keeps its bits. That path is slow, and zeros
// are common. So each half is first XORed with a constant that real data almost never holds.
#pragma once

#include "core/span.h"
#include "sync/multicast.h"
#include "sync/round.h"

namespace r4d {

// A rank has a buffer for each sender. Usually the senders are its peers, numbered by peer index. A
// multicast store lands at the same place on every rank, the sender included. So with `kMulticast`
// the senders are all the ranks, numbered by rank. A multicast store arrives whole only up to 8
// bytes. So there a buffer has all the low halves, and then all the high ones, and each store of a
// warp still fills whole sectors.
template <u32 kWorld, bool kMulticast = false>
class Lamport {
 public:
  // How many senders a thread polls at once.
  static constexpr u32 kBatch = kWorld == kAnyWorld ? 4 : kWorld - !kMulticast;

  R4D_FN explicit Lamport(Round<kWorld>& round)
      : round_(round), multicast_(round.launch, kMulticast) {}

  // Sends `packs[k]` to the peer with index `first + k`, as pack `i` from this rank.
  R4D_FN void send_batch(u32 first, u32 i, const Pack* packs) const {
    if (round_.failed()) return;
    bool needs_escapes = false;
    in_batch(first, [&](u32 k, u32 index) {
      store_relaxed(send_buffer(index) + i, encoded(packs[k]));
      needs_escapes |= has_escaped(masked(packs[k]));
    });
    if (!R4D_RARELY(needs_escapes)) return;
    in_batch(first, [&](u32 k, u32 index) { send_escapes(send_buffer(index), i, packs[k]); });
  }

  // Sends `pack` to every peer, as pack `i` from this rank.
  R4D_FN void send_to_all(u32 i, Pack pack) const {
    if (round_.failed()) return;
    if (kMulticast) {
      const Halves halves = bit_cast<Halves>(encoded(pack));
      multicast_.store(reinterpret_cast<u64>(half_of(round_.rank(), i, 0)), halves.low);
      multicast_.store(reinterpret_cast<u64>(half_of(round_.rank(), i, 1)), halves.high);
    } else {
      round_.each_peer([&](u32 index) { store_relaxed(send_buffer(index) + i, encoded(pack)); });
    }
    if (!R4D_RARELY(has_escaped(masked(pack)))) return;
    // There is no multicast store of a byte.
    R4D_ROLLED
    for (u32 index = 0; index < senders(); ++index) send_escapes(send_buffer(index), i, pack);
  }

  // Waits for pack `i` of every sender, and calls `take(rank, pack)` for each in rank order. After
  // a fault it returns false, and the packs that `take` got are worthless.
  template <class Take>
  R4D_FN bool receive(u32 i, Take take) {
    return receive_by_index(i, [&](u32 index, Pack pack) { take(rank_of_sender(index), pack); });
  }

  // The reduction of pack `i` of every rank, where `mine` is this rank's. After a fault, poison.
  template <class Reducer>
  R4D_FN Pack reduce(u32 i, Pack mine) {
    const Launch& launch = round_.launch;
    Reducer total;
    // The operands must be added in rank order. At this rank's position `mine` is added, and from
    // there on `mine` carries each pack over to the next iteration. Rank 0 starts with x1 op x0,
    // which has the same bits as x0 op x1.
    const bool arrived = receive_by_index(i, [&](u32 index, Pack pack) {
      const bool is_delayed = index > 0 && index >= round_.rank();
      const Pack delayed = mine;
      total.add(launch, is_delayed ? delayed : pack);
      mine = is_delayed ? pack : delayed;
    });
    if (!arrived) return poison();
    total.add(launch, mine);
    return total.result(launch);
  }

 private:
  // `receive`, with the sender's index in place of its rank.
  template <class Take>
  R4D_FN bool receive_by_index(u32 i, Take take) {
    R4D_ROLLED
    for (u32 first = 0; first < senders(); first += kBatch) {
      Pack got[kBatch];
      const bool arrived = round_.wait([&] { return poll(first, i, got); },
                                       [&] { return find_missing(first, i, got); });
      if (!arrived) return false;
      // With an earlier trigger, waiting successors could fill a GPU on which a peer has yet to
      // start.
      if (first + kBatch >= senders()) pdl_trigger();
      in_batch(first, [&](u32 k, u32 index) {
        take(index, masked(got[k]));
        clear(index, i);
      });
    }
    has_headers_ = true;
    return !round_.failed();
  }

  // Calls `visit(k, first + k)` for each sender of the batch that begins at `first`.
  template <class Visit>
  R4D_FN void in_batch(u32 first, Visit visit) const {
    R4D_UNROLL
    for (u32 k = 0; k < kBatch; ++k) {
      if (kWorld != kAnyWorld || first + k < senders()) visit(k, first + k);
    }
  }

  R4D_FN bool has_header_from(u32 index) const {
    if (has_headers_ || (kMulticast && index == round_.rank())) return true;
    return round_.has_header_from(kMulticast ? round_.peer(index).index : index);
  }

  // The fast path. It loads a batch, and says whether all of it has arrived and none is escaped.
  R4D_FN bool poll(u32 first, u32 i, Pack* got) {
    bool is_plain = true;
    R4D_UNROLL
    for (u32 k = 0; k < kBatch; ++k) got[k] = {};
    in_batch(first, [&](u32 k, u32 index) {
      got[k] = load(index, i);
      if (kWorld == kAnyWorld) is_plain &= has_header_from(index);
    });
    if constexpr (kWorld != kAnyWorld) {
      has_headers_ = has_headers_ || round_.has_all_headers();
      is_plain &= has_headers_;
    }
    in_batch(first, [&](u32 k, u32) { is_plain &= !has_escaped(got[k]); });
    return is_plain;
  }

  // The slow path. It gives a rank of the batch whose pack or escape bytes are still missing. If
  // there is none, it completes `got` from the escape bytes, clears those, and gives `kNobody`.
  R4D_FN u32 find_missing(u32 first, u32 i, Pack* got) const {
    // A bit for each half of each sender's pack, set where the escaped value is 1.
    u32 odd_halves = 0;
    static_assert(2 * MAX_RANKS <= 8 * sizeof odd_halves);
    R4D_ROLLED
    for (u32 index = first; index < least(first + kBatch, senders()); ++index) {
      const Pack pack = load(index, i);
      bool is_complete = has_header_from(index) & has_arrived(pack);
      each_escaped(pack, [&](u32 half) {
        const u8 escape = load_relaxed(escape_byte(receive_buffer(index), i, half));
        is_complete &= escape != 0;
        odd_halves |= escape / 2u << (2 * index + half);
      });
      if (!is_complete) return rank_of_sender(index);
    }
    in_batch(first, [&](u32 k, u32 index) {
      got[k] = load(index, i);
      each_escaped(got[k], [&](u32 half) {
        got[k].word[2 * half] = odd_halves >> (2 * index + half) & 1;
        store_relaxed(escape_byte(receive_buffer(index), i, half), u8{0});
      });
    });
    return kNobody;
  }

  // An escape byte is one more than the value for which it stands.
  R4D_FN void send_escapes(Pack* buffer, u32 i, Pack pack) const {
    pack = masked(pack);
    each_escaped(pack, [&](u32 half) {
      store_relaxed(escape_byte(buffer, i, half), u8(pack.word[2 * half] + 1));
    });
  }

  static R4D_FN Pack masked(Pack pack) {
    // These are signalling or oddly marked NaNs in every float type. tests/support/reference.py has
    // them too.
    constexpr u32 kLow = 0xffb57fa3, kHigh = 0xfff67f9d;
    return {{pack.word[0] ^ kLow, pack.word[1] ^ kHigh, pack.word[2] ^ kLow, pack.word[3] ^ kHigh}};
  }
  // Whether a half is 0 or 1.
  static R4D_FN bool is_escaped(Pack pack, u32 half) {
    return ((pack.word[2 * half] & ~1u) | pack.word[2 * half + 1]) == 0;
  }
  static R4D_FN bool has_escaped(Pack pack) { return is_escaped(pack, 0) | is_escaped(pack, 1); }
  static R4D_FN bool has_arrived(Pack pack) {
    return ((pack.word[0] | pack.word[1]) != 0) & ((pack.word[2] | pack.word[3]) != 0);
  }

  template <class Visit>
  static R4D_FN void each_escaped(Pack pack, Visit visit) {
    if (is_escaped(pack, 0)) visit(0);
    if (is_escaped(pack, 1)) visit(1);
  }

  static R4D_FN Pack encoded(Pack pack) {
    pack = masked(pack);
    each_escaped(pack, [&](u32 half) { pack.word[2 * half] = 1; });
    return pack;
  }

  // Pack `i` from a sender.
  R4D_FN Pack load(u32 index, u32 i) const {
    if (!kMulticast) return load_relaxed(receive_buffer(index) + i);
    const Halves halves{load_relaxed(half_of(index, i, 0)), load_relaxed(half_of(index, i, 1))};
    return bit_cast<Pack>(halves);
  }
  R4D_FN void clear(u32 index, u32 i) const {
    if (!kMulticast) return store_relaxed(receive_buffer(index) + i, Pack{});
    store_relaxed(half_of(index, i, 0), u64{0}), store_relaxed(half_of(index, i, 1), u64{0});
  }
  R4D_FN u64* half_of(u32 index, u32 i, u32 half) const {
    const u32 packs = round_.launch.lamport_bytes / u32{PACK_BYTES};
    return reinterpret_cast<u64*>(receive_buffer(index)) + half * packs + i;
  }

  R4D_FN u32 senders() const { return kMulticast ? round_.world() : round_.peers(); }
  R4D_FN u32 rank_of_sender(u32 index) const {
    return kMulticast ? index : round_.peer_at_index(index).rank;
  }
  // This call's copy of buffer `n`, of the buffers that begin at `first`.
  R4D_FN Pack* buffer(u64 first, u32 n) const {
    const u32 payload = round_.launch.lamport_bytes;
    const u32 stride = payload + payload / u32{BYTES_PER_ESCAPE};
    return reinterpret_cast<Pack*>(first + (n * 2 + round_.parity()) * stride);
  }
  R4D_FN Pack* receive_buffer(u32 index) const {
    return buffer(reinterpret_cast<u64>(round_.control() + 1), index);
  }
  // The buffer in which another rank receives from this one.
  R4D_FN Pack* send_buffer(u32 index) const {
    const Launch& launch = round_.launch;
    return kMulticast ? buffer(control_of_rank(launch, index) + sizeof(Control), round_.rank())
                      : buffer(outbox_for<kWorld>(launch, index).lamport_buffer, 0);
  }
  R4D_FN u8* escape_byte(Pack* buffer, u32 i, u32 half) const {
    return reinterpret_cast<u8*>(buffer) + round_.launch.lamport_bytes + 2 * i + half;
  }

  Round<kWorld>& round_;
  const Multicast multicast_;
  bool has_headers_ = false;
};

}  // namespace r4d
