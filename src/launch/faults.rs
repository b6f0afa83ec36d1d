//! The errors that a kernel's `Fault` and a peer's departure become.

use crate::algorithm::{ALGORITHMS, Algorithm};
use crate::error::{Error, ErrorKind, error};
use crate::platform::abi::{
    FAULT_ABORTED, FAULT_DEPARTED, FAULT_INTERRUPTED, FAULT_LEFT_BEHIND, FAULT_MISMATCH,
    FAULT_OVERLAP, FAULT_TIMEOUT, Fault,
};

impl Fault {
    /// One that the host raises.
    pub fn between_calls(kind: u8) -> Self {
        Self { kind, algorithm: u8::MAX, awaited: 0, relayed_from: 0, call: 0 }
    }
}

/// Why a rank will make no more calls.
#[derive(Clone, Copy, Debug)]
pub enum Departure {
    Closed = 1,
    Aborted,
    Failed,
    Exited,
}

impl Departure {
    pub fn from_byte(byte: u8) -> Option<Self> {
        let all = [Self::Closed, Self::Aborted, Self::Failed, Self::Exited];
        all.into_iter().find(|&departure| departure as u8 == byte)
    }

    fn predicate(self) -> &'static str {
        match self {
            Self::Closed => "has left the group: it closed its communicator",
            Self::Aborted => "aborted",
            Self::Failed => "has left the group after an error of its own",
            Self::Exited => "has left the group: its process has ended",
        }
    }

    pub fn error(self, rank: usize) -> Error {
        error!(PeerFailed, "rank {rank} {}", self.predicate())
    }
}

/// `departure` is that of the awaited rank, as far as this rank knows of one.
pub fn describe(fault: Fault, anonymous: bool, departure: Option<Departure>) -> Error {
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
        (FAULT_INTERRUPTED, None) => (ErrorKind::Aborted, "the wait was interrupted".into()),
        (FAULT_INTERRUPTED, Some(finder)) => {
            (ErrorKind::PeerFailed, format!("{finder} was interrupted"))
        }
        (FAULT_DEPARTED, _) => {
            let what = departure.map_or("has left the group", Departure::predicate);
            (ErrorKind::PeerFailed, format!("{awaited} {what}"))
        }
        (FAULT_OVERLAP, None) => (
            ErrorKind::Mismatch,
            "it overlapped another call of this rank; threads, graph replays and bare calls must \
             wait for the last call themselves"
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
