//! Every collective but broadcast: check the arrays, choose a kernel, launch.

use super::{Communicator, Layout};
use crate::algorithm::{Algorithm, Op, Protocol};
use crate::dtype::{Dtype, Reduce};
use crate::error::{Result, ensure, error};
use crate::fused::{RmsNorm, Sample};
use crate::launch::{Array, Call};
use crate::platform::Stream;
use crate::platform::abi::{MAX_RANKS, Offer};
use crate::select::{self, Query, table};

/// One collective on raw addresses. All ranks give the same values, except for the addresses.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// `Allreduce`, `ReduceScatter` or `AllGather`.
    pub op: Op,
    pub input: u64,
    pub output: u64,
    /// Elements in `input`.
    pub numel: u64,
    pub dtype: Dtype,
    /// An all-gather ignores it.
    pub reduce: Reduce,
    /// Forces a row of the kernel table.
    pub kernel: Option<&'a str>,
}

impl Communicator {
    /// Enqueues a collective on `stream`, after this communicator's earlier ones on any stream; on the
    /// CPU, runs it.
    ///
    /// # Safety
    /// The arrays stay valid, and otherwise unused, until it has run. If it is captured, the
    /// replays of its graph overlap no other collective of this communicator.
    pub unsafe fn enqueue(&self, request: &Request, stream: Stream) -> Result<()> {
        let &Request { op, numel, dtype, .. } = request;
        let (world, rank) = (u64::from(self.world_size()), u64::from(self.rank));
        let (output_numel, reduce) = match op {
            Op::Allreduce => (numel, request.reduce),
            Op::ReduceScatter => {
                ensure!(
                    numel.is_multiple_of(world),
                    InvalidArgument,
                    "{numel} elements do not split among {world} ranks"
                );
                (numel / world, request.reduce)
            }
            Op::AllGather => (numel.saturating_mul(world), Reduce::Sum),
            _ => return Err(error!(InvalidArgument, "{} is not for enqueue", op.name())),
        };
        let input = Array::checked(self.device(), "inp", request.input, numel, dtype, stream)?;
        let output =
            Array::checked(self.device(), "out", request.output, output_numel, dtype, stream)?;
        let (part, whole) = if op == Op::AllGather { (&input, &output) } else { (&output, &input) };
        whole.check_in_place_or_apart(
            part,
            if op == Op::Allreduce { 0 } else { rank * part.bytes },
        )?;

        let query = || self.query_for(dtype, numel, reduce);
        let algorithm = match request.kernel {
            Some(name) => forced(op, name, &query())?,
            None => self
                .choices
                .of((op, dtype, numel, reduce), || select::cheapest(op, &query(), &self.setting)),
        };
        let mut room = None;
        let offers = self.offers(algorithm, &input, &output, &mut room);
        let call = Call {
            reduce,
            offers,
            ..Call::new(algorithm, dtype, input.address, output.address, part.bytes)
        };
        // SAFETY: the workspace outlives the kernel, and the caller vouches for the arrays.
        self.in_order(stream, |group| unsafe { group.launch(&call, stream) })
    }

    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub(crate) unsafe fn enqueue_rmsnorm(&self, norm: &RmsNorm, stream: Stream) -> Result<()> {
        // SAFETY: the layout's stages hold the longest row, and the caller vouches for the rest.
        self.in_order(stream, |group| unsafe { norm.launch(group, stream, |_| Ok(())) })
    }

    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub(crate) unsafe fn enqueue_sample(&self, sample: &Sample, stream: Stream) -> Result<()> {
        let tally = self.workspace.start + Layout::TALLY;
        // SAFETY: the tally lies in the workspace, and the caller vouches for the rest.
        self.in_order(stream, |group| unsafe { sample.launch(group, tally, stream) })
    }

    /// The arrays that `algorithm` could use where they lie, or `None` if it never does.
    #[inline]
    fn offers<'a>(
        &self,
        algorithm: Algorithm,
        input: &Array,
        output: &Array,
        room: &'a mut Option<[Offer; MAX_RANKS]>,
    ) -> Option<&'a [Offer; MAX_RANKS]> {
        let (reads, writes) = match algorithm {
            _ if algorithm.protocol() == Protocol::Lamport || algorithm.uses_multicast() => {
                return None;
            }
            // Every rank reads all of every input there, so none may be overwritten.
            Algorithm::AllreduceFlag => (input.address != output.address, false),
            Algorithm::ReduceScatterDirect => (true, false),
            _ => (true, true),
        };
        let regions = self.regions.read();
        if regions.by_start.is_empty() {
            return Some(&[Offer { input: 0, output: 0 }; MAX_RANKS]);
        }
        Some(room.insert(regions.offers(reads.then_some(input), writes.then_some(output))))
    }
}

/// A multimem row runs even where there is no multicast, over a loop on the peers.
fn forced(op: Op, name: &str, query: &Query) -> Result<Algorithm> {
    let rows = || table::rows(op).filter_map(|row| Some((row, row.algorithm?)));
    let (row, algorithm) =
        rows().find(|(row, _)| row.name().eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
            let names: Vec<_> = rows().map(|(row, _)| row.name()).collect();
            error!(InvalidArgument, "kernel {name:?} is none of {}", names.join(", "))
        })?;
    row.admits(query).map_err(|reason| error!(Unsupported, "{} {reason}", row.name()))?;
    Ok(algorithm)
}
