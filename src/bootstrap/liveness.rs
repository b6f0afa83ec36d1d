//! Tells each rank when a peer leaves the group, and why.
//!
//! Each rank makes a socket pair, keeps one end, and gives every peer a copy of the other. To leave,
//! it sends its reason. The peers only peek at that message, so all of them see it. Once the rank has
//! unmapped its peers' memory, it hangs up. The end of its process hangs up too, with no reason sent.
//! None of this goes through rank 0, so it goes on working after rank 0 has left.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use parking_lot::Mutex;
use rustix::event::PollFlags;

use super::departure::Departure;
use super::socket::{self, Socket};
use crate::error::{Attempt, Result, error};

pub struct Liveness {
    own: Socket,
    /// The shared end of each rank's pair, this rank's included.
    shared: Arc<[Socket]>,
    monitor: Mutex<Option<JoinHandle<()>>>,
}

impl Liveness {
    /// Starts a thread that calls `on_departure` with each rank that leaves. `shared` is by rank.
    pub fn start(
        own: Socket,
        shared: impl Iterator<Item = Option<OwnedFd>>,
        rank: usize,
        on_departure: impl Fn(usize, Departure) + Send + 'static,
    ) -> Result<Self> {
        let lost =
            || error!(System, "a socket did not arrive; is the limit on open files reached?");
        let shared = shared.map(|end| end.map(Socket::adopt).ok_or_else(lost));
        let shared: Arc<[Socket]> = shared.collect::<Result<_>>()?;
        let watched = shared.clone();
        let thread = thread::Builder::new().name("r4d-monitor".into());
        let monitor = thread.spawn(move || monitor(&watched, rank, on_departure));
        let monitor = Mutex::new(Some(monitor.attempting("start a thread")?));
        Ok(Self { own, shared, monitor })
    }

    /// Only a rank's first reason counts. A peer that we cannot tell has its deadline.
    pub fn announce(&self, why: Departure) {
        let _ = self.own.send(&[why as u8], None);
    }

    /// This also ends the monitor thread.
    pub fn hang_up(&self) {
        self.own.shut_down();
        if let Some(monitor) = self.monitor.lock().take() {
            let _ = monitor.join();
        }
    }

    /// Returns once every rank has hung up, or at the deadline.
    pub fn wait_for_hang_ups(&self, deadline: Instant) {
        for end in self.shared.iter() {
            let _ = socket::poll([(end, PollFlags::empty())], Some(deadline));
        }
    }
}

impl Drop for Liveness {
    fn drop(&mut self) {
        self.announce(Departure::Failed);
        self.hang_up();
    }
}

fn monitor(shared: &[Socket], own_rank: usize, on_departure: impl Fn(usize, Departure)) {
    // SAFETY: the set is a local. An application that waits for its signals must get them all.
    unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
    }
    let mut present: Vec<usize> = (0..shared.len()).collect();
    // With no flags, a poll reports only a hang-up.
    let flags = |rank| if rank == own_rank { PollFlags::empty() } else { PollFlags::IN };
    while let Ok(Some(index)) =
        socket::poll(present.iter().map(|&rank| (&shared[rank], flags(rank))), None)
    {
        let rank = present.remove(index);
        if rank == own_rank {
            return;
        }
        let why = shared[rank].peek_byte().and_then(Departure::from_byte);
        on_departure(rank, why.unwrap_or(Departure::Exited));
    }
}
