// The Lamport protocol, r4d's counterpart of NCCL's LL. The receiver polls the payload itself, so a
// message takes one trip over the link, and no flag travels with it.
//
// Arrival. A Lamport buffer holds zero where nothing has arrived. Each 8-byte half of a pack proves
// its own arrival by an upper word that is not zero, so a link may split a 16-byte store between
// its halves. No fence is needed, because no access stands as proof of another.
//
// Reuse. The thread that reads a pack clears it. round.h shows why the sender cannot write there
// again before that.
//
// Escapes. An upper word that is zero must still get through. So 0 and 1 both travel as 1, and an
// escape byte says which of the two it was. The escape byte too is zero until it arrives, and its
// reader clears it. So every payload keeps its bits. That path is slow, and zeros are common. So
// each upper word is first XORed with a constant that real data almost never holds.
#pragma once

#include "sync/lamport_buffers.h"
#include "sync/multicast.h"
#include "sync/round.h"

namespace r4d {

// A rank has a buffer for each sender. Usually the senders are its peers, numbered by peer index. A
// multicast store lands at the same place on every rank, the sender included. So with `kMulticast`
// the senders are all the ranks, numbered by rank.
template <bool kMulticast>
R4D_FN u32 rank_of_sender(const Launch& launch, u32 sender) {
  return kMulticast ? sender : rank_at_index(sender, launch.rank);
}

// Sends a masked pack that `has_escaped` to the ranks that are this one's senders `first` to `end`.
template <bool kMulticast>
R4D_COLD_FN void send_escaped(const Launch& launch, u32 first, u32 end, u32 offset, Pack pack) {
  using Layout = LamportLayout<kMulticast>;
  R4D_ROLLED
  for (u32 to = first; to < end; ++to) {
    const u64 buffers =
        control_of_rank(launch, rank_of_sender<kMulticast>(launch, to)) + sizeof(Control);
    const u32 place = (kMulticast ? launch.rank : own_index_at(launch, to)) * Layout::kSenderBytes;
    R4D_UNROLL
    for (u32 half = 0; half < 2; ++half) {
      const u32 upper = pack.word[2 * half + 1], at = offset + place + half * Layout::kHalfBytes;
      store_relaxed(reinterpret_cast<u64*>(buffers + at),
                    u64{upper ? upper : 1} << 32 | pack.word[2 * half]);
      // An escape byte is one more than the word for which it stands.
      if (upper < 2) store_relaxed(Layout::escape_byte(launch, buffers, at), u8(upper + 1));
    }
  }
}

// The long part of a wait for all headers, and for the pack at `offset` from those of the senders
// `first` to `end` for which `is_sent(sender)`. It writes the true value over every escaped word,
// so the caller need only load again.
template <bool kMulticast, class IsSent>
R4D_FN bool wait_for_packs_if(const Launch& launch, u32 call, u32 others, u32 first, u32 end,
                              u32 offset, IsSent is_sent) {
  using Layout = LamportLayout<kMulticast>;
  const u64 buffers = launch.control + sizeof(Control);
  u32 half = 2 * first, index = 0;
  return wait_for(launch, call, others, [&] {
    R4D_ROLLED
    for (; index + 1 < launch.world; ++index) {
      if (!has_header(launch, call, index)) return rank_at_index(index, launch.rank);
    }
    R4D_ROLLED
    for (; half < 2 * end; ++half) {
      if (!is_sent(half / 2)) continue;
      const u32 at = offset + half / 2 * Layout::kSenderBytes + half % 2 * Layout::kHalfBytes;
      u64* word = reinterpret_cast<u64*>(buffers + at);
      const u64 value = load_relaxed(word);
      if (value >> 32 >= 2) continue;
      u8* escape_byte = Layout::escape_byte(launch, buffers, at);
      const u8 escape = value >> 32 ? load_relaxed(escape_byte) : 0;
      if (!escape) return rank_of_sender<kMulticast>(launch, half / 2);
      store_relaxed(word, u64(escape - 1) << 32 | u32(value));
      store_relaxed(escape_byte, u8{0});
    }
    return kNobody;
  });
}

template <bool kMulticast>
R4D_COLD_FN bool wait_for_packs(const Launch& launch, u32 call, u32 others, u32 first, u32 end,
                                u32 offset) {
  return wait_for_packs_if<kMulticast>(launch, call, others, first, end, offset,
                                       [](u32) { return true; });
}

// `senders` has a bit for each sender to wait for.
R4D_COLD_FN bool wait_for_some_packs(const Launch& launch, u32 call, u32 others, u32 senders,
                                     u32 offset) {
  return wait_for_packs_if<false>(launch, call, others, 0, launch.world - 1, offset,
                                  [=](u32 sender) { return senders >> sender & 1; });
}

template <u32 kWorld, bool kMulticast = false>
class Lamport {
 public:
  using RoundType = Round<kWorld>;
  // How many senders a thread polls at once.
  static constexpr u32 kBatch = kWorld == kAnyWorld ? 4 : kWorld - !kMulticast;

  R4D_FN explicit Lamport(Round<kWorld>& round)
      : round_(round), multicast_(round.launch, kMulticast) {}

  // Sends `pack` to the peer with this index, as pack `i` from this rank.
  R4D_FN void send_to(u32 index, u32 i, Pack pack) const {
    send(index, index + 1, i, pack,
         [&](Pack plain) { store_relaxed(send_place(index, i), plain); });
  }

  // Sends `pack` to every peer, as pack `i` from this rank.
  R4D_FN void send_to_all(u32 i, Pack pack) const {
    send(0, senders(), i, pack, [&](Pack plain) {
      if constexpr (kMulticast) {
        const u64 place = reinterpret_cast<u64>(receive_place(round_.rank(), i));
        multicast_.store(place, bit_cast<Halves>(plain).low);
        multicast_.store(place + Layout::kHalfBytes, bit_cast<Halves>(plain).high);
      } else {
        round_.each_peer([&](u32 index) { store_relaxed(send_place(index, i), plain); });
      }
    });
  }

  // Waits for pack `i` of every sender, and calls `take(rank, pack)` for each in rank order. After
  // a fault it returns false, and the packs that `take` got are worthless.
  template <class Take>
  R4D_FN bool receive(u32 i, Take take) {
    const auto take_batch = [&](u32 first, const Pack* got) {
      in_batch(first, [&](u32 k, u32 sender) {
        take(rank_of_sender<kMulticast>(round_.launch, sender), masked(got[k]));
      });
    };
    each_batch(i, [] {}, take_batch);
    return !round_.failed();
  }

  // Like `receive`, where only the peers for which `is_sent(rank)` send pack `i`. It waits for
  // every peer's header all the same.
  //
  // A PDL trigger counts for the whole block, so it must come from a thread that awaits every peer
  // which the block does. With a fixed `kWorld`, the caller must make the block's first thread such
  // a one. Otherwise only a thread that awaits all peers triggers.
  template <class IsSent, class Take>
  R4D_FN bool receive_if(u32 i, IsSent is_sent, Take take) {
    static_assert(!kMulticast);
    const auto rank_of = [&](u32 sender) { return rank_at_index(sender, round_.rank()); };
    u32 all_sent = 0;
    R4D_ROLLED
    for (u32 first = 0; first < (kWorld == kAnyWorld ? senders() : 1); first += kBatch) {
      u32 sent = 0;
      in_batch(first, [&](u32 k, u32 sender) { sent |= u32(is_sent(rank_of(sender))) << k; });
      Pack got[kBatch];
      const auto poll_sent = [&] {
        R4D_UNROLL
        for (u32 k = 0; k < kBatch; ++k) got[k] = sent >> k & 1 ? load(first + k, i) : poison();
        return are_plain(got);
      };
      round_.wait(poll_sent, [&](u32 call, u32 others) {
        return wait_for_some_packs(round_.launch, call, others, sent << first, offset(i));
      });
      all_sent |= sent << first;
      if (kWorld == kAnyWorld ? all_sent + 1 == 1u << senders() : thread() == 0) pdl_trigger();
      has_headers_ = true;
      R4D_UNROLL
      for (u32 k = 0; k < kBatch; ++k) {
        if (sent >> k & 1) clear(first + k, i), take(rank_of(first + k), masked(got[k]));
      }
    }
    return !round_.failed();
  }

  // Waits for every peer's header, in a thread that has no pack to receive.
  R4D_FN void receive_nothing() {
    receive_if(0, [](u32) { return false; }, [](u32, Pack) {});
  }

  // Waits for pack `i` of the peer with this index. After a fault, poison.
  R4D_FN Pack receive_from(u32 index, u32 i) {
    Pack got;
    round_.wait(
        [&] {
          got = load(index, i);
          return has_headers() & !has_escaped(got);
        },
        long_wait(index, index + 1, i));
    has_headers_ = true;
    clear(index, i);
    return unless_failed(masked(got));
  }

  // Keeps a pack until the same thread takes it back, after a block-wide barrier. It lies in the
  // last buffer, for which there is a sender only with `kMulticast`. A peer that runs such a kernel
  // by mistake overwrites it, so after a fault the thread gets poison.
  R4D_FN void keep(u32 i, Pack pack) const { store_relaxed(receive_place(senders(), i), pack); }
  R4D_FN Pack take_kept(u32 i) const {
    const Pack pack = load(senders(), i);
    clear(senders(), i);
    return unless_failed(pack);
  }

  // The reduction of pack `i` of every rank, where `mine` is this rank's. After a fault, poison.
  template <class Reducer>
  R4D_FN Pack reduce(u32 i, Pack mine) {
    return reduce<Reducer>(i, mine, [] {});
  }
  // `reload` runs after a long wait. It may load again what the caller holds in registers, which
  // the compiler then need not spill ahead of every wait.
  template <class Reducer, class Reload>
  R4D_FN Pack reduce(u32 i, Pack mine, Reload reload) {
    const Launch& launch = round_.launch;
    // The operands must be added in rank order, and `mine` comes after this many others. Rank 0
    // starts with x1 op x0, which has the same bits as x0 op x1.
    const u32 position = kWorld == 2 ? 1 : round_.rank() + (round_.rank() == 0);
    const auto add_batch = [&](auto& total, u32 first, const Pack* got) {
      in_batch(first, [&](u32 k, u32 index) {
        total.add(launch, masked(got[k]));
        if (index + 1 == position) total.add(launch, mine);
      });
    };
    Pack result;
    if constexpr (kWorld == kAnyWorld) {
      Reducer total;
      each_batch(i, reload, [&](u32 first, const Pack* got) { add_batch(total, first, got); });
      if (senders() == 0) total.add(launch, mine);
      result = total.result(launch);
    } else {
      each_batch(i, reload, [&](u32, const Pack* got) {
        result = with_dtype<Reducer>(launch, [&](auto total) {
          add_batch(total, 0, got);
          return total.result(launch);
        });
      });
    }
    return unless_failed(result);
  }

 private:
  using Layout = LamportLayout<kMulticast>;

  template <class Store>
  R4D_FN void send(u32 first, u32 end, u32 i, Pack pack, Store store) const {
    pack = masked(pack);
    const bool is_plain = !has_escaped(pack);
    if (!R4D_RARELY(!is_plain | round_.failed())) return store(pack);
    if (!round_.failed()) send_escaped<kMulticast>(round_.launch, first, end, offset(i), pack);
  }

  // Waits for pack `i` of one batch of senders after another, and calls `take(first, packs)` for
  // each batch. The packs are still masked.
  template <class Reload, class Take>
  R4D_FN void each_batch(u32 i, Reload reload, Take take) {
    R4D_ROLLED
    for (u32 first = 0; first < (kWorld == kAnyWorld ? senders() : 1); first += kBatch) {
      const u32 end = kWorld == kAnyWorld ? least(first + kBatch, senders()) : senders();
      Pack got[kBatch];
      const auto wait_long = [&](u32 call, u32 others) {
        const bool has_come = long_wait(first, end, i)(call, others);
        reload();
        return has_come;
      };
      round_.wait([&] { return poll(first, i, got); }, wait_long);
      // Every peer is running, so waiting successors can no longer keep one from starting.
      if (end == senders()) pdl_trigger();
      has_headers_ = true;
      in_batch(first, [&](u32, u32 sender) { clear(sender, i); });
      take(first, got);
    }
  }

  // Calls `visit(k, first + k)` for each sender of the batch that begins at `first`.
  template <class Visit>
  R4D_FN void in_batch(u32 first, Visit visit) const {
    R4D_UNROLL
    for (u32 k = 0; k < kBatch; ++k) {
      if (has_rank<kWorld>(round_.launch, first + k + !kMulticast)) visit(k, first + k);
    }
  }

  // It loads a batch, and says whether all of it has arrived and none is escaped.
  R4D_FN bool poll(u32 first, u32 i, Pack* got) {
    R4D_UNROLL
    for (u32 k = 0; k < kBatch; ++k) got[k] = poison();
    in_batch(first, [&](u32 k, u32 sender) { got[k] = load(sender, i); });
    return are_plain(got);
  }
  R4D_FN bool are_plain(const Pack* got) const {
    bool is_plain = has_headers();
    R4D_UNROLL
    for (u32 k = 0; k < kBatch; ++k) is_plain &= !has_escaped(got[k]);
    return is_plain;
  }
  R4D_FN bool has_headers() const { return has_headers_ || round_.has_all_headers(); }
  R4D_FN auto long_wait(u32 first, u32 end, u32 i) const {
    return [=](u32 call, u32 others) {
      return wait_for_packs<kMulticast>(round_.launch, call, others, first, end, offset(i));
    };
  }

  R4D_FN Pack unless_failed(Pack pack) const { return round_.failed() ? poison() : pack; }

  R4D_FN Pack load(u32 sender, u32 i) const {
    if (!kMulticast) return load_relaxed(receive_place(sender, i));
    const u64* low = reinterpret_cast<u64*>(receive_place(sender, i));
    return bit_cast<Pack>(Halves{load_relaxed(low), load_relaxed(low + Layout::kHalfBytes / 8)});
  }
  R4D_FN void clear(u32 sender, u32 i) const {
    if (!kMulticast) return store_relaxed(receive_place(sender, i), Pack{});
    u64* low = reinterpret_cast<u64*>(receive_place(sender, i));
    store_relaxed(low, u64{0}), store_relaxed(low + Layout::kHalfBytes / 8, u64{0});
  }

  R4D_FN u32 senders() const { return round_.world() - !kMulticast; }
  R4D_FN u32 offset(u32 i) const { return Layout::offset(round_.world(), round_.parity(), i); }
  R4D_FN Pack* receive_place(u32 sender, u32 i) const {
    return reinterpret_cast<Pack*>(round_.launch.control + offset(i) + sizeof(Control) +
                                   sender * Layout::kSenderBytes);
  }
  R4D_FN Pack* send_place(u32 index, u32 i) const {
    return reinterpret_cast<Pack*>(outbox_for<kWorld>(round_.launch, index).lamport_buffer +
                                   offset(i));
  }

  Round<kWorld>& round_;
  const Multicast multicast_;
  bool has_headers_ = false;
};

}  // namespace r4d
