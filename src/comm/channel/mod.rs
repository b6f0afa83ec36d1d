//! How the ranks' hosts talk: during set-up, registration and teardown, never during a collective.

pub mod introduction;
pub mod mapped;
mod socket;
pub mod star;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Instant;

pub use mapped::MAILBOX_BYTES;

use crate::error::{Error, Result, ensure, error};

/// The longest message.
pub const PARCEL_BYTES: usize = 1000;

pub struct Parcel {
    pub bytes: Vec<u8>,
    pub descriptor: Option<OwnedFd>,
}

pub trait Channel: Send {
    fn passes_descriptors(&self) -> bool;

    /// Every rank's parcel, in rank order. After an error the channel is useless.
    fn all_gather(
        &mut self,
        bytes: &[u8],
        descriptor: Option<BorrowedFd>,
        deadline: Instant,
    ) -> Result<Vec<Parcel>>;
}

pub fn encode(message: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_allocvec(message).expect("our messages all have an encoding")
}

/// Gives the bytes that follow, too.
pub fn decode<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Result<(T, &[u8])> {
    postcard::take_from_bytes(bytes).map_err(|cause| {
        error!(Mismatch, "a peer's message is not one of r4d {}: {cause}", crate::VERSION)
    })
}

pub fn check_release(rank: u32, release: &str) -> Result<()> {
    ensure!(
        release == crate::VERSION,
        Mismatch,
        "rank {rank} runs r4d {release:?} and another {}; all need the same release",
        crate::VERSION
    );
    Ok(())
}

fn timed_out(missing: impl Iterator<Item = usize>) -> Error {
    let missing: Vec<String> = missing.map(|rank| rank.to_string()).collect();
    error!(
        Timeout,
        "timed out waiting for rank {}; all ranks must make this call together, on one machine",
        missing.join(", ")
    )
}
