//! Turns a kernel's `Fault` into an error message.

use super::sources::{self, Source};
use crate::abi::{
    FAULT_ABORTED, FAULT_DEPARTED, FAULT_INTERRUPTED, FAULT_LEFT_BEHIND, FAULT_MISMATCH,
    FAULT_OVERLAP, FAULT_TIMEOUT, Fault,
};
use crate::bootstrap::Departure;
use crate::error::{Error, ErrorKind};

// `Fault::kernel` has a value to spare, for faults between calls.
const _: () = assert!(sources::COUNT <= u8::MAX as usize);

impl Fault {
    /// A fault that the host raises.
    pub fn between_calls(kind: u8) -> Self {
        Self { kind, kernel: u8::MAX, awaited: 0, relayed_from: 0, call: 0 }
    }
}

#[derive(Clone, Copy)]
pub struct Wording {
    /// Two ranks of the bare API do not know their numbers, so their messages speak of "the peer".
    pub is_anonymous: bool,
    /// Says which of a kernel's arguments must be equal on all ranks.
    pub must_match: fn(&Source) -> &'static str,
}

impl Wording {
    /// `departure` is that of the awaited rank, as far as this rank knows of one.
    pub(super) fn describe(self, fault: Fault, departure: Option<Departure>) -> Error {
        let name = |rank: u8| match self.is_anonymous {
            true => "the peer".into(),
            false => format!("rank {rank}"),
        };
        let (awaited, finder) = (name(fault.awaited), fault.relayed_from.checked_sub(1).map(name));
        let kernel = sources::ALL.get(usize::from(fault.kernel)).copied();
        let rule = kernel.map_or("", self.must_match);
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
        let when = kernel.map_or("between calls".into(), |kernel| {
            format!("call {} ({})", fault.call, kernel.name)
        });
        Error::new(
            kind,
            format!(
                "{when}: {what}. Outputs from then on are poisoned; create a new communicator, or reset the bare buffers"
            ),
        )
    }
}
