// Generated from src/abi by `make generated`.

#pragma once

#include <stdint.h>

namespace r4d {

/// The most ranks in a group.
constexpr static const uintptr_t MAX_RANKS = 16;

/// The most peers that a rank has.
constexpr static const uintptr_t MAX_PEERS = (MAX_RANKS - 1);

/// The most ranks that the pull protocol serves.
constexpr static const uintptr_t MAX_PULL_RANKS = 8;

/// The most blocks in a launch, and the most channels in a message.
constexpr static const uintptr_t MAX_BLOCKS = 128;

/// The most threads in a block.
constexpr static const uint32_t MAX_THREADS = 1024;

/// Kernels move data in packs, which are vectors of this many bytes.
constexpr static const uint64_t PACK_BYTES = 16;

/// The Lamport buffers are interleaved in lines of this many bytes.
constexpr static const uint32_t LAMPORT_LINE_BYTES = 512;

/// A Lamport buffer has one escape byte for this many payload bytes.
constexpr static const uint64_t BYTES_PER_ESCAPE = 8;

/// A call header is the call's signature, above this many low bits of the call number.
constexpr static const uint32_t HEADER_CALL_BITS = 12;

/// How many outboxes `Launch::outboxes` holds.
constexpr static const uintptr_t NEAR_OUTBOXES = 7;

/// The size of `Tail`, in 8-byte words.
constexpr static const uintptr_t TAIL_WORDS = 106;

/// The most packs that a channel of the compressed all-reduce takes in a step.
constexpr static const uint32_t WHT6_TILE_PACKS = 1024;

/// The most packs, of all ranks' tiles together, in a step of the compressed two-shot.
constexpr static const uint32_t WHT6_STEP_PACKS = 4096;

/// The host protocols keep this many copies of each `HostSegment`.
constexpr static const uint32_t HOST_SEGMENT_COPIES = 8;

/// The host flag protocol keeps this many copies of its scratch.
constexpr static const uint32_t HOST_SCRATCH_COPIES = 4;

/// The steps of a channel take turns among this many places in a copy of that scratch.
constexpr static const uint32_t HOST_PLACES = 3;

/// The packs of payload in a `HostSegment`.
constexpr static const uintptr_t HOST_SEGMENT_PACKS = 32;

/// A tile of the Lamport broadcast has a pack for each thread of this many warps.
constexpr static const uint32_t BROADCAST_TILE_WARPS = 16;

/// The most arrays that one launch gathers under one list of sizes.
constexpr static const uintptr_t LAUNCH_ARRAYS = 4;

/// The length of `ShardArguments::starts`.
constexpr static const uintptr_t SHARD_STARTS = (MAX_RANKS + 1);

/// The longest row that can be normalised, in packs.
constexpr static const uint32_t NORM_ROW_PACKS = 2048;

/// The two-shot norm deals a row out to the ranks in segments of at most this many packs.
constexpr static const uint32_t NORM_SEGMENT_PACKS = 32;

/// The packs of a row that share an fp8 scale, if the call has a group size.
constexpr static const uint32_t NORM_GROUP_PACKS = 16;

/// The sampler keeps this many tokens of each row.
constexpr static const uintptr_t CANDIDATES = 32;

/// Packs that the sampler sends for a row: the candidates, and what the ranks must agree on.
constexpr static const uint32_t SAMPLE_ROW_PACKS = 18;

/// In `Launch::options`: each channel begins with an exchange of registered addresses.
constexpr static const uint16_t EXCHANGES_ADDRESSES = 1;

/// In `Launch::options`: the transport allows a rank to discard scratch from its cache.
constexpr static const uint16_t MAY_DISCARD = 2;

/// In `Launch::options`: the flags that hand registered arrays to the peers, and back, need a fence.
constexpr static const uint16_t FENCES_ZERO_COPY = 4;

/// In `Launch::options`: a launch begins with a fence. Only instances for any rank count read this.
constexpr static const uint16_t FENCES_ROUNDS = 8;

/// In `Launch::options`: a launch gives its PDL trigger at once. See `EarlyTrigger`.
constexpr static const uint16_t TRIGGERS_EARLY = 16;

/// In `Launch::options`: the norm has a residual in and out, 16-bit weights, and no fp8.
constexpr static const uint16_t HAS_PLAIN_NORM = 32;

/// In `Launch::options`: a Lamport kernel has so many warps that they must not all poll the call headers.
constexpr static const uint16_t HAS_LARGE_BLOCKS = 64;

/// A wait reached its deadline.
constexpr static const uint8_t FAULT_TIMEOUT = 1;

/// A peer made another call.
constexpr static const uint8_t FAULT_MISMATCH = 2;

/// The application aborted.
constexpr static const uint8_t FAULT_ABORTED = 3;

/// A peer's wait for this rank reached its deadline.
constexpr static const uint8_t FAULT_LEFT_BEHIND = 4;

/// A launch began before this rank's last one had ended.
constexpr static const uint8_t FAULT_OVERLAP = 5;

/// A peer left the group before it had done its part in the call.
constexpr static const uint8_t FAULT_DEPARTED = 6;

/// The process was interrupted during a wait, as by Ctrl-C.
constexpr static const uint8_t FAULT_INTERRUPTED = 7;

/// What an interrupt adds to `StatusWords::events`. The bits below it stand for the ranks.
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

/// Where this rank writes its call header and its Lamport payload at one peer, in calls of even
/// number.
struct Outbox {
  uint64_t lamport_buffer;
  /// A word of `Control::headers`.
  uint64_t header;
};

/// What a rank gives the barrier kernel.
struct BarrierArguments {
  /// Whether this rank's host waits for the `BarrierResult`.
  uint32_t awaits_result;
  /// Whether this rank wants the others to stop.
  uint16_t requests_stop;
  /// Whether the kernel is to do nothing if `Counters::no_host_waited`. The launch before it must
  /// be a chunk of a broadcast.
  uint16_t is_for_callbacks;
  /// These must be equal on all ranks.
  uint64_t words[5];
};

/// For each row, with `y` the exact sum of the ranks' `inp`, rounded to `dtype`:
///
/// - `v = y + residual`, in fp32, and `residual_out = v`, rounded
/// - `n = v * weight / sqrt(mean(v * v) + eps)`, rounded
/// - with neither `scale_out` nor `scale`, `out = n`
/// - with `scale_out`, the scale is `max(max(abs(n)) / 448, 1 / (448 * 512))`, over the row or over
///   each group of `group_size` values
/// - with either, `out` is `n * (1 / scale)` as fp8 e4m3fn, clamped to +-448
///
/// Arrays are contiguous. An output of `dtype` may be `inp` or `residual` itself.
struct r4d_rmsnorm {
  /// `sizeof(r4d_rmsnorm)`.
  uint64_t struct_size;
  uint64_t rows;
  /// A multiple of 8, up to 16384.
  uint64_t cols;
  /// bf16 or fp16.
  int64_t dtype;
  const void *inp;
  /// May be null. All ranks hold the same values in it, and in `weight`.
  const void *residual;
  /// `cols` elements.
  const void *weight;
  double eps;
  /// 1 uses `1 + weight` in place of `weight`.
  int64_t unit_offset;
  void *out;
  /// May be null.
  void *residual_out;
  /// One for each row, or with `group_size` one for each group, row by row. May be null.
  float *scale_out;
  /// A static scale: one value on the device, alike on all ranks. Null with `scale_out`. Since ABI 3.
  const float *scale;
  /// 0, or 128 if that divides `cols`. Since ABI 3.
  uint64_t group_size;
  /// 1 if `weight` is fp32, and not of `dtype`. Since ABI 3.
  int64_t fp32_weight;
};

struct NormArguments {
  r4d_rmsnorm call;
  /// 1 makes a row's scale `peak * (1 / 448)` in place of `peak / 448`, which can differ in the last
  /// bit. The bare entry's applications multiply in their own kernels.
  uint32_t multiplies;
  /// `call.eps`, rounded.
  float eps;
};

/// A bias on bf16 logits, from each row's previous token t. It is row `slot_of_token[t]` of `cache`,
/// or if that number is negative, for each token v the fp32 dot product of `w1[t]` and `w2[v]`,
/// rounded to bf16. Strides count elements, and the three matrices are bf16.
struct r4d_markov {
  /// `sizeof(r4d_markov)`.
  uint64_t struct_size;
  /// A token for each row, on the device, alike on all ranks. It may be the call's own `token`.
  const void *previous;
  int64_t previous_stride;
  /// i32 or i64, like `slot_dtype`.
  int64_t previous_dtype;
  /// The whole vocabulary's size.
  uint64_t vocab_size;
  /// `vocab_size` elements.
  const void *slot_of_token;
  int64_t slot_dtype;
  /// `slots` rows of `shard_size`.
  const void *cache;
  int64_t cache_stride;
  uint64_t slots;
  /// `vocab_size` contiguous rows of `rank`.
  const void *w1;
  /// `shard_size` contiguous rows of `rank`.
  const void *w2;
  uint64_t rank;
};

/// Draws a token for each row from its 32 largest logits over all ranks, with the same results on
/// every rank. The ranks differ only in their shards, which must not overlap.
struct r4d_sampling {
  /// `sizeof(r4d_sampling)`.
  uint64_t struct_size;
  uint64_t rows;
  /// This rank has the logits of the `shard_size` tokens from `vocab_offset` on.
  uint64_t shard_size;
  uint64_t vocab_offset;
  const void *logits;
  /// Elements from one row to the next.
  int64_t logits_stride;
  /// bf16, fp16 or fp32.
  int64_t dtype;
  /// For each row: seed, round and position.
  const int64_t *keys;
  /// For each row, 0 to take the best token. Null samples every row.
  const uint8_t *sample;
  /// Above zero, unless there are `temperatures`.
  double temperature;
  /// Added to each position.
  int64_t step;
  /// May be null.
  const r4d_markov *markov;
  /// One for each row.
  int32_t *token;
  /// 32 for each row, ascending; -1 where there is no candidate.
  int32_t *ids;
  /// 32 for each row: the probabilities that were drawn from, or zeros for a greedy row.
  float *q;
  /// For each row: 0; or 1 if it has NaN, +Inf, nothing above -Inf, a previous token or slot that
  /// does not exist, or is to be sampled at a temperature that is not finite and above zero; or 2
  /// if the exchange failed. Its token is then 0.
  int32_t *error;
  /// Null, or one for each row, on the device, in place of `temperature`. Since ABI 3.
  const float *temperatures;
};

struct SamplerArguments {
  /// Its `markov` points to host memory, so kernels only compare that with null.
  r4d_sampling call;
  r4d_markov markov;
};

/// An array that is gathered or scattered by `ShardArguments::starts`.
struct ShardedArray {
  uint64_t row_bytes;
  /// The array that has every rank's shard, and the one that has only this rank's.
  uint64_t joined;
  uint64_t own;
  /// The pack of the message at which this array begins, or all ones if there is no such array.
  uint32_t first_pack;
  uint32_t padding;
};

/// For shards that differ in length, or that are not contiguous. `kernels/core/shards.h` explains it.
///
/// The instances for a fixed rank count also get the launch's part of `ShardedArray::own` as
/// `Launch::input`, and the number of packs in that part as the low half of `Launch::stride`. In the
/// first launch of a message of several runs, the high half is `run_packs`, and `Launch::output` is
/// `ShardedArray::joined`. Otherwise the high half is 0.
struct ShardArguments {
  /// 2^63 over `run_packs`, rounded up. Both are 0 if a shard is a single run.
  uint64_t run_reciprocal;
  uint32_t run_packs;
  /// The pack of the message at which this launch begins.
  uint32_t first_pack;
  /// In one run of the joined array.
  uint32_t rows;
  /// By rank, the first row of its shard. `rows` follows the last.
  uint32_t starts[SHARD_STARTS];
  ShardedArray arrays[LAUNCH_ARRAYS];
};

/// The end of a `Launch`. It begins with the op's own arguments, if the op has any. Arrays with an
/// element for each peer follow those, at `Launch::peer_scratch_at` and `Launch::outboxes_at`.
union Tail {
  uint64_t words[TAIL_WORDS];
  BarrierArguments barrier;
  NormArguments norm;
  SamplerArguments sampler;
  ShardArguments shards;
};

/// The one argument of every kernel.
///
/// Each cache line of it that a kernel reads costs about 0.1 microseconds, so all that a short
/// Lamport call needs comes first. On Hopper the first line ends before `signature`, and has all that the
/// first loads need. Each 200 bytes that the driver copies cost the host 0.1 microseconds too, so the
/// tail is packed, and the driver gets only the part that is used.
struct Launch {
  uint64_t input;
  /// The length of the message; if the op has a shard for each rank, of one shard.
  uint64_t bytes;
  /// Bytes from one shard to the next. The norm has the bytes of a row here, and the number of rows
  /// in the high half.
  uint64_t stride;
  /// This rank's `Counters`.
  uint64_t counters;
  /// This rank's `Control`.
  uint64_t control;
  uint8_t rank;
  uint8_t world;
  Dtype dtype;
  Reduce reduce;
  /// `EXCHANGES_ADDRESSES` and the bits that follow it.
  uint16_t options;
  /// The payload in one Lamport buffer, in KiB.
  uint16_t lamport_kib;
  /// What all ranks must agree on, with the low `HEADER_CALL_BITS` clear. It is never zero.
  uint64_t signature;
  uint64_t output;
  /// By peer index, if there are few enough peers.
  Outbox outboxes[NEAR_OUTBOXES];
  /// Packs that a channel sends to each peer in one step.
  uint32_t tile_packs;
  /// How many channels share the message. A block works through whole channels.
  uint32_t channels;
  /// The offset in this struct of every peer's `Outbox`: that of `outboxes`, or one in the tail.
  uint16_t outboxes_at;
  /// The offset in this struct of every peer's `PeerScratch`. Lamport kernels get none.
  uint16_t peer_scratch_at;
  /// The kernel's number, for fault reports.
  uint8_t kernel;
  uint8_t root;
  /// The most ranks that may be on one GPU, and so share its link to host memory.
  uint8_t ranks_per_gpu;
  /// This rank's scratch: two buffers for each peer index. A communicator has a spare pair behind those.
  uint64_t scratch;
  /// Bytes in one scratch buffer.
  uint64_t scratch_bytes;
  /// This rank's `StatusWords`.
  uint64_t status;
  /// This rank's `LocalState`.
  uint64_t local_state;
  /// `control` as a multicast address, or 0 if there is none.
  uint64_t multicast;
  Tail tail;
};

/// Where one peer signals one channel of this rank, in the pull protocol.
struct Handshake {
  /// The peer's call header, and its arrays at this rank's addresses. They are zero between launches.
  uint64_t header;
  uint64_t input;
  uint64_t output;
  /// The channel's `LocalState::pulls`, as of the last launch that the peer has finished.
  uint64_t done;
};

/// Where one peer signals one channel of this rank. It is all zero between launches.
struct ChannelFlag {
  /// How many barriers the peer has entered.
  uint64_t step;
  /// The peer's arrays at this rank's addresses, or 1 for one that is not registered.
  uint64_t input;
  uint64_t output;
  uint64_t padding;
};

/// The words that peers write to a rank. The rank's Lamport buffers follow this struct.
struct Control {
  /// A `Fault` that any rank has reported, this one included. Every launch loads it first.
  uint64_t abort_flag;
  /// The host sets it once a peer has left, whose memory may then be unbound from the multicast
  /// address.
  uint64_t multicast_has_ended;
  /// Keeps the words that every launch loads apart from those that every launch writes.
  uint64_t padding[14];
  /// The call headers, by parity and then by peer index.
  uint64_t headers[2][MAX_RANKS];
  /// By parity, then channel, then peer index.
  Handshake handshakes[2][MAX_BLOCKS][MAX_PULL_RANKS];
  /// By parity, then peer index, then channel.
  ChannelFlag flags[2][MAX_RANKS][MAX_BLOCKS];
};

/// Counters that only their own rank touches, in every launch. In the bare API, they lie in the
/// application's `seq` array.
struct Counters {
  /// For each block, a copy of the number of calls so far.
  uint32_t calls[MAX_BLOCKS];
  /// How many blocks of the current launch have yet to end.
  uint32_t unfinished;
  /// Whether the last barrier had `awaits_result` on no rank. It is the same on all ranks. After a
  /// broadcast's first barrier, it means that no rank has a progress callback.
  uint8_t no_host_waited;
};

/// Where the sampler's blocks leave their candidates for the last block of each row.
struct SamplerState {
  /// By row, how many tiles have finished. It is all zero between launches.
  uint32_t finished[MAX_BLOCKS];
  /// By block.
  uint64_t candidates[MAX_BLOCKS][CANDIDATES];
};

/// What the host protocols keep from one launch to the next.
struct HostState {
  /// For each block, a copy of the number of their launches so far.
  uint64_t launches[MAX_BLOCKS];
  /// By copy, how many segments its last launch wrote.
  uint32_t segments[HOST_SEGMENT_COPIES];
  /// Whether the rank's last round was of another protocol.
  uint32_t follows_other_protocol;
};

/// The rest of what only its own rank touches. Kernels use atomics on it and on `Counters`, so both
/// lie in the rank's own device memory, whatever the transport.
struct LocalState {
  /// This rank's sticky `Fault`.
  uint64_t fault;
  /// The host sets it on an abort, for the kernels that do not begin with `Control::abort_flag`.
  uint64_t has_aborted;
  uint64_t padding[14];
  /// By channel, how many launches of the pull protocol have used it.
  uint64_t pulls[MAX_BLOCKS];
  SamplerState sampler;
  HostState host;
};

/// Pinned host memory that kernels reach, so the host needs no synchronisation to use it.
struct StatusWords {
  /// A `Fault`, written by kernels.
  uint64_t fault;
  /// Written by the host. Any value but zero ends every wait.
  uint64_t abort;
  /// Written by the host.
  uint64_t timeout_ns;
  /// A `BarrierResult`, written by the barrier kernel.
  uint64_t barrier_result;
  /// Written by the host: a bit for each rank that has left the group, and above those bits, a count
  /// of the interrupts.
  uint64_t events;
  /// Written by the host before `events`: a bit for each rank that left by closing.
  uint64_t closed;
};

/// Why a group stopped working. It travels as one 8-byte word, which is zero while all is well.
struct Fault {
  uint8_t kind;
  /// The `Launch::kernel` that was running.
  uint8_t kernel;
  /// The rank that was waited for.
  uint8_t awaited;
  /// 0 if this rank found the fault, or else one more than the rank that found it.
  uint8_t relayed_from;
  uint32_t call;
};

/// What the barrier kernel found. Ranks are counted from 1 here, and 0 means none.
struct BarrierResult {
  /// Whether every rank has `awaits_result`.
  uint16_t all_await;
  uint16_t stopping_rank;
  uint16_t differing_rank;
  /// The index of a word in which `differing_rank` differs.
  uint16_t word;
};

/// Where one peer has mapped a rank's two arrays. Each word is one of these:
/// - 0, if the peer may not touch the array;
/// - odd: one more than the distance from the rank's address to the peer's, a multiple of `PACK_BYTES`;
/// - even: the address, in the rank's device memory, of a word of the first two kinds. That word can
///   be filled in after a graph has captured the launch, but not while the launch runs.
struct Mappings {
  uint64_t input;
  uint64_t output;
};

/// What the flag and pull protocols need to know of one peer, besides its `Outbox`.
struct PeerScratch {
  /// The scratch in which the peer receives from this rank, in calls of even number.
  uint64_t scratch;
  Mappings registered;
};

/// A part of a rank's send buffer in host memory. Only that rank writes it, and its peers poll it.
struct HostSegment {
  /// Like `header` and `step`, it is zero until it is written.
  uint64_t payload[HOST_SEGMENT_PACKS][2];
  /// A copy of the rank's call header.
  uint64_t header;
  /// In the host flag protocol, how many barriers the channel of this number has entered, if that
  /// is more than one.
  uint64_t step;
  uint64_t padding[14];
  /// For each escaped half of a pack: twice the launch's number, plus the half's upper word.
  uint64_t escapes[HOST_SEGMENT_PACKS][2];
};

/// What follows the scratch of the host flag protocol.
struct HostSignals {
  /// A launch's number. It says that the rank's launches before that one have ended.
  uint64_t started;
  /// The `HostSegment`s follow, by number and then by copy.
  uint64_t padding[15];
};

}  // namespace r4d
