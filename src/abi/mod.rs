//! What Rust and the kernels both read. cbindgen turns this module into `kernels/abi.h`.

mod arguments;

use std::mem::offset_of;

pub use arguments::{r4d_markov, r4d_rmsnorm, r4d_sampling};
use bytemuck::{Pod, Zeroable};

use crate::dtype::{Dtype, Reduce};

/// The most ranks in a group.
pub const MAX_RANKS: usize = 16;
/// The most peers that a rank has.
pub const MAX_PEERS: usize = MAX_RANKS - 1;
/// The most ranks that the pull protocol serves.
pub const MAX_PULL_RANKS: usize = 8;
/// The most blocks in a launch, and the most channels in a message.
pub const MAX_BLOCKS: usize = 128;
/// The most threads in a block.
pub const MAX_THREADS: u32 = 1024;
/// Kernels move data in packs, which are vectors of this many bytes.
pub const PACK_BYTES: u64 = 16;
/// The Lamport buffers are interleaved in lines of this many bytes.
pub const LAMPORT_LINE_BYTES: u32 = 512;
/// A Lamport buffer has one escape byte for this many payload bytes.
pub const BYTES_PER_ESCAPE: u64 = 8;
/// A call header is the call's signature, above this many low bits of the call number.
pub const HEADER_CALL_BITS: u32 = 12;
/// How many outboxes `Launch::outboxes` holds.
pub const NEAR_OUTBOXES: usize = 7;
/// The size of `Tail`, in 8-byte words.
pub const TAIL_WORDS: usize = 106;
/// The most packs that a channel of the compressed all-reduce takes in a step.
pub const WHT6_TILE_PACKS: u32 = 1024;
/// The most packs, of all ranks' tiles together, in a step of the compressed two-shot.
pub const WHT6_STEP_PACKS: u32 = 4096;
/// The host protocols keep this many copies of each `HostSegment`.
pub const HOST_SEGMENT_COPIES: u32 = 8;
/// The host flag protocol keeps this many copies of its scratch.
pub const HOST_SCRATCH_COPIES: u32 = 4;
/// The steps of a channel take turns among this many places in a copy of that scratch.
pub const HOST_PLACES: u32 = 3;
/// The packs of payload in a `HostSegment`.
pub const HOST_SEGMENT_PACKS: usize = 32;
/// A tile of the Lamport broadcast has a pack for each thread of this many warps.
pub const BROADCAST_TILE_WARPS: u32 = 16;
/// The most arrays that one launch gathers under one list of sizes.
pub const LAUNCH_ARRAYS: usize = 4;
/// The length of `ShardArguments::starts`.
pub const SHARD_STARTS: usize = MAX_RANKS + 1;
/// The longest row that can be normalised, in packs.
pub const NORM_ROW_PACKS: u32 = 2048;
/// The two-shot norm deals a row out to the ranks in segments of at most this many packs.
pub const NORM_SEGMENT_PACKS: u32 = 32;
/// The packs of a row that share an fp8 scale, if the call has a group size.
pub const NORM_GROUP_PACKS: u32 = 16;
/// The sampler keeps this many tokens of each row.
pub const CANDIDATES: usize = 32;
/// Packs that the sampler sends for a row: the candidates, and what the ranks must agree on.
pub const SAMPLE_ROW_PACKS: u32 = 18;

/// In `Launch::options`: each channel begins with an exchange of registered addresses.
pub const EXCHANGES_ADDRESSES: u16 = 1;
/// In `Launch::options`: the transport allows a rank to discard scratch from its cache.
pub const MAY_DISCARD: u16 = 2;
/// In `Launch::options`: the flags that hand registered arrays to the peers, and back, need a fence.
pub const FENCES_ZERO_COPY: u16 = 4;
/// In `Launch::options`: a launch begins with a fence. Only instances for any rank count read this.
pub const FENCES_ROUNDS: u16 = 8;
/// In `Launch::options`: a launch gives its PDL trigger at once. See `EarlyTrigger`.
pub const TRIGGERS_EARLY: u16 = 16;
/// In `Launch::options`: the norm has a residual in and out, 16-bit weights, and no fp8.
pub const HAS_PLAIN_NORM: u16 = 32;
/// In `Launch::options`: a Lamport kernel has so many warps that they must not all poll the call headers.
pub const HAS_LARGE_BLOCKS: u16 = 64;

/// A wait reached its deadline.
pub const FAULT_TIMEOUT: u8 = 1;
/// A peer made another call.
pub const FAULT_MISMATCH: u8 = 2;
/// The application aborted.
pub const FAULT_ABORTED: u8 = 3;
/// A peer's wait for this rank reached its deadline.
pub const FAULT_LEFT_BEHIND: u8 = 4;
/// A launch began before this rank's last one had ended.
pub const FAULT_OVERLAP: u8 = 5;
/// A peer left the group before it had done its part in the call.
pub const FAULT_DEPARTED: u8 = 6;
/// The process was interrupted during a wait, as by Ctrl-C.
pub const FAULT_INTERRUPTED: u8 = 7;

/// What an interrupt adds to `StatusWords::events`. The bits below it stand for the ranks.
pub const ONE_INTERRUPT: u32 = 1 << MAX_RANKS;

/// Why a group stopped working. It travels as one 8-byte word, which is zero while all is well.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Fault {
    pub kind: u8,
    /// The `Launch::kernel` that was running.
    pub kernel: u8,
    /// The rank that was waited for.
    pub awaited: u8,
    /// 0 if this rank found the fault, or else one more than the rank that found it.
    pub relayed_from: u8,
    pub call: u32,
}

/// Pinned host memory that kernels reach, so the host needs no synchronisation to use it.
#[repr(C)]
pub struct StatusWords {
    /// A `Fault`, written by kernels.
    pub fault: u64,
    /// Written by the host. Any value but zero ends every wait.
    pub abort: u64,
    /// Written by the host.
    pub timeout_ns: u64,
    /// A `BarrierResult`, written by the barrier kernel.
    pub barrier_result: u64,
    /// Written by the host: a bit for each rank that has left the group, and above those bits, a count
    /// of the interrupts.
    pub events: u64,
    /// Written by the host before `events`: a bit for each rank that left by closing.
    pub closed: u64,
}

/// What a rank gives the barrier kernel.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct BarrierArguments {
    /// Whether this rank's host waits for the `BarrierResult`.
    pub awaits_result: u32,
    /// Whether this rank wants the others to stop.
    pub requests_stop: u16,
    /// Whether the kernel is to do nothing if `Counters::no_host_waited`. The launch before it must
    /// be a chunk of a broadcast.
    pub is_for_callbacks: u16,
    /// These must be equal on all ranks.
    pub words: [u64; 5],
}

/// What the barrier kernel found. Ranks are counted from 1 here, and 0 means none.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct BarrierResult {
    /// Whether every rank has `awaits_result`.
    pub all_await: u16,
    pub stopping_rank: u16,
    pub differing_rank: u16,
    /// The index of a word in which `differing_rank` differs.
    pub word: u16,
}

/// Where one peer signals one channel of this rank. It is all zero between launches.
#[repr(C)]
pub struct ChannelFlag {
    /// How many barriers the peer has entered.
    pub step: u64,
    /// The peer's arrays at this rank's addresses, or 1 for one that is not registered.
    pub input: u64,
    pub output: u64,
    pub padding: u64,
}

/// Where one peer signals one channel of this rank, in the pull protocol.
#[repr(C)]
pub struct Handshake {
    /// The peer's call header, and its arrays at this rank's addresses. They are zero between launches.
    pub header: u64,
    pub input: u64,
    pub output: u64,
    /// The channel's `LocalState::pulls`, as of the last launch that the peer has finished.
    pub done: u64,
}

/// The words that peers write to a rank. The rank's Lamport buffers follow this struct.
#[repr(C)]
pub struct Control {
    /// A `Fault` that any rank has reported, this one included. Every launch loads it first.
    pub abort_flag: u64,
    /// The host sets it once a peer has left, whose memory may then be unbound from the multicast
    /// address.
    pub multicast_has_ended: u64,
    /// Keeps the words that every launch loads apart from those that every launch writes.
    pub padding: [u64; 14],
    /// The call headers, by parity and then by peer index.
    pub headers: [[u64; MAX_RANKS]; 2],
    /// By parity, then channel, then peer index.
    pub handshakes: [[[Handshake; MAX_PULL_RANKS]; MAX_BLOCKS]; 2],
    /// By parity, then peer index, then channel.
    pub flags: [[[ChannelFlag; MAX_BLOCKS]; MAX_RANKS]; 2],
}

/// A part of a rank's send buffer in host memory. Only that rank writes it, and its peers poll it.
#[repr(C)]
pub struct HostSegment {
    /// Like `header` and `step`, it is zero until it is written.
    pub payload: [[u64; 2]; HOST_SEGMENT_PACKS],
    /// A copy of the rank's call header.
    pub header: u64,
    /// In the host flag protocol, how many barriers the channel of this number has entered, if that
    /// is more than one.
    pub step: u64,
    pub padding: [u64; 14],
    /// For each escaped half of a pack: twice the launch's number, plus the half's upper word.
    pub escapes: [[u64; 2]; HOST_SEGMENT_PACKS],
}

/// What follows the scratch of the host flag protocol.
#[repr(C)]
pub struct HostSignals {
    /// A launch's number. It says that the rank's launches before that one have ended.
    pub started: u64,
    /// The `HostSegment`s follow, by number and then by copy.
    pub padding: [u64; 15],
}

/// What the host protocols keep from one launch to the next.
#[repr(C)]
pub struct HostState {
    /// For each block, a copy of the number of their launches so far.
    pub launches: [u64; MAX_BLOCKS],
    /// By copy, how many segments its last launch wrote.
    pub segments: [u32; HOST_SEGMENT_COPIES as usize],
    /// Whether the rank's last round was of another protocol.
    pub follows_other_protocol: u32,
}

/// Counters that only their own rank touches, in every launch. In the bare API, they lie in the
/// application's `seq` array.
#[repr(C)]
pub struct Counters {
    /// For each block, a copy of the number of calls so far.
    pub calls: [u32; MAX_BLOCKS],
    /// How many blocks of the current launch have yet to end.
    pub unfinished: u32,
    /// Whether the last barrier had `awaits_result` on no rank. It is the same on all ranks. After a
    /// broadcast's first barrier, it means that no rank has a progress callback.
    pub no_host_waited: u8,
}

/// Where the sampler's blocks leave their candidates for the last block of each row.
#[repr(C)]
pub struct SamplerState {
    /// By row, how many tiles have finished. It is all zero between launches.
    pub finished: [u32; MAX_BLOCKS],
    /// By block.
    pub candidates: [[u64; CANDIDATES]; MAX_BLOCKS],
}

/// The rest of what only its own rank touches. Kernels use atomics on it and on `Counters`, so both
/// lie in the rank's own device memory, whatever the transport.
#[repr(C)]
pub struct LocalState {
    /// This rank's sticky `Fault`.
    pub fault: u64,
    /// The host sets it on an abort, for the kernels that do not begin with `Control::abort_flag`.
    pub has_aborted: u64,
    pub padding: [u64; 14],
    /// By channel, how many launches of the pull protocol have used it.
    pub pulls: [u64; MAX_BLOCKS],
    pub sampler: SamplerState,
    pub host: HostState,
}

/// Where this rank writes its call header and its Lamport payload at one peer, in calls of even
/// number.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Outbox {
    pub lamport_buffer: u64,
    /// A word of `Control::headers`.
    pub header: u64,
}

/// Where one peer has mapped a rank's two arrays. Each word is one of these:
/// - 0, if the peer may not touch the array;
/// - odd: one more than the distance from the rank's address to the peer's, a multiple of `PACK_BYTES`;
/// - even: the address, in the rank's device memory, of a word of the first two kinds. That word can
///   be filled in after a graph has captured the launch, but not while the launch runs.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Mappings {
    pub input: u64,
    pub output: u64,
}

impl Mappings {
    /// The word for an array that lies at `own` here, and at `at_peer` for the peer.
    pub fn word(own: u64, at_peer: u64) -> u64 {
        at_peer.wrapping_sub(own).wrapping_add(1)
    }
}

/// What the flag and pull protocols need to know of one peer, besides its `Outbox`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct PeerScratch {
    /// The scratch in which the peer receives from this rank, in calls of even number.
    pub scratch: u64,
    pub registered: Mappings,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct NormArguments {
    pub call: r4d_rmsnorm,
    /// 1 makes a row's scale `peak * (1 / 448)` in place of `peak / 448`, which can differ in the last
    /// bit. The bare entry's applications multiply in their own kernels.
    pub multiplies: u32,
    /// `call.eps`, rounded.
    pub eps: f32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct SamplerArguments {
    /// Its `markov` points to host memory, so kernels only compare that with null.
    pub call: r4d_sampling,
    pub markov: r4d_markov,
}

/// An array that is gathered or scattered by `ShardArguments::starts`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct ShardedArray {
    pub row_bytes: u64,
    /// The array that has every rank's shard, and the one that has only this rank's.
    pub joined: u64,
    pub own: u64,
    /// The pack of the message at which this array begins, or all ones if there is no such array.
    pub first_pack: u32,
    pub padding: u32,
}

/// For shards that differ in length, or that are not contiguous. `kernels/core/shards.h` explains it.
///
/// The instances for a fixed rank count also get the launch's part of `ShardedArray::own` as
/// `Launch::input`, and the number of packs in that part as the low half of `Launch::stride`. In the
/// first launch of a message of several runs, the high half is `run_packs`, and `Launch::output` is
/// `ShardedArray::joined`. Otherwise the high half is 0.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct ShardArguments {
    /// 2^63 over `run_packs`, rounded up. Both are 0 if a shard is a single run.
    pub run_reciprocal: u64,
    pub run_packs: u32,
    /// The pack of the message at which this launch begins.
    pub first_pack: u32,
    /// In one run of the joined array.
    pub rows: u32,
    /// By rank, the first row of its shard. `rows` follows the last.
    pub starts: [u32; SHARD_STARTS],
    pub arrays: [ShardedArray; LAUNCH_ARRAYS],
}

/// The end of a `Launch`. It begins with the op's own arguments, if the op has any. Arrays with an
/// element for each peer follow those, at `Launch::peer_scratch_at` and `Launch::outboxes_at`.
#[repr(C)]
#[derive(Clone, Copy)]
pub union Tail {
    pub words: [u64; TAIL_WORDS],
    pub barrier: BarrierArguments,
    pub norm: NormArguments,
    pub sampler: SamplerArguments,
    pub shards: ShardArguments,
}

/// The one argument of every kernel.
///
/// Each cache line of it that a kernel reads costs about 0.1 microseconds, so all that a short
/// Lamport call needs comes first. On Hopper the first line ends before `signature`, and has all that the
/// first loads need. Each 200 bytes that the driver copies cost the host 0.1 microseconds too, so the
/// tail is packed, and the driver gets only the part that is used.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Launch {
    pub input: u64,
    /// The length of the message; if the op has a shard for each rank, of one shard.
    pub bytes: u64,
    /// Bytes from one shard to the next. The norm has the bytes of a row here, and the number of rows
    /// in the high half.
    pub stride: u64,
    /// This rank's `Counters`.
    pub counters: u64,
    /// This rank's `Control`.
    pub control: u64,
    pub rank: u8,
    pub world: u8,
    pub dtype: Dtype,
    pub reduce: Reduce,
    /// `EXCHANGES_ADDRESSES` and the bits that follow it.
    pub options: u16,
    /// The payload in one Lamport buffer, in KiB.
    pub lamport_kib: u16,
    /// What all ranks must agree on, with the low `HEADER_CALL_BITS` clear. It is never zero.
    pub signature: u64,
    pub output: u64,
    /// By peer index, if there are few enough peers.
    pub outboxes: [Outbox; NEAR_OUTBOXES],
    /// Packs that a channel sends to each peer in one step.
    pub tile_packs: u32,
    /// How many channels share the message. A block works through whole channels.
    pub channels: u32,
    /// The offset in this struct of every peer's `Outbox`: that of `outboxes`, or one in the tail.
    pub outboxes_at: u16,
    /// The offset in this struct of every peer's `PeerScratch`. Lamport kernels get none.
    pub peer_scratch_at: u16,
    /// The kernel's number, for fault reports.
    pub kernel: u8,
    pub root: u8,
    /// The most ranks that may be on one GPU, and so share its link to host memory.
    pub ranks_per_gpu: u8,
    /// This rank's scratch: two buffers for each peer index. A communicator has a spare pair behind those.
    pub scratch: u64,
    /// Bytes in one scratch buffer.
    pub scratch_bytes: u64,
    /// This rank's `StatusWords`.
    pub status: u64,
    /// This rank's `LocalState`.
    pub local_state: u64,
    /// `control` as a multicast address, or 0 if there is none.
    pub multicast: u64,
    pub tail: Tail,
}

// Every packed field has room for all its values.
const _: () = {
    // Each of these is written with one store, which no link splits.
    assert!(size_of::<Fault>() == 8 && size_of::<BarrierResult>() == 8);
    // `Fault::relayed_from` is the largest field that holds a rank.
    assert!(MAX_RANKS <= u8::MAX as usize);
    // Kernels read 32 bits of `StatusWords::events`, and compare 4 bits of its interrupt count.
    assert!(MAX_RANKS + 4 <= 32);
    assert!(size_of::<BarrierArguments>().is_multiple_of(PACK_BYTES as usize));
    assert!(SAMPLE_ROW_PACKS as u64 * PACK_BYTES == 8 * CANDIDATES as u64 + 32);
    // Lamport buffers follow a `Control`, and headers are loaded two at a time.
    assert!(size_of::<Control>().is_multiple_of(128));
    assert!(size_of::<HostSegment>().is_multiple_of(128) && size_of::<HostSignals>() == 128);
    assert!(offset_of!(Control, headers).is_multiple_of(PACK_BYTES as usize));
    assert!(size_of::<Launch>() <= u16::MAX as usize);
    assert!(size_of::<Tail>() == 8 * TAIL_WORDS);
    // The fields after the outboxes fit one line of NVIDIA's constant cache.
    assert!(offset_of!(Launch, tail) - offset_of!(Launch, tile_packs) <= 64);
};
