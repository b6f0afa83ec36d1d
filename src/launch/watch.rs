//! The host's side of the words that it shares with running kernels.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::algorithm::{ALGORITHMS, Algorithm};
use crate::error::{Error, ErrorKind, Result};
use crate::platform::abi::{
    FAULT_ABORTED, FAULT_LEFT_BEHIND, FAULT_MISMATCH, FAULT_OVERLAP, FAULT_TIMEOUT, Fault, Outcome,
    Watch,
};
use crate::platform::{Device, Memory};

pub struct Watcher {
    address: u64,
    /// Two bare ranks do not know their numbers, so their messages speak of "the peer".
    anonymous: bool,
    _memory: Box<dyn Memory>,
}

impl Watcher {
    pub fn new(device: &dyn Device, timeout: Duration, anonymous: bool) -> Result<Self> {
        let memory = device.allocate_pinned(size_of::<Watch>() as u64)?;
        let watcher = Self { address: memory.address(), anonymous, _memory: memory };
        watcher.set_timeout(timeout);
        Ok(watcher)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: we own a `Watch` there, whose fields are `u64`s that all sides access atomically.
        unsafe { AtomicU64::from_ptr((self.address as usize + offset) as *mut u64) }
    }

    /// Reaches kernels that are already waiting, or captured in a graph.
    pub fn set_timeout(&self, timeout: Duration) {
        self.word(offset_of!(Watch, timeout_ns)).store(timeout.as_nanos() as u64, Relaxed);
    }

    pub fn forget_fault(&self) {
        self.word(offset_of!(Watch, fault)).store(0, Relaxed);
    }

    /// Ends every wait, and makes `fault` the sticky error. False if there was one already.
    pub fn abort(&self, fault: Fault) -> bool {
        let first = self.word(offset_of!(Watch, fault)).compare_exchange(
            0,
            bytemuck::cast(fault),
            Relaxed,
            Relaxed,
        );
        self.word(offset_of!(Watch, abort)).store(1, Relaxed);
        first.is_ok()
    }

    /// Of the latest `agree` kernel to have run.
    pub fn outcome(&self) -> Outcome {
        bytemuck::cast(self.word(offset_of!(Watch, outcome)).load(Relaxed))
    }

    /// The sticky error, if there is one.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.word(offset_of!(Watch, fault)).load(Relaxed) {
            0 => Ok(()),
            word => Err(describe(bytemuck::cast(word), self.anonymous)),
        }
    }
}

#[cold]
fn describe(fault: Fault, anonymous: bool) -> Error {
    let name = |rank: u8| match anonymous {
        true => "the peer".into(),
        false => format!("rank {rank}"),
    };
    let (awaited, finder) = (name(fault.awaited), fault.relayed_from.checked_sub(1).map(name));
    let kernel = ALGORITHMS.get(usize::from(fault.algorithm));
    let rule = match kernel.map(|row| row.0) {
        Some(Algorithm::AllreduceRmsnorm) => {
            "op, shape, dtype, eps and form must be alike on all ranks"
        }
        Some(Algorithm::SampleTop32) => {
            "op, rows, dtype, keys, sample, temperature, step and previous must be alike on all ranks, \
             and their shards must not overlap"
        }
        _ => "length, dtype, op, kernel and the terms of a broadcast must be alike on all ranks",
    };
    let (kind, what) = match (fault.kind, finder) {
        (FAULT_MISMATCH, None) => {
            (ErrorKind::Mismatch, format!("{awaited} made another call; {rule}"))
        }
        (FAULT_MISMATCH, Some(finder)) => {
            (ErrorKind::Mismatch, format!("{finder} found that the calls differ; {rule}"))
        }
        (FAULT_ABORTED, None) => (ErrorKind::Aborted, "this rank aborted".into()),
        (FAULT_ABORTED, Some(finder)) => (ErrorKind::PeerFailed, format!("{finder} aborted")),
        (FAULT_OVERLAP, None) => (
            ErrorKind::Mismatch,
            "it overlapped another call of this rank; make each stream wait for the last call"
                .into(),
        ),
        (FAULT_OVERLAP, Some(finder)) => {
            (ErrorKind::PeerFailed, format!("two calls of {finder} overlapped"))
        }
        (FAULT_LEFT_BEHIND, Some(finder)) => {
            (ErrorKind::PeerFailed, format!("{finder} gave up waiting for this rank"))
        }
        (FAULT_TIMEOUT, Some(finder)) => {
            (ErrorKind::Timeout, format!("{finder} timed out waiting for {awaited}"))
        }
        (FAULT_TIMEOUT, None) => (ErrorKind::Timeout, format!("timed out waiting for {awaited}")),
        _ => (ErrorKind::System, "something has overwritten r4d's memory".into()),
    };
    let when =
        kernel.map_or("between calls".into(), |row| format!("call {} ({})", fault.call, row.1));
    Error::new(
        kind,
        format!("{when}: {what}. Outputs from then on are poisoned; set the group up anew"),
    )
}
