//! The chunked broadcast, and the barrier.
//!
//! A broadcast is an agreement, a launch for each chunk, and a closing agreement. If every rank has a
//! progress callback, they also vote after each callback, and can stop without harm to the group.

use std::ops::ControlFlow;

use super::Communicator;
use crate::algorithm::Algorithm;
use crate::dtype::Dtype;
use crate::error::{Result, ensure, error};
use crate::interrupt;
use crate::launch::{Array, Call};
use crate::platform::Stream;
use crate::platform::abi::Terms;

/// How far a broadcast has come. A resumed one counts what it skipped as completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    pub completed_elements: u64,
    pub total_elements: u64,
    pub completed_chunks: u64,
    pub total_chunks: u64,
}

/// The options of a broadcast. All ranks give the same, except for `progress`.
#[derive(Default)]
pub struct Broadcast<'a> {
    pub root: u32,
    /// A chunk holds as many whole elements as fit in this; by default, in the group's `max_bytes`.
    pub max_chunk_bytes: Option<u64>,
    /// Resumes at this chunk boundary.
    pub start_element: u64,
    /// For elements that no `Dtype` describes, their size.
    pub element_bytes: Option<u64>,
    /// Called before the first chunk, and after each has reached every rank. `Break` stops all ranks.
    /// With it the call blocks, and cannot be captured in a graph.
    pub progress: Option<&'a mut dyn FnMut(Progress) -> ControlFlow<()>>,
}

/// What the words of a broadcast's `Terms` are.
const TERM_NAMES: [&str; 5] = ["root", "dtype", "length", "max_chunk_bytes", "start_element"];

impl Communicator {
    /// Enqueues a barrier: later work on `stream` waits until every rank has reached its own.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub unsafe fn enqueue_barrier(&self, stream: Stream) -> Result<()> {
        self.agree(Terms { words: [u64::MAX; 5], ..Terms::default() }, stream).map(drop)
    }

    /// Copies the root's `numel` elements at `address` over every other rank's.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub unsafe fn enqueue_broadcast(
        &self,
        address: u64,
        numel: u64,
        dtype: Dtype,
        mut options: Broadcast,
        stream: Stream,
    ) -> Result<()> {
        let Broadcast { root, start_element: start, .. } = options;
        let width = options.element_bytes.unwrap_or(dtype.size());
        ensure!(
            root < self.world_size(),
            InvalidArgument,
            "root is {root}; it must be below world_size, {}",
            self.world_size()
        );
        ensure!((1..1 << 32).contains(&width), InvalidArgument, "element_bytes is {width}");
        let budget = options.max_chunk_bytes.unwrap_or(self.max_bytes.max(width));
        ensure!(
            budget >= width,
            InvalidArgument,
            "max_chunk_bytes is {budget}, under one element of {width} bytes"
        );
        let chunk = budget / width;
        ensure!(
            start == numel || start < numel && start.is_multiple_of(chunk),
            InvalidArgument,
            "start_element is {start}; it must be a multiple of the chunk's {chunk} elements, up to {numel}"
        );
        let array = Array::checked(
            self.device(),
            "the array",
            address,
            numel.saturating_mul(width),
            Dtype::U8,
            stream,
        )?;
        let listens = options.progress.is_some();
        ensure!(
            !(listens && self.device().is_capturing(stream)?),
            InvalidArgument,
            "a broadcast with progress blocks, so it cannot be captured in a graph"
        );

        let words = [root.into(), width << 8 | dtype as u64, numel, budget, start];
        let terms = Terms { listens: listens.into(), stops: 0, words };
        let all_listen = self.agree(terms, stream)?;
        let mut report = |done: u64| {
            let Some(progress) = options.progress.as_mut() else { return Ok(()) };
            self.wait_for_last_call()?;
            let (completed_chunks, total_chunks) = (done.div_ceil(chunk), numel.div_ceil(chunk));
            let now = Progress {
                completed_elements: done,
                total_elements: numel,
                completed_chunks,
                total_chunks,
            };
            let stops = interrupt::call_back(|| progress(now)).is_break();
            if all_listen {
                self.agree(Terms { stops: stops.into(), ..terms }, stream)?;
            } else if stops {
                // The other ranks have queued every chunk, and only a fault can stop those.
                self.abort();
            }
            ensure!(
                !stops,
                Aborted,
                "the progress callback stopped the broadcast after {done} elements"
            );
            Ok(())
        };

        report(start)?;
        let offers = self.regions.read().offers(None, Some(&array));
        for first in (start..numel).step_by(chunk as usize) {
            let (offset, count) = (first * width, chunk.min(numel - first));
            let mut offers = offers;
            offers
                .iter_mut()
                .filter(|offer| offer.output != 0)
                .for_each(|offer| offer.output += offset);
            let at = address + offset;
            let call = Call {
                root,
                offers: Some(&offers),
                ..Call::new(Algorithm::BroadcastChunked, dtype, at, at, count * width)
            };
            // SAFETY: the chunk lies in the array, for which the caller vouches.
            self.in_order(stream, |group| unsafe { group.launch(&call, stream) })?;
            report(first + count)?;
        }
        // No rank may finish before every callback has had its last word.
        if !all_listen {
            self.agree(terms, stream)?;
        }
        Ok(())
    }

    /// Runs the `agree` kernel. A rank that listens waits for it, and learns whether all do.
    fn agree(&self, terms: Terms, stream: Stream) -> Result<bool> {
        // SAFETY: it touches only the workspace.
        self.in_order(stream, |group| unsafe { group.launch(&Call::agree(terms), stream) })?;
        if terms.listens == 0 {
            return Ok(false);
        }
        self.wait_for_last_call()?;
        let outcome = self.health.watcher.outcome();
        match (outcome.dissenter.checked_sub(1), outcome.stopper.checked_sub(1)) {
            (Some(rank), _) => Err(error!(
                Mismatch,
                "rank {rank} gave this broadcast another {}",
                TERM_NAMES[usize::from(outcome.word)]
            )),
            (_, Some(rank)) if terms.stops == 0 => Err(error!(
                PeerFailed,
                "the progress callback of rank {rank} stopped the broadcast"
            )),
            _ => Ok(outcome.all_listen != 0),
        }
    }
}
