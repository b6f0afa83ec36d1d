//! Ending waits when the application is interrupted, as by Ctrl-C.
//!
//! An application can ask for either or both of two ways:
//!
//! - A handler in front of its SIGINT handler ends every wait in the process. That includes those
//!   of GPU kernels, while the application is blocked in the driver.
//! - A callback is asked, on its own thread, while that thread waits inside r4d. It suits
//!   interpreters, whose signal handlers run only when they get control.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::error::{Result, ensure};

/// A result other than 0 ends the wait.
pub type Callback = unsafe extern "C" fn() -> i32;

/// How often a thread that waits looks for a reason to stop.
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);

static SIGINTS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static CALLBACK: Cell<Option<Callback>> = const { Cell::new(None) };
    static LAST_ASKED: Cell<Option<Instant>> = const { Cell::new(None) };
    static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Ends the waits that are under way on the host. A signal handler may call it.
pub fn count_sigint() {
    SIGINTS.fetch_add(1, Relaxed);
}

/// # Safety
/// The callback stays callable until this thread replaces it or ends.
pub unsafe fn set_callback(callback: Option<Callback>) {
    CALLBACK.set(callback);
}

/// Runs code of the application's in the middle of a call.
pub fn call_back<T>(code: impl FnOnce() -> T) -> T {
    let outer = IS_IN_CALLBACK.replace(true);
    let result = code();
    IS_IN_CALLBACK.set(outer);
    result
}

/// Whether an outer call of r4d is under way on this thread, so that waiting for it would never end.
pub fn is_in_callback() -> bool {
    IS_IN_CALLBACK.get()
}

/// Asks the thread's callback, unless the wait is young or the callback was asked just now. After a
/// yes the call must fail, since the application may hold an exception that it is waiting to raise.
pub fn callback_interrupts(waited: Duration) -> bool {
    let is_due = waited >= POLL_INTERVAL
        && LAST_ASKED.get().is_none_or(|asked| asked.elapsed() >= POLL_INTERVAL);
    let Some(callback) = CALLBACK.get().filter(|_| is_due && !is_in_callback()) else {
        return false;
    };
    LAST_ASKED.set(Some(Instant::now()));
    // SAFETY: whoever set it vouches for it.
    call_back(|| unsafe { callback() }) != 0
}

/// The interrupts of one wait on the host.
pub struct Interrupts {
    start: Instant,
    sigints: Cell<u32>,
}

impl Interrupts {
    pub fn from_now() -> Self {
        Self { start: Instant::now(), sigints: SIGINTS.load(Relaxed).into() }
    }

    /// `Aborted`, once for each interrupt.
    pub fn check(&self) -> Result<()> {
        let sigints = SIGINTS.load(Relaxed);
        ensure!(
            self.sigints.replace(sigints) == sigints && !callback_interrupts(self.start.elapsed()),
            Aborted,
            "the wait was interrupted"
        );
        Ok(())
    }
}
