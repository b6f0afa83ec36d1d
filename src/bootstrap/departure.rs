//! The reasons for which a rank leaves its group.

use crate::error::{Error, error};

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

    /// Completes a sentence that begins with the rank.
    pub fn predicate(self) -> &'static str {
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
