// Generated from src/platform/abi.rs by `make headers`.

#pragma once

#include <stdint.h>

namespace r4d {

/// The most ranks in a group.
constexpr static const uintptr_t MAX_RANKS = 16;

/// The most that one of them talks to.
constexpr static const uintptr_t MAX_PEERS = (MAX_RANKS - 1);

/// The most blocks in a launch, and the most slices in a message.
constexpr static const uintptr_t MAX_BLOCKS = 128;

/// The most threads in a block.
constexpr static const uint32_t MAX_THREADS = 1024;

/// Kernels move data in packs of this many bytes.
constexpr static const uint64_t PACK_BYTES = 16;

/// A Lamport stage has one note byte for this many payload bytes.
constexpr static const uint64_t BYTES_PER_NOTE = 8;

/// A greeting is a call's signature above this many low bits of its call number.
constexpr static const uint32_t GREETING_CALL_BITS = 12;

/// The most packs that a slice of the compressed all-reduce takes in a step.
constexpr static const uint32_t WHT6_TILE_PACKS = 1024;

/// The longest row that can be normalised, in packs.
constexpr static const uint32_t NORM_ROW_PACKS = 2048;

/// The sampler keeps this many tokens of each row.
constexpr static const uintptr_t CANDIDATES = 32;

/// Packs that the sampler sends for a row: the candidates, and what the ranks must agree on.
constexpr static const uint32_t SAMPLE_ROW_PACKS = 17;

/// A wait reached its deadline.
constexpr static const uint8_t FAULT_TIMEOUT = 1;

/// A peer made another call.
constexpr static const uint8_t FAULT_MISMATCH = 2;

/// The host set the abort word.
constexpr static const uint8_t FAULT_ABORTED = 3;

/// A peer's wait for this rank reached its deadline.
constexpr static const uint8_t FAULT_LEFT_BEHIND = 4;

/// A launch began before this rank's last one had ended.
constexpr static const uint8_t FAULT_OVERLAP = 5;

/// A peer left the group before it had done its part in the call.
constexpr static const uint8_t FAULT_DEPARTED = 6;

/// The process was interrupted during a wait, as by Ctrl-C.
constexpr static const uint8_t FAULT_INTERRUPTED = 7;

/// What an interrupt adds to `Watch::events`. The bits below it stand for the ranks.
constexpr static const uint32_t ONE_INTERRUPT = (1 << MAX_RANKS);

/// An element type.
enum class Dtype : uint8_t {
  Bf16 = 0,
  Fp16 = 1,
  Fp32 = 2,
  Fp64 = 3,
  I8 = 4,
  U8 = 5,
  I32 = 6,
  U32 = 7,
  I64 = 8,
  U64 = 9,
};

/// How the ranks' values are folded into one.
enum class Reduce : uint8_t {
  Sum = 0,
  Prod = 1,
  Min = 2,
  Max = 3,
  Avg = 4,
};

/// Where this rank greets one peer and sends it Lamport payload, in calls of even number. Kernels
/// could work it out from the `Neighbour`, but not as soon.
struct Outbox {
  uint64_t stage;
  /// A word of `Control::greetings`.
  uint64_t greeting;
};

/// What a rank brings to the `agree` kernel.
struct Terms {
  /// Whether this rank's host waits for the `Outcome`.
  uint32_t listens;
  /// Whether this rank wants the others to stop.
  uint32_t stops;
  /// These must be alike on all ranks.
  uint64_t words[5];
};

/// The rest of an all-reduce with a norm. The input holds `rows` rows. Absent arrays are 0.
struct Norm {
  uint64_t residual;
  uint64_t weight;
  uint64_t residual_out;
  /// If present, the output is fp8.
  uint64_t scale_out;
  uint32_t rows;
  uint32_t row_packs;
  float eps;
  /// Added to each weight.
  float weight_offset;
};

/// What only some kernels take.
union Extra {
  Terms terms;
  Norm norm;
};

/// A rank's arrays at one peer's addresses, or 0 for an array that the peer may not touch.
struct Offer {
  uint64_t input;
  uint64_t output;
};

/// What else this rank knows of one peer.
struct Neighbour {
  /// Its `Control`.
  uint64_t control;
  /// This rank's scratch slot there, in calls of even number.
  uint64_t slot;
  Offer offer;
};

/// Rows of an array, which may run backwards or coincide.
struct Strided {
  uint64_t first;
  /// In bytes, modulo 2^64.
  uint64_t stride;
};

/// The sampler's bias, which follows from each row's previous token.
struct Markov {
  Strided previous;
  Strided cache;
  uint64_t slot_of_token;
  uint64_t w1;
  uint64_t w2;
  /// Rows of `slot_of_token` and `w1`; 0 if there is no bias.
  uint32_t tokens;
  /// Rows of `cache`.
  uint32_t slots;
  /// Bytes in a row of `w1` or `w2`.
  uint32_t factor_bytes;
  /// Bytes in an element of `previous` and of `slot_of_token`: 4 or 8.
  uint16_t previous_bytes;
  uint16_t slot_bytes;
};

/// The sampler's arguments. `Launch::slices` tiles share each row.
struct Sampling {
  Strided logits;
  uint64_t keys;
  /// 0 if every row samples.
  uint64_t sample;
  uint64_t token;
  uint64_t ids;
  uint64_t q;
  uint64_t error;
  /// A `Tally`.
  uint64_t tally;
  uint64_t step;
  float temperature;
  uint32_t rows;
  /// This rank's shard has the `width` ids from `offset` on.
  uint32_t offset;
  uint32_t width;
  Markov markov;
};

/// The one argument of every kernel. Each cache line of it that a kernel reads costs about a tenth of
/// a microsecond, so all that a short Lamport call needs comes first. Each 200 bytes that the driver
/// copies cost the host as much, so what most calls leave unused comes last.
struct Launch {
  uint64_t input;
  uint64_t output;
  /// In the message; for a reduce-scatter or an all-gather, in one shard.
  uint64_t bytes;
  /// Bytes from one shard to the next.
  uint64_t stride;
  /// What all ranks must agree on, with the low `GREETING_CALL_BITS` clear. Never zero.
  uint64_t signature;
  /// `MAX_BLOCKS` copies of the number of calls so far, as `u32`.
  uint64_t seq;
  /// This rank's `Inbox::control`.
  uint64_t control;
  uint16_t rank;
  Dtype dtype;
  Reduce reduce;
  /// Payload bytes in a Lamport stage.
  uint32_t stage_bytes;
  /// By peer, in rank order.
  Outbox outboxes[MAX_PEERS];
  uint32_t world;
  /// Packs that a slice sends to each peer in one step.
  uint32_t tile_packs;
  /// How many slices share the message; a block works through whole slices.
  uint32_t slices;
  /// Whether the ranks exchange an `Offer`. Bare ranks do not.
  uint32_t settles;
  /// This rank's `Inbox::scratch`.
  uint64_t scratch;
  /// Bytes in a scratch slot.
  uint64_t slot_bytes;
  /// A `Watch`.
  uint64_t watch;
  /// `control` as a multicast address, or 0 if there is none.
  uint64_t multicast;
  /// An `Algorithm`, for fault reports.
  uint8_t algorithm;
  uint8_t root;
  Extra extra;
  /// By peer, in rank order.
  Neighbour neighbours[MAX_PEERS];
  Sampling sampling;
};

/// Where one peer signals one slice of this rank. It is all zero between launches.
struct Mailbox {
  uint64_t step;
  /// The peer's `Offer`, with 1 in place of 0.
  uint64_t input;
  uint64_t output;
  uint64_t padding;
};

/// The start of the memory in which a rank receives. Its Lamport stages follow.
struct Control {
  /// This rank's sticky `Fault`.
  uint64_t fault;
  /// A `Fault` that a peer found.
  uint64_t notice;
  /// Keeps the words that every launch loads apart from those that every launch writes.
  uint64_t padding[14];
  /// The first counts the blocks of this rank's current launch that have yet to end.
  uint32_t unfinished[32];
  /// By parity, then lane.
  uint64_t greetings[2][MAX_RANKS];
  /// By parity, then lane, then slice.
  Mailbox mailboxes[2][MAX_RANKS][MAX_BLOCKS];
};

/// Host memory that kernels reach, so the host needs no synchronisation to use it.
struct Watch {
  /// A `Fault`, written by kernels.
  uint64_t fault;
  /// Written by the host; not zero ends every wait.
  uint64_t abort;
  /// Written by the host.
  uint64_t timeout_ns;
  /// An `Outcome`, written by the `agree` kernel.
  uint64_t outcome;
  /// Written by the host: a bit for each rank that has left the group, and above those, a count of
  /// the interrupts.
  uint64_t events;
  /// Written by the host before `events`: a bit for each rank that left by closing.
  uint64_t closed;
};

/// Why a group stopped working. It travels as one 8-byte word, which is zero while all is well.
struct Fault {
  uint8_t kind;
  /// The `Algorithm` that was running.
  uint8_t algorithm;
  /// The rank that was waited for.
  uint8_t awaited;
  /// 0 if this rank found the fault, or else one more than the rank that did.
  uint8_t relayed_from;
  uint32_t call;
};

/// What all the ranks' `Terms` come to. Ranks are counted from 1 here, and 0 is none.
struct Outcome {
  uint16_t all_listen;
  uint16_t stopper;
  uint16_t dissenter;
  /// The index of a word on which `dissenter` differs.
  uint16_t word;
};

/// Where the sampler's blocks leave their candidates for the last of them.
struct Tally {
  /// By row, the tiles that have finished. All zero between launches.
  uint32_t finished[MAX_BLOCKS];
  /// By block.
  uint64_t candidates[MAX_BLOCKS][CANDIDATES];
};

}  // namespace r4d
