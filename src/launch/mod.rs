//! From a call to a kernel launch, the same for both doors.

mod array;
mod faults;
mod plan;
mod program;
pub mod watch;

use std::mem::offset_of;

pub use array::Array;
pub use faults::Departure;
pub use plan::{Plan, useful_slot_bytes};
pub use program::Program;
pub use watch::Watcher;

use crate::algorithm::Algorithm;
use crate::dtype::{Dtype, Reduce};
use crate::error::Result;
use crate::platform::abi::{
    BYTES_PER_NOTE, Control, Extra, GREETING_CALL_BITS, Inbox, Launch, MAX_BLOCKS, MAX_RANKS,
    Neighbour, Offer, Outbox, PACK_BYTES, Terms,
};
use crate::platform::{Kernel, Stream};

const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;

/// Bytes that an `Inbox::control` needs for `lanes` lanes.
pub const fn control_bytes(lanes: u64, stage_bytes: u64) -> u64 {
    size_of::<Control>() as u64 + lanes * 2 * (stage_bytes + stage_bytes / BYTES_PER_NOTE)
}

/// One rank's view of the memory through which its group talks.
#[derive(Clone, Copy)]
pub struct Group<'a> {
    pub program: &'static Program,
    pub watcher: &'a Watcher,
    pub rank: u32,
    pub inboxes: &'a [Inbox],
    /// The most ranks that may be on one device; alike on all.
    pub sharers: u32,
    /// This rank's `Inbox::control` as a multicast address, or 0.
    pub multicast: u64,
    pub seq: u64,
    pub stage_bytes: u64,
    pub slot_bytes: u64,
    /// Whether the driver may be given only the part of the `Launch` that the kernel reads. A graph
    /// keeps its copy of the argument, so captured launches give all of it.
    pub trims_argument: bool,
}

/// What a kernel is to do. `Launch` explains the fields.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub algorithm: Algorithm,
    pub dtype: Dtype,
    pub reduce: Reduce,
    pub input: u64,
    pub output: u64,
    pub bytes: u64,
    pub root: u32,
    /// `None` on all ranks or on none.
    pub offers: Option<&'a [Offer; MAX_RANKS]>,
    pub terms: Terms,
    /// Whether it needs the instance that serves any rank count.
    pub is_unusual: bool,
}

impl Call<'_> {
    /// A sum, or a plain move.
    pub fn new(algorithm: Algorithm, dtype: Dtype, input: u64, output: u64, bytes: u64) -> Self {
        Self {
            algorithm,
            dtype,
            reduce: Reduce::Sum,
            input,
            output,
            bytes,
            root: 0,
            offers: None,
            terms: Terms::default(),
            is_unusual: false,
        }
    }

    pub fn agree(terms: Terms) -> Self {
        Self { terms, ..Self::new(Algorithm::Agree, Dtype::U8, 0, 0, 0) }
    }

    /// From the top: 38 bits of length, 6 of algorithm, 4 of dtype, 4 of reduction, and room for the
    /// call number. The length is what `remains`, so that the pieces of a message differ. The slot size
    /// is mixed into it, since bare ranks have not agreed on theirs.
    fn signature(&self, remains: u64, slot_bytes: u64) -> u64 {
        let length = remains ^ (slot_bytes / PACK_BYTES).wrapping_mul(MIXER);
        let signature = (length << 6 | (self.algorithm as u64 + 1)) << 4 | self.dtype as u64;
        (signature << 4 | self.reduce as u64) << GREETING_CALL_BITS
    }
}

impl Group<'_> {
    pub fn world(&self) -> u32 {
        self.inboxes.len() as u32
    }

    /// Launches `call`, unless the group has failed. A Lamport message runs in pieces of a stage.
    ///
    /// # Safety
    /// The group's memory and the call's arrays have the sizes given, and outlive the kernel.
    pub unsafe fn launch(&self, call: &Call, stream: Stream) -> Result<()> {
        self.admit(call, call.bytes)?;
        let mut launch = self.argument(call);
        self.address(call, &mut launch);
        let piece = call.algorithm.piece_bytes(self.world().into(), self.stage_bytes);
        // The instances for a fixed rank count take only whole packs, and count them in 32 bits.
        let is_usual = (call.input | call.output | call.bytes).is_multiple_of(PACK_BYTES)
            && (1..1 << 35).contains(&call.bytes);
        let (mut done, used) = (0, self.argument_bytes(call));
        while done < call.bytes.max(1) {
            (launch.input, launch.output) = (call.input + done, call.output + done);
            launch.signature = call.signature(call.bytes - done, self.slot_bytes);
            launch.bytes = piece.min(call.bytes - done);
            let plan = Plan::new(self, call.algorithm, launch.bytes);
            (launch.slices, launch.tile_packs) = (plan.slices, plan.tile_packs);
            let kernel = self.kernel(call, !is_usual || plan.has_loops());
            // SAFETY: the plan fits the slots and stages, and the caller vouches for the rest.
            unsafe { self.program.device().launch(kernel, plan.grid, &launch, used, stream) }?;
            done += piece;
        }
        // On the CPU the kernels have run by now.
        self.watcher.check()
    }

    /// Launches a Lamport kernel that sends `row_bytes` for each of `rows`, in pieces of whole rows.
    /// `complete(launch, first row, rows)` fills in a piece. All ranks must give the same `terms`.
    ///
    /// # Safety
    /// As for `launch`, and a stage holds a row.
    pub unsafe fn launch_rows(
        &self,
        call: &Call,
        terms: &[u64],
        rows: u64,
        row_bytes: u64,
        stream: Stream,
        complete: impl Fn(&mut Launch, u64, u32) -> Plan,
    ) -> Result<()> {
        let mix = |digest: u64, term: &u64| (digest ^ term).wrapping_mul(MIXER).rotate_left(32);
        let digest = terms.iter().fold(call.algorithm as u64, mix);
        if rows == 0 {
            // The ranks must still meet, or one that has rows would pair with our next call.
            let terms = Terms { words: [digest; 5], ..Terms::default() };
            // SAFETY: it touches only the group's memory.
            return unsafe { self.launch(&Call::agree(terms), stream) };
        }
        self.admit(call, rows * row_bytes)?;
        let mut launch = self.argument(call);
        self.address(call, &mut launch);
        let (kernel, used) = (self.kernel(call, call.is_unusual), self.argument_bytes(call));
        let piece = (self.stage_bytes / row_bytes).min(MAX_BLOCKS as u64);
        for first in (0..rows).step_by(piece as usize) {
            let count = piece.min(rows - first);
            launch.signature = call.signature(digest ^ (rows - first), self.slot_bytes);
            launch.bytes = count * row_bytes;
            let plan = complete(&mut launch, first, count as u32);
            launch.slices = plan.slices;
            // SAFETY: the piece fits a stage, and the caller vouches for the rest.
            unsafe { self.program.device().launch(kernel, plan.grid, &launch, used, stream) }?;
        }
        self.watcher.check()
    }

    /// Where this rank writes at each peer.
    #[inline(always)]
    fn address(&self, call: &Call, launch: &mut Launch) {
        let (rank, own) = (u64::from(self.rank), self.rank as usize);
        for (peer, inbox) in self.inboxes.iter().enumerate().filter(|(peer, _)| *peer != own) {
            let lane_there = rank - u64::from(peer < own);
            let lane = peer - usize::from(peer > own);
            launch.outboxes[lane] = Outbox {
                stage: inbox.control + control_bytes(lane_there, self.stage_bytes),
                greeting: inbox.control + offset_of!(Control, greetings) as u64 + 8 * lane_there,
            };
            launch.neighbours[lane] = Neighbour {
                control: inbox.control,
                slot: inbox.scratch + 2 * lane_there * self.slot_bytes,
                offer: call.offers.map(|offers| offers[peer]).unwrap_or_default(),
            };
        }
    }

    /// How much of the `Launch` the kernel reads.
    #[inline(always)]
    fn argument_bytes(&self, call: &Call) -> usize {
        match self.trims_argument && call.algorithm != Algorithm::SampleTop32 {
            true => {
                offset_of!(Launch, neighbours) + (self.inboxes.len() - 1) * size_of::<Neighbour>()
            }
            false => size_of::<Launch>(),
        }
    }

    fn kernel(&self, call: &Call, is_unusual: bool) -> Kernel {
        let world = if is_unusual { 1 } else { self.world() };
        self.program.kernel(call.algorithm, call.dtype, call.reduce, world)
    }

    /// Refuses the call if the group has failed.
    #[inline(always)]
    fn admit(&self, call: &Call, bytes: u64) -> Result<()> {
        let (name, dtype) = (call.algorithm.name(), call.dtype.name());
        self.watcher.check()?;
        log::debug!("rank {}: {name} on {bytes} bytes of {dtype}", self.rank);
        Ok(())
    }

    /// Most of the kernel's argument. `address` fills in the peers in place, which saves a copy.
    #[inline(always)]
    fn argument(&self, call: &Call) -> Launch {
        let own = self.inboxes[self.rank as usize];
        Launch {
            input: call.input,
            output: call.output,
            bytes: 0,
            stride: call.bytes,
            signature: 0,
            seq: self.seq,
            control: own.control,
            scratch: own.scratch,
            rank: self.rank as u16,
            world: self.world(),
            stage_bytes: self.stage_bytes as u32,
            tile_packs: 0,
            slices: 0,
            settles: call.offers.is_some().into(),
            slot_bytes: self.slot_bytes,
            outboxes: Default::default(),
            neighbours: Default::default(),
            watch: self.watcher.address(),
            multicast: self.multicast,
            algorithm: call.algorithm as u8,
            dtype: call.dtype,
            reduce: call.reduce,
            root: call.root as u8,
            extra: Extra { terms: call.terms },
            sampling: Default::default(),
        }
    }
}
