//! A communicator's errors, its unfinished work, and its end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::arguments::fill;
use super::comm::{COMMUNICATORS, r4d_comm};
use super::status::{guard, r4d_status};
use crate::comm::{Communicator, Health};
use crate::error::Result;
use crate::fork::Owned;
use crate::interrupt::{self, Interrupts};

/// How far a communicator's launches have come. A call makes one or more, and on the CPU none are
/// counted. Set `struct_size`, and r4d fills in the rest.
#[repr(C)]
pub struct r4d_work {
    pub struct_size: u64,
    /// Those outside a graph capture. They finish in order.
    pub enqueued: u64,
    /// How many of those are known to have finished.
    pub finished: u64,
    /// Those that went into graphs.
    pub captured: u64,
}

/// By handle, the communicators that some thread is closing. They can still be aborted. A handle
/// moves here from `COMMUNICATORS` under this lock.
static CLOSING: Mutex<BTreeMap<usize, Owned<Arc<Health>>>> = Mutex::new(BTreeMap::new());

/// Lists a communicator in `CLOSING` until it is dropped.
struct Closing(usize);

impl Drop for Closing {
    fn drop(&mut self) {
        let _health = CLOSING.lock().remove(&self.0);
    }
}

fn closing(handle: *mut r4d_comm) -> Option<Arc<Health>> {
    let listed = CLOSING.lock();
    let health = listed.get(&handle.addr()).filter(|health| health.process.is_current());
    health.map(|health| Arc::clone(health))
}

/// Waits for other threads. An interrupt aborts, which ends their waits, and is then the result.
fn wait_until(health: &Health, mut is_done: impl FnMut() -> bool) -> Result<()> {
    let (interrupts, mut outcome) = (Interrupts::from_now(), Ok(()));
    while !is_done() {
        if outcome.is_ok() {
            outcome = interrupts.check().inspect_err(|_| drop(health.abort()));
        }
        thread::sleep(Duration::from_micros(200));
    }
    outcome
}

fn begin_closing(handle: *mut r4d_comm) -> Result<Option<(Arc<Communicator>, Closing)>> {
    let mut listed = CLOSING.lock();
    let Some(comm) = COMMUNICATORS.remove(handle)? else { return Ok(None) };
    listed.insert(handle.addr(), Owned::new(comm.health().clone()));
    Ok(Some((comm, Closing(handle.addr()))))
}

fn close(handle: *mut r4d_comm) -> Result<()> {
    // In a callback, the call that is under way may be this thread's own. It closes as it returns.
    let can_wait = !interrupt::is_in_callback();
    let (comm, _closing) = match begin_closing(handle) {
        Ok(Some(begun)) => begun,
        Ok(None) => return Ok(()),
        Err(stale) => {
            if let Some(health) = closing(handle).filter(|_| can_wait) {
                wait_until(&health, || closing(handle).is_none())?;
            }
            return Err(stale);
        }
    };
    let waited = wait_until(comm.health(), || !can_wait || Arc::strong_count(&comm) == 1);
    waited.and(Arc::into_inner(comm).map_or(Ok(()), Communicator::close))
}

/// Closes a communicator; null does nothing. It waits for the calls that other threads have under
/// way, and for the communicator's own kernels, in launched graphs too. Those may be waiting for a
/// peer: call `r4d_comm_abort`, before or meanwhile, if the peers may never come.
///
/// Whatever the status, the communicator is then closed, and r4d no longer touches its buffers or
/// arrays. The status is the sticky error, if no call has returned that yet and this rank has not
/// aborted. Graphs that hold its kernels must not be replayed afterwards.
///
/// In a forked child it only gives up the handle. Other uses of a closed or inherited handle give
/// `R4D_INVALID_ARGUMENT`.
#[unsafe(no_mangle)]
pub extern "C" fn r4d_comm_close(comm: *mut r4d_comm) -> r4d_status {
    guard(|| close(comm))
}

/// The sticky error, if a kernel that has run has failed. It does not synchronise. After such an
/// error outputs are poisoned and every collective fails; close the communicator, and make another.
#[unsafe(no_mangle)]
pub extern "C" fn r4d_comm_check(comm: *mut r4d_comm) -> r4d_status {
    guard(|| COMMUNICATORS.get(comm)?.check())
}

/// Waits for the communicator's kernels, on any stream and in launched graphs, and then gives what
/// `r4d_comm_check` does. Since ABI 3.
#[unsafe(no_mangle)]
pub extern "C" fn r4d_comm_synchronize(comm: *mut r4d_comm) -> r4d_status {
    guard(|| COMMUNICATORS.get(comm)?.synchronize())
}

/// Fills in `work`, without waiting. With it a language binding can keep a call's arrays alive until
/// `finished` has reached the `enqueued` that followed the call. Since ABI 3.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_comm_poll(comm: *mut r4d_comm, work: *mut r4d_work) -> r4d_status {
    guard(|| {
        let counts = COMMUNICATORS.get(comm)?.poll()?;
        let (enqueued, finished, captured) = (counts.enqueued, counts.finished, counts.captured);
        // SAFETY: the header's contract.
        unsafe { fill("work", work, &r4d_work { struct_size: 0, enqueued, finished, captured }) }
    })
}

/// Ends this rank's waits with `R4D_ABORTED`, and its peers' with `R4D_PEER_FAILED`, for good. It also
/// works while another thread is in `r4d_comm_close`.
#[unsafe(no_mangle)]
pub extern "C" fn r4d_comm_abort(comm: *mut r4d_comm) -> r4d_status {
    guard(|| match COMMUNICATORS.get(comm) {
        Ok(comm) => comm.health().abort(),
        Err(stale) => closing(comm).ok_or(stale)?.abort(),
    })
}
