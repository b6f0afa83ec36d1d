// Generated from src/platform/abi.rs by `make headers`.

#pragma once

#include <stdint.h>

namespace r4d {

/// The most ranks in a group.
constexpr static const uintptr_t MAX_RANKS = 16;

/// The most blocks in a launch, and the most slices in a message.
constexpr static const uintptr_t MAX_BLOCKS = 128;

/// The most threads in a block.
constexpr static const uint32_t MAX_THREADS = 512;

/// Kernels move data in packs of this many bytes.
constexpr static const uint64_t PACK_BYTES = 16;

/// A Lamport stage has one note byte for this many payload bytes.
constexpr static const uint64_t BYTES_PER_NOTE = 8;

/// A greeting is a call's signature above this many low bits of its call number.
constexpr static const uint32_t GREETING_CALL_BITS = 12;

/// A wait reached its deadline.
constexpr static const uint8_t FAULT_TIMEOUT = 1;

/// A peer made another call.
constexpr static const uint8_t FAULT_MISMATCH = 2;

/// The host set the abort word.
constexpr static const uint8_t FAULT_ABORTED = 3;

/// A peer's wait for this rank reached its deadline.
constexpr static const uint8_t FAULT_LEFT_BEHIND = 4;

/// The memory in which one rank receives, at this rank's addresses.
struct Inbox {
  /// A `Control`, then two Lamport stages for each lane.
  uint64_t control;
  /// Two slots for each lane.
  uint64_t scratch;
};

/// The one argument of every kernel.
struct Launch {
  uint64_t input;
  uint64_t output;
  uint64_t bytes;
  /// What all ranks must agree on, with the low `GREETING_CALL_BITS` clear. Never zero.
  uint64_t signature;
  /// `MAX_BLOCKS` copies of the number of calls so far, as `u32`.
  uint64_t seq;
  /// A `Watch`.
  uint64_t watch;
  uint32_t rank;
  uint32_t world;
  /// Payload bytes in a Lamport stage.
  uint32_t stage_bytes;
  /// An `Algorithm`, for fault reports.
  uint32_t algorithm;
  /// Bytes in a scratch slot.
  uint64_t slot_bytes;
  /// How many slices share the message; a block works through whole slices.
  uint32_t slices;
  /// Packs that a slice sends to each peer in one step.
  uint32_t tile_packs;
  /// `inboxes[rank]`, at a fixed place so that kernels reach it sooner.
  Inbox own;
  Inbox inboxes[MAX_RANKS];
};

/// Where one peer signals one slice of this rank. It is all zero between launches.
struct Mailbox {
  uint64_t step;
  uint64_t reserved[3];
};

/// The start of the memory in which a rank receives. Its Lamport stages follow.
struct Control {
  /// This rank's sticky `Fault`.
  uint64_t fault;
  /// A `Fault` that a peer found.
  uint64_t notice;
  /// Keeps the words that every launch loads apart from those that peers write in every launch.
  uint64_t padding[30];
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

}  // namespace r4d
