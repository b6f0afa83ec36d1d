//! What Rust and the kernels both read. cbindgen turns this file into `kernels/abi.h`.

use bytemuck::Zeroable;

use crate::dtype::{Dtype, Reduce};

/// The most ranks in a group.
pub const MAX_RANKS: usize = 16;
/// The most that one of them talks to.
pub const MAX_PEERS: usize = MAX_RANKS - 1;
/// The most blocks in a launch, and the most slices in a message.
pub const MAX_BLOCKS: usize = 128;
/// The most threads in a block.
pub const MAX_THREADS: u32 = 1024;
/// Kernels move data in packs of this many bytes.
pub const PACK_BYTES: u64 = 16;
/// A Lamport stage has one note byte for this many payload bytes.
pub const BYTES_PER_NOTE: u64 = 8;
/// A greeting is a call's signature above this many low bits of its call number.
pub const GREETING_CALL_BITS: u32 = 12;
/// The most packs that a slice of the compressed all-reduce takes in a step.
pub const WHT6_TILE_PACKS: u32 = 1024;
/// The longest row that can be normalised, in packs.
pub const NORM_ROW_PACKS: u32 = 2048;
/// The sampler keeps this many tokens of each row.
pub const CANDIDATES: usize = 32;
/// Packs that the sampler sends for a row: the candidates, and what the ranks must agree on.
pub const SAMPLE_ROW_PACKS: u32 = 17;

/// A wait reached its deadline.
pub const FAULT_TIMEOUT: u8 = 1;
/// A peer made another call.
pub const FAULT_MISMATCH: u8 = 2;
/// The host set the abort word.
pub const FAULT_ABORTED: u8 = 3;
/// A peer's wait for this rank reached its deadline.
pub const FAULT_LEFT_BEHIND: u8 = 4;
/// A launch began before this rank's last one had ended.
pub const FAULT_OVERLAP: u8 = 5;
/// A peer left the group before it had done its part in the call.
pub const FAULT_DEPARTED: u8 = 6;
/// The process was interrupted during a wait, as by Ctrl-C.
pub const FAULT_INTERRUPTED: u8 = 7;

/// What an interrupt adds to `Watch::events`. The bits below it stand for the ranks.
pub const ONE_INTERRUPT: u32 = 1 << MAX_RANKS;

/// Why a group stopped working. It travels as one 8-byte word, which is zero while all is well.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, Zeroable)]
pub struct Fault {
    pub kind: u8,
    /// The `Algorithm` that was running.
    pub algorithm: u8,
    /// The rank that was waited for.
    pub awaited: u8,
    /// 0 if this rank found the fault, or else one more than the rank that did.
    pub relayed_from: u8,
    pub call: u32,
}

/// Host memory that kernels reach, so the host needs no synchronisation to use it.
#[repr(C)]
pub struct Watch {
    /// A `Fault`, written by kernels.
    pub fault: u64,
    /// Written by the host; not zero ends every wait.
    pub abort: u64,
    /// Written by the host.
    pub timeout_ns: u64,
    /// An `Outcome`, written by the `agree` kernel.
    pub outcome: u64,
    /// Written by the host: a bit for each rank that has left the group, and above those, a count of
    /// the interrupts.
    pub events: u64,
    /// Written by the host before `events`: a bit for each rank that left by closing.
    pub closed: u64,
}

/// What a rank brings to the `agree` kernel.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    /// Whether this rank's host waits for the `Outcome`.
    pub listens: u32,
    /// Whether this rank wants the others to stop.
    pub stops: u32,
    /// These must be alike on all ranks.
    pub words: [u64; 5],
}

/// What all the ranks' `Terms` come to. Ranks are counted from 1 here, and 0 is none.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, Zeroable)]
pub struct Outcome {
    pub all_listen: u16,
    pub stopper: u16,
    pub dissenter: u16,
    /// The index of a word on which `dissenter` differs.
    pub word: u16,
}

/// Where one peer signals one slice of this rank. It is all zero between launches.
#[repr(C)]
pub struct Mailbox {
    pub step: u64,
    /// The peer's `Offer`, with 1 in place of 0.
    pub input: u64,
    pub output: u64,
    pub padding: u64,
}

/// The start of the memory in which a rank receives. Its Lamport stages follow.
#[repr(C)]
pub struct Control {
    /// This rank's sticky `Fault`.
    pub fault: u64,
    /// A `Fault` that a peer found.
    pub notice: u64,
    /// Keeps the words that every launch loads apart from those that every launch writes.
    pub padding: [u64; 14],
    /// The first counts the blocks of this rank's current launch that have yet to end.
    pub unfinished: [u32; 32],
    /// By parity, then lane.
    pub greetings: [[u64; MAX_RANKS]; 2],
    /// By parity, then lane, then slice.
    pub mailboxes: [[[Mailbox; MAX_BLOCKS]; MAX_RANKS]; 2],
}

/// The memory in which one rank receives, at this rank's addresses.
#[derive(Clone, Copy, Debug, Default, Zeroable)]
pub struct Inbox {
    /// A `Control`, then two Lamport stages for each lane.
    pub control: u64,
    /// Two slots for each lane.
    pub scratch: u64,
}

/// Where this rank greets one peer and sends it Lamport payload, in calls of even number. Kernels
/// could work it out from the `Neighbour`, but not as soon.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Outbox {
    pub stage: u64,
    /// A word of `Control::greetings`.
    pub greeting: u64,
}

/// What else this rank knows of one peer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Neighbour {
    /// Its `Control`.
    pub control: u64,
    /// This rank's scratch slot there, in calls of even number.
    pub slot: u64,
    pub offer: Offer,
}

/// A rank's arrays at one peer's addresses, or 0 for an array that the peer may not touch.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Offer {
    pub input: u64,
    pub output: u64,
}

/// The rest of an all-reduce with a norm. The input holds `rows` rows. Absent arrays are 0.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Norm {
    pub residual: u64,
    pub weight: u64,
    pub residual_out: u64,
    /// If present, the output is fp8.
    pub scale_out: u64,
    pub rows: u32,
    pub row_packs: u32,
    pub eps: f32,
    /// Added to each weight.
    pub weight_offset: f32,
}

/// Rows of an array, which may run backwards or coincide.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Strided {
    pub first: u64,
    /// In bytes, modulo 2^64.
    pub stride: u64,
}

/// The sampler's bias, which follows from each row's previous token.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Markov {
    pub previous: Strided,
    pub cache: Strided,
    pub slot_of_token: u64,
    pub w1: u64,
    pub w2: u64,
    /// Rows of `slot_of_token` and `w1`; 0 if there is no bias.
    pub tokens: u32,
    /// Rows of `cache`.
    pub slots: u32,
    /// Bytes in a row of `w1` or `w2`.
    pub factor_bytes: u32,
    /// Bytes in an element of `previous` and of `slot_of_token`: 4 or 8.
    pub previous_bytes: u16,
    pub slot_bytes: u16,
}

/// Where the sampler's blocks leave their candidates for the last of them.
#[repr(C)]
pub struct Tally {
    /// By row, the tiles that have finished. All zero between launches.
    pub finished: [u32; MAX_BLOCKS],
    /// By block.
    pub candidates: [[u64; CANDIDATES]; MAX_BLOCKS],
}

/// The sampler's arguments. `Launch::slices` tiles share each row.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Sampling {
    pub logits: Strided,
    pub keys: u64,
    /// 0 if every row samples.
    pub sample: u64,
    pub token: u64,
    pub ids: u64,
    pub q: u64,
    pub error: u64,
    /// A `Tally`.
    pub tally: u64,
    pub step: u64,
    pub temperature: f32,
    pub rows: u32,
    /// This rank's shard has the `width` ids from `offset` on.
    pub offset: u32,
    pub width: u32,
    pub markov: Markov,
}

/// What only some kernels take.
#[repr(C)]
#[derive(Clone, Copy)]
pub union Extra {
    pub terms: Terms,
    pub norm: Norm,
}

/// The one argument of every kernel. Each cache line of it that a kernel reads costs about a tenth of
/// a microsecond, so all that a short Lamport call needs comes first. Each 200 bytes that the driver
/// copies cost the host as much, so what most calls leave unused comes last.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Launch {
    pub input: u64,
    pub output: u64,
    /// In the message; for a reduce-scatter or an all-gather, in one shard.
    pub bytes: u64,
    /// Bytes from one shard to the next.
    pub stride: u64,
    /// What all ranks must agree on, with the low `GREETING_CALL_BITS` clear. Never zero.
    pub signature: u64,
    /// `MAX_BLOCKS` copies of the number of calls so far, as `u32`.
    pub seq: u64,
    /// This rank's `Inbox::control`.
    pub control: u64,
    pub rank: u16,
    pub dtype: Dtype,
    pub reduce: Reduce,
    /// Payload bytes in a Lamport stage.
    pub stage_bytes: u32,
    /// By peer, in rank order.
    pub outboxes: [Outbox; MAX_PEERS],
    pub world: u32,
    /// Packs that a slice sends to each peer in one step.
    pub tile_packs: u32,
    /// How many slices share the message; a block works through whole slices.
    pub slices: u32,
    /// Whether the ranks exchange an `Offer`. Bare ranks do not.
    pub settles: u32,
    /// This rank's `Inbox::scratch`.
    pub scratch: u64,
    /// Bytes in a scratch slot.
    pub slot_bytes: u64,
    /// A `Watch`.
    pub watch: u64,
    /// `control` as a multicast address, or 0 if there is none.
    pub multicast: u64,
    /// An `Algorithm`, for fault reports.
    pub algorithm: u8,
    pub root: u8,
    pub extra: Extra,
    /// By peer, in rank order.
    pub neighbours: [Neighbour; MAX_PEERS],
    pub sampling: Sampling,
}
