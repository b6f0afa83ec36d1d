//! What the ops on uneven or strided shards share: their checks and their arguments.
//! `kernels/core/shards.h` describes the arrays, their runs, and the message.

use super::constraint::{self as needs, Constraint};
use super::op::Op;
use super::query::Query;
use crate::abi::{LAUNCH_ARRAYS, Launch, PACK_BYTES, ShardArguments, ShardedArray};
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::launch::{Arguments, Array, Extent, MAX_MESSAGE_BYTES, digest};
use crate::platform::{Device, Stream};

/// The most arrays in a list.
pub const MAX_ARRAYS: u64 = 64;
/// Kernels count a message's packs in 31 bits.
const PACKS_LIMIT: u64 = 1 << 31;

pub const MUST_MATCH: &str =
    "the sizes or dim, the rows' lengths, dtype, op and kernel must be the same on all ranks";
pub const CONSTRAINTS: &[Constraint] = &[
    needs::ANY_WORLD,
    Constraint::new(
        "under 256 GiB in all",
        |query| query.bytes() <= MAX_MESSAGE_BYTES,
        needs::length_of,
    ),
    Constraint::new(
        "shards under 32 GiB",
        |query| query.shard_bytes().div_ceil(PACK_BYTES) < PACKS_LIMIT,
        |query| format!("one of {} bytes", query.shard_bytes()),
    ),
];

/// A call of an op that has an `even_form`. The last three slices have an element for each array.
#[derive(Clone, Copy)]
pub struct Shards<'a> {
    pub op: Op,
    pub dtype: Dtype,
    /// By rank, the rows in its shard.
    pub sizes: &'a [u64],
    /// There are several runs only if there is one array, and the sizes are equal.
    pub runs: u64,
    pub row_numels: &'a [u64],
    pub inputs: &'a [u64],
    pub outputs: &'a [u64],
}

impl Shards<'_> {
    /// The other methods rely on this one. It looks at no address.
    pub fn check_shape(&self, world: u32) -> Result<()> {
        let (count, arrays) = (self.sizes.len(), self.row_numels.len());
        ensure!(
            count == world as usize,
            InvalidArgument,
            "there are {count} sizes for {world} ranks"
        );
        let rows: u128 = self.sizes.iter().map(|&size| u128::from(size)).sum();
        ensure!(
            rows <= u32::MAX.into(),
            InvalidArgument,
            "the sizes add up to {rows} rows; the limit is {}",
            u32::MAX
        );
        ensure!(arrays > 0, InvalidArgument, "the list of arrays is empty");
        ensure!(
            arrays == 1 || self.gathers(),
            InvalidArgument,
            "{} takes one array, not {arrays}",
            self.op.name()
        );
        Ok(())
    }

    /// If its `even_form` can serve the call: that op, and the elements in its input.
    pub fn as_even(&self) -> Option<(Op, u64)> {
        let (&[row_numel], 1) = (self.row_numels, self.runs) else { return None };
        let rows = if self.gathers() { self.sizes[0] } else { self.rows() };
        let op = self.op.spec().even_form.filter(|_| self.is_even())?;
        Some((op, rows.saturating_mul(row_numel)))
    }

    /// `query` with this call's lengths.
    pub fn fill_in(&self, query: Query) -> Query {
        let numels = self.row_numels.iter().map(|&row| self.numel(self.rows(), row));
        let packs = self.row_numels.iter().map(|&row| self.message_packs(row));
        let message_bytes = packs.fold(0, u64::saturating_add).saturating_mul(PACK_BYTES);
        let numel = Some(numels.fold(0, u64::saturating_add));
        Query { numel, shard: Some(message_bytes / self.dtype.size()), ..query }
    }

    /// Refuses arrays that a kernel of `rank` could not use.
    pub fn check_arrays(&self, device: &dyn Device, rank: u32, stream: Stream) -> Result<()> {
        let (own_rows, rows_before) =
            (self.sizes[rank as usize], self.sizes[..rank as usize].iter().sum());
        let (input_rows, output_rows) =
            if self.gathers() { (own_rows, self.rows()) } else { (self.rows(), own_rows) };
        let pair = |k: usize| -> Result<_> {
            let array = |name, address, rows| {
                Array::of(name, address, self.numel(rows, self.row_numels[k]), self.dtype)
            };
            let input = array("inp", self.inputs[k], input_rows)?;
            Ok((input, array("out", self.outputs[k], output_rows)?))
        };
        for k in 0..self.row_numels.len() {
            let (input, output) = pair(k)?;
            for Array { name, address, bytes, .. } in [input, output] {
                if bytes > 0 {
                    device.check_array(name, address, bytes, stream)?;
                }
            }
            let (joined, own) = if self.gathers() { (output, input) } else { (input, output) };
            // In several runs, no shard of the joined array is contiguous.
            if self.runs > 1 && self.sizes.len() > 1 {
                output.check_apart(&input)?;
            } else {
                let offset = self.numel(rows_before, self.row_numels[k]) * self.dtype.size();
                joined.check_in_place_or_apart(&own, offset)?;
            }
            for other in 0..k {
                let (other_input, other_output) = pair(other)?;
                let earlier = |array, name| Array { name, ..array };
                output.check_apart(&earlier(other_output, "an earlier out of the list"))?;
                output.check_apart(&earlier(other_input, "an earlier inp of the list"))?;
                input.check_apart(&earlier(other_output, "an earlier out of the list"))?;
            }
        }
        Ok(())
    }

    /// Of all that must be equal on all ranks, besides the op, the dtype and the reduction.
    pub fn digest(&self) -> u64 {
        digest(&[digest(self.sizes), digest(self.row_numels), self.runs])
    }

    /// One for each `LAUNCH_ARRAYS` of the arrays. The call satisfies `CONSTRAINTS`.
    pub fn messages(&self, rank: u32) -> impl Iterator<Item = ShardMessage> {
        (0..self.row_numels.len()).step_by(LAUNCH_ARRAYS).map(move |k| self.message(rank, k))
    }

    fn message(&self, rank: u32, first_array: usize) -> ShardMessage {
        let absent = ShardedArray { first_pack: u32::MAX, ..Default::default() };
        let mut arguments = ShardArguments { arrays: [absent; _], ..Default::default() };
        for (r, &size) in self.sizes.iter().enumerate() {
            arguments.starts[r + 1] = arguments.starts[r] + size as u32;
        }
        let mut packs = 0;
        for (array, k) in arguments.arrays.iter_mut().zip(first_array..self.row_numels.len()) {
            let (input, output) = (self.inputs[k], self.outputs[k]);
            (array.joined, array.own) =
                if self.gathers() { (output, input) } else { (input, output) };
            array.row_bytes = self.row_numels[k].saturating_mul(self.dtype.size());
            array.first_pack = packs as u32;
            packs += self.message_packs(self.row_numels[k]);
        }
        if self.runs > 1 && packs > 0 {
            debug_assert!(self.is_even(), "the kernels take several runs only of equal shards");
            arguments.run_packs = (packs / self.runs) as u32;
            arguments.run_reciprocal = (1u64 << 63).div_ceil(packs / self.runs);
        }

        let [ShardedArray { row_bytes, joined, own, .. }, second, ..] = arguments.arrays;
        let packs_in = |rows| self.numel(rows, row_bytes) / PACK_BYTES;
        let is_aligned = second.first_pack == u32::MAX
            && (row_bytes | joined | own).is_multiple_of(PACK_BYTES)
            && (1..PACKS_LIMIT).contains(&packs_in(self.rows()));
        if is_aligned {
            let row_packs = (row_bytes / PACK_BYTES) as u32;
            arguments.starts = arguments.starts.map(|row| row * row_packs);
            arguments.arrays[0].row_bytes = PACK_BYTES;
        }
        arguments.rows = arguments.starts[self.sizes.len()];
        let own_packs = packs_in(self.sizes[rank as usize]);
        let full_shards = self.rows().div_ceil(self.most_rows().max(1)).max(1) as u32;
        ShardMessage { arguments, packs, own_packs, is_aligned, full_shards, digest: self.digest() }
    }

    fn gathers(&self) -> bool {
        !self.op.spec().reduces
    }

    fn is_even(&self) -> bool {
        self.sizes.iter().all(|&size| size == self.sizes[0])
    }

    fn rows(&self) -> u64 {
        self.sizes.iter().sum()
    }

    /// In any one shard.
    fn most_rows(&self) -> u64 {
        self.sizes.iter().copied().max().unwrap_or(0)
    }

    /// In so many rows of every run.
    fn numel(&self, rows: u64, row_numel: u64) -> u64 {
        rows.saturating_mul(row_numel).saturating_mul(self.runs)
    }

    /// What an array adds to the message.
    fn message_packs(&self, row_numel: u64) -> u64 {
        let longest = self.most_rows().saturating_mul(row_numel);
        longest.saturating_mul(self.dtype.size()).div_ceil(PACK_BYTES).saturating_mul(self.runs)
    }
}

/// The arguments of a kernel on shards.
pub struct ShardMessage {
    arguments: ShardArguments,
    packs: u64,
    /// In this rank's own array, if the message `is_aligned`.
    own_packs: u64,
    is_aligned: bool,
    full_shards: u32,
    digest: u64,
}

impl Arguments for ShardMessage {
    const TAIL_BYTES: usize = size_of::<ShardArguments>();

    fn extent(&self) -> Extent {
        Extent::Bytes(self.packs * PACK_BYTES)
    }

    fn digest(&self) -> u64 {
        self.digest
    }

    fn is_aligned(&self) -> bool {
        self.is_aligned
    }

    fn full_shards(&self) -> u32 {
        self.full_shards
    }

    fn write(&self, first: u64, _: u64, launch: &mut Launch) {
        let first_pack = first / PACK_BYTES;
        launch.tail.shards = ShardArguments { first_pack: first_pack as u32, ..self.arguments };
        launch.input = self.arguments.arrays[0].own.wrapping_add(first);
        launch.stride = self.own_packs.saturating_sub(first_pack);
        if first == 0 {
            launch.output = self.arguments.arrays[0].joined;
            launch.stride |= u64::from(self.arguments.run_packs) << 32;
        }
    }
}
