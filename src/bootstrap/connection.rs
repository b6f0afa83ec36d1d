//! An all-gather of short messages among the ranks' hosts, and what bounds the wait for one.

use std::cell::OnceCell;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use crate::error::{Error, Result, error};
use crate::identity::{check_build, this_build};
use crate::interrupt::Interrupts;

/// The longest message.
pub const MESSAGE_BYTES: usize = 1000;

pub struct Message {
    pub bytes: Vec<u8>,
    pub descriptor: Option<OwnedFd>,
}

/// After an abort or a departure, a round has this long to succeed even so. Ranks that all make the
/// call then get the same answer, as they would without the fault.
const GRACE_AFTER_FAULT: Duration = Duration::from_millis(300);

/// Reasons to stop waiting, besides the deadline and an interrupt.
pub trait Stops: Send + Sync {
    /// Fails once this rank has aborted, or has told its peers that it has failed.
    fn check_own(&self) -> Result<()>;
    /// Fails once a peer has left. That peer may have done its part in the round first.
    fn check_peers(&self) -> Result<()>;
}

/// What bounds one round.
pub struct Wait<'a> {
    pub deadline: Instant,
    interrupts: Interrupts,
    stops: Option<&'a dyn Stops>,
    first_stop: OnceCell<Instant>,
}

impl<'a> Wait<'a> {
    pub fn new(timeout: Duration, stops: Option<&'a dyn Stops>) -> Self {
        let (deadline, interrupts) = (Instant::now() + timeout, Interrupts::from_now());
        Self { deadline, interrupts, stops, first_stop: OnceCell::new() }
    }

    fn after_grace(&self, check: impl FnOnce(&dyn Stops) -> Result<()>) -> Result<()> {
        let Some(Err(cause)) = self.stops.map(check) else { return Ok(()) };
        let is_over = self.first_stop.get_or_init(Instant::now).elapsed() >= GRACE_AFTER_FAULT;
        if is_over || Instant::now() >= self.deadline { Err(cause) } else { Ok(()) }
    }

    /// Fails after an interrupt, or after this rank's own fault.
    pub fn check_own(&self) -> Result<()> {
        self.interrupts.check()?;
        self.after_grace(|stops| stops.check_own())
    }

    /// A failure counts only if what is awaited is still missing afterwards.
    pub fn check_peers(&self) -> Result<()> {
        self.after_grace(|stops| stops.check_peers())
    }
}

pub trait Connection: Send {
    fn passes_descriptors(&self) -> bool;

    /// Every rank's message, in rank order. After an error the connection is useless.
    fn all_gather(
        &mut self,
        bytes: &[u8],
        descriptor: Option<BorrowedFd>,
        wait: &Wait,
    ) -> Result<Vec<Message>>;
}

pub fn encode(message: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_allocvec(message).expect("our messages all have an encoding")
}

/// Gives the bytes that follow, too.
pub fn decode<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Result<(T, &[u8])> {
    postcard::take_from_bytes(bytes).map_err(|cause| {
        error!(Mismatch, "a peer's message is not one of r4d {}: {cause}", this_build())
    })
}

pub fn check_peer_build(rank: u32, build: &str) -> Result<()> {
    check_build(&format!("rank {rank}"), build)
}

pub fn timed_out(missing: impl Iterator<Item = usize>) -> Error {
    let missing: Vec<String> = missing.map(|rank| rank.to_string()).collect();
    error!(
        Timeout,
        "timed out waiting for rank {}; all ranks must make this call together, on one machine",
        missing.join(", ")
    )
}
