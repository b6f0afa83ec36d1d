//! The host's side of the words that it shares with running kernels.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::algorithm::Algorithm;
use crate::error::{Error, ErrorKind, Result};
use crate::platform::abi::{
    FAULT_ABORTED, FAULT_LEFT_BEHIND, FAULT_MISMATCH, FAULT_TIMEOUT, Fault, Watch,
};
use crate::platform::{Device, Memory};

pub struct Watcher {
    address: u64,
    _memory: Box<dyn Memory>,
}

impl Watcher {
    pub fn new(device: &dyn Device, timeout: Duration) -> Result<Self> {
        let memory = device.allocate_pinned(size_of::<Watch>() as u64)?;
        let watcher = Self { address: memory.address(), _memory: memory };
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

    /// The sticky error, if there is one. With two ranks, messages speak of "the peer", since bare
    /// ranks do not know their numbers.
    #[inline]
    pub fn check(&self, world: u32) -> Result<()> {
        match self.word(offset_of!(Watch, fault)).load(Relaxed) {
            0 => Ok(()),
            word => Err(describe(bytemuck::cast(word), world == 2)),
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
    let (kind, what) = match (fault.kind, finder) {
        (FAULT_MISMATCH, None) => (
            ErrorKind::Mismatch,
            format!(
                "{awaited} made another call; length, dtype and kernel must be alike on all ranks"
            ),
        ),
        (FAULT_MISMATCH, Some(finder)) => (
            ErrorKind::Mismatch,
            format!(
                "{finder} found that the calls differ; length, dtype and kernel must be alike on all ranks"
            ),
        ),
        (FAULT_ABORTED, None) => (ErrorKind::Aborted, "this rank aborted".into()),
        (FAULT_ABORTED, Some(finder)) => (ErrorKind::PeerFailed, format!("{finder} aborted")),
        (FAULT_LEFT_BEHIND, Some(finder)) => {
            (ErrorKind::PeerFailed, format!("{finder} gave up waiting for this rank"))
        }
        (FAULT_TIMEOUT, Some(finder)) => {
            (ErrorKind::Timeout, format!("{finder} timed out waiting for {awaited}"))
        }
        (FAULT_TIMEOUT, None) => (ErrorKind::Timeout, format!("timed out waiting for {awaited}")),
        _ => (ErrorKind::System, "something has overwritten r4d's memory".into()),
    };
    let kernel = Algorithm::ALL.get(usize::from(fault.algorithm)).map_or("no kernel", |a| a.name());
    let call = fault.call;
    Error::new(
        kind,
        format!(
            "call {call} ({kernel}): {what}. Outputs from that call on are poisoned; set the group up anew"
        ),
    )
}
