//! The chunked broadcast.
//!
//! A broadcast is a barrier at which the ranks compare their arguments, a launch for each chunk, and a
//! closing barrier. If every rank has a progress callback, the ranks also pass a barrier after each
//! callback. They can then stop without harm to the group.
//!
//! The closing barrier and the chunks' acknowledgements are there only for callbacks. A rank that has
//! none cannot know that of its peers when it launches. So the kernels learn it in the first barrier,
//! and leave those steps out if no rank has one.

use std::ops::ControlFlow;

use super::Communicator;
use crate::abi::BarrierArguments;
use crate::dtype::{Dtype, Reduce};
use crate::error::{Result, ensure, error};
use crate::interrupt;
use crate::launch::{Array, Group};
use crate::ops::arrays::Message;
use crate::ops::{Op, barrier};
use crate::platform::Stream;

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

/// What the words of a broadcast's `BarrierArguments` are.
const WORD_NAMES: [&str; 5] = ["root", "dtype", "length", "max_chunk_bytes", "start_element"];

// The second word has the element size above the dtype.
const _: () = assert!(Dtype::COUNT <= 1 << 8);

impl Communicator {
    /// Copies the root's `numel` elements at `address` over every other rank's.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub unsafe fn enqueue_broadcast(
        &self,
        address: u64,
        numel: u64,
        dtype: Dtype,
        options: Broadcast,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the array.
        unsafe { self.enqueue_broadcast_by(None, (address, numel, dtype), options, stream) }
    }

    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub(crate) unsafe fn enqueue_broadcast_by(
        &self,
        kernel: Option<&str>,
        (address, numel, dtype): (u64, u64, Dtype),
        options: Broadcast,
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
        let query = self.query_for(Op::Broadcast, Dtype::U8, array.bytes, Reduce::Sum);
        let (kernel, mut addresses) =
            (self.kernel_on(stream, Op::Broadcast, &query, kernel)?, None);
        let in_scope = self.is_captured_in_scope(stream);
        let registered = self.registered(kernel, (&array, &array), in_scope, &mut addresses);
        let launch_chunk = |group: &Group, first: u64| {
            let (offset, bytes) = (first * width, chunk.min(numel - first) * width);
            let at = address + offset;
            let message = Message { root, registered, ..Message::new(at, at, bytes) };
            // SAFETY: the chunk lies in the array, for which the caller vouches.
            unsafe { group.launch(&kernel.code, (dtype, Reduce::Sum), &message, stream) }
        };
        let mut chunks = (start..numel).step_by(chunk as usize);
        let words = [root.into(), width << 8 | dtype as u64, numel, budget, start];

        let Some(progress) = options.progress else {
            let opening = BarrierArguments { words, ..Default::default() };
            let closing = BarrierArguments { is_for_callbacks: (start < numel).into(), ..opening };
            return self.in_order(stream, |group| {
                barrier::launch(group, barrier::usual_kernel(), &opening, stream)?;
                chunks.try_for_each(|first| launch_chunk(group, first))?;
                // A peer may have a callback, and no rank may finish before that has had its say.
                barrier::launch(group, barrier::usual_kernel(), &closing, stream)
            });
        };
        ensure!(
            !self.device().is_capturing(stream)?,
            InvalidArgument,
            "a broadcast with progress blocks, so it cannot be captured in a graph"
        );
        let all_have_callbacks = self.blocking_barrier(words, false, stream)?;
        let mut report = |done: u64| {
            self.wait_for_last_call()?;
            let now = Progress {
                completed_elements: done,
                total_elements: numel,
                completed_chunks: done.div_ceil(chunk),
                total_chunks: numel.div_ceil(chunk),
            };
            let stops = interrupt::call_back(|| progress(now)).is_break();
            if all_have_callbacks {
                self.blocking_barrier(words, stops, stream)?;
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
        for first in chunks {
            self.in_order(stream, |group| launch_chunk(group, first))?;
            report(numel.min(first.saturating_add(chunk)))?;
        }
        if !all_have_callbacks {
            self.blocking_barrier(words, false, stream)?;
        }
        Ok(())
    }

    /// Runs a barrier and waits for it. The result says whether every rank waited for it too.
    fn blocking_barrier(&self, words: [u64; 5], stops: bool, stream: Stream) -> Result<bool> {
        let requests_stop = stops.into();
        let arguments =
            BarrierArguments { awaits_result: 1, requests_stop, words, is_for_callbacks: 0 };
        self.in_order(stream, |group| {
            barrier::launch(group, barrier::usual_kernel(), &arguments, stream)
        })?;
        self.wait_for_last_call()?;
        let result = self.health.status.barrier_result();
        match (result.differing_rank.checked_sub(1), result.stopping_rank.checked_sub(1)) {
            (Some(rank), _) => {
                let name = WORD_NAMES[usize::from(result.word)];
                Err(error!(Mismatch, "rank {rank} gave this broadcast another {name}"))
            }
            (_, Some(rank)) if !stops => Err(error!(
                PeerFailed,
                "the progress callback of rank {rank} stopped the broadcast"
            )),
            _ => Ok(result.all_await != 0),
        }
    }
}
