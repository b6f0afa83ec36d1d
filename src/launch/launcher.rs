//! The one launcher: it cuts a call into pieces, plans each piece, and launches it.

use super::code::Code;
use super::group::{Group, MAX_ARGUMENT_BYTES};
use super::plan::{self, Protocol, Work};
use super::signature::signature;
use crate::abi::{
    EXCHANGES_ADDRESSES, HAS_LARGE_BLOCKS, Launch, MAX_RANKS, Mappings, TRIGGERS_EARLY,
};
use crate::dtype::{Dtype, Reduce};
use crate::error::Result;
use crate::platform::Stream;

/// How long a message is, and so where the launcher may cut it.
#[derive(Clone, Copy)]
pub enum Extent {
    /// `Launch::bytes` of the whole message.
    Bytes(u64),
    /// At least one row of `cols` elements. A Lamport kernel sends `row_bytes` for each row.
    Rows { rows: u64, cols: u64, row_bytes: u64 },
}

/// An op's own arguments, once they have been checked.
pub trait Arguments {
    /// How many bytes at the start of `Launch::tail` `write` fills.
    const TAIL_BYTES: usize = 0;

    fn extent(&self) -> Extent;

    /// The `signature::digest` of whatever else must be equal on all ranks.
    fn digest(&self) -> u64 {
        0
    }

    /// Whether the arrays suit an instance for a fixed rank count. See `kernels/core/arrays.h`.
    fn is_aligned(&self) -> bool {
        false
    }

    /// If the ranks' shards differ in length: how many of the longest would hold them all.
    fn full_shards(&self) -> u32 {
        MAX_RANKS as u32
    }

    /// Where each rank has mapped this rank's registered arrays. It is `None` on all ranks or on none.
    fn registered(&self) -> Option<&[Mappings; MAX_RANKS]> {
        None
    }

    /// Describes one piece to the kernel: `count` bytes or rows, from number `first` on.
    fn write(&self, first: u64, count: u64, launch: &mut Launch);
}

pub const NOTHING_REGISTERED: &[Mappings; MAX_RANKS] =
    &[Mappings { input: 0, output: 0 }; MAX_RANKS];

impl Group<'_> {
    /// Launches a kernel, unless the group has failed. A message that is longer than the
    /// protocol's buffers takes several launches.
    ///
    /// # Safety
    /// The arguments are those that the kernel reads. Their arrays and the group's memory have the
    /// sizes given, and outlive the kernel. A Lamport buffer holds at least one row.
    #[inline]
    pub unsafe fn launch<A: Arguments>(
        &self,
        code: &Code,
        (dtype, reduce): (Dtype, Reduce),
        arguments: &A,
        stream: Stream,
    ) -> Result<()> {
        const { assert!(A::TAIL_BYTES <= MAX_ARGUMENT_BYTES && A::TAIL_BYTES.is_multiple_of(8)) };
        self.status.check()?;
        let (&Code { source, protocol, shots, .. }, limits) = (code, self.limits());
        // A unit is a byte or a row.
        let (units, unit_bytes, piece, cols) = match arguments.extent() {
            Extent::Bytes(bytes) => {
                let (world, buffers) =
                    (self.world().into(), (self.lamport_bytes, self.scratch_bytes));
                (bytes, 1, plan::bytes_per_launch(protocol, shots, world, buffers), None)
            }
            Extent::Rows { rows, cols, row_bytes } => (
                rows,
                row_bytes,
                plan::rows_per_launch(rows, row_bytes, self.lamport_bytes),
                Some(cols),
            ),
        };
        let (name, bytes) = (source.name, units * unit_bytes);
        log::debug!("rank {}: {name} on {bytes} bytes of {}", self.rank, dtype.name());

        // SAFETY: every field is a number, a raw pointer, or an enum that has the value 0.
        let mut launch: Launch = unsafe { std::mem::zeroed() };
        (launch.kernel, launch.dtype, launch.reduce) = (source.number, dtype, reduce);
        let registered = arguments.registered();
        launch.options = registered.map_or(0, |_| EXCHANGES_ADDRESSES) | self.abilities.options();
        launch.options |= if self.triggers_early { TRIGGERS_EARLY } else { 0 };
        let is_flag = protocol == Protocol::Flag;
        let registered =
            (protocol != Protocol::Lamport).then_some(registered.unwrap_or(NOTHING_REGISTERED));
        let used = self.describe(&mut launch, A::TAIL_BYTES, registered);
        let used = if self.trims_argument { used } else { size_of::<Launch>() };
        // Only a flag kernel's instances for any rank count move tiles in long runs, as the CPU needs.
        let needs_any_world = is_flag && limits.is_cpu;
        // Those instances are also the only ones that begin with a fence.
        let needs_any_world = needs_any_world || !self.abilities.rounds_without_fence;
        let may_be_fixed = arguments.is_aligned() && !needs_any_world;

        let (digest, mut first) = (arguments.digest(), 0);
        while first < units.max(1) {
            let (remaining, count) = (units - first, piece.min(units - first));
            arguments.write(first, count, &mut launch);
            launch.bytes = count * unit_bytes;
            launch.signature =
                signature(source, dtype, reduce, digest ^ remaining, self.scratch_bytes);
            let (rows, cols) = cols.map_or((0, 0), |cols| (count as u32, cols));
            let full_shards = arguments.full_shards();
            let work = Work { protocol, shots, bytes: launch.bytes, rows, cols, full_shards };
            let plan = (code.plan)(&limits, &work);
            (launch.channels, launch.tile_packs) = (plan.channels, plan.tile_packs);
            launch.options &= !HAS_LARGE_BLOCKS;
            launch.options |= if plan.has_large_blocks { HAS_LARGE_BLOCKS } else { 0 };
            let fixed_world = (may_be_fixed && !plan.has_loops).then_some(self.world());
            let function = self.program.instance(source, dtype, reduce, fixed_world)?;
            // SAFETY: the plan fits the group's buffers, and the caller vouches for the rest.
            unsafe { self.program.device().launch(function, plan.grid, &launch, used, stream) }?;
            first = first.saturating_add(piece);
        }
        // On the CPU the kernels have run by now.
        self.status.check()
    }
}
