//! Ending waits when the application is interrupted, as by Ctrl-C.
//!
//! An application can ask for either or both of two ways:
//!
//! - A handler in front of its SIGINT handler ends every wait in the process. That includes those
//!   of GPU kernels, while the application is blocked in the driver.
//! - A callback is asked, on its own thread, while that thread waits inside r4d. It suits
//!   interpreters, whose signal handlers run only when they get control.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use parking_lot::Mutex;

use crate::error::{Attempt, Result, ensure};
use crate::launch::watch;
use crate::platform::abi::Watch;
use crate::platform::set_cpu_wait_hook;

/// A result other than 0 ends the wait.
pub type Callback = unsafe extern "C" fn() -> i32;

/// How often a thread that waits looks for a reason to stop.
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);

static SIGINTS: AtomicU32 = AtomicU32::new(0);
static APPLICATIONS_HANDLER: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static CALLBACK: Cell<Option<Callback>> = const { Cell::new(None) };
    static LAST_ASKED: Cell<Option<Instant>> = const { Cell::new(None) };
    static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

extern "C" fn on_sigint(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    SIGINTS.fetch_add(1, Relaxed);
    watch::interrupt_all();
    // SAFETY: it was installed with the flags that this handler has, so it expects these arguments,
    // or only the first.
    let next = unsafe { mem::transmute::<usize, Handler>(APPLICATIONS_HANDLER.load(Relaxed)) };
    next(signal, info, context);
}

/// Puts r4d's handler in front of the application's SIGINT handler, if it has one.
pub fn end_waits_on_sigint() -> Result<()> {
    static INSTALLING: Mutex<()> = Mutex::new(());
    let _installing = INSTALLING.lock();
    let change = |new: *const libc::sigaction, old: *mut libc::sigaction| {
        // SAFETY: each pointer is null, or to a local.
        match unsafe { libc::sigaction(libc::SIGINT, new, old) } {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()).attempting("handle SIGINT"),
        }
    };
    // SAFETY: the struct is plain data.
    let mut action: libc::sigaction = unsafe { mem::zeroed() };
    change(ptr::null(), &mut action)?;
    let (present, known) = (action.sa_sigaction, APPLICATIONS_HANDLER.load(Relaxed));
    // A handler that came after ours may call ours, which must then not call it back.
    if [libc::SIG_DFL, libc::SIG_IGN].contains(&present) || (known != 0 && present != known) {
        return Ok(());
    }
    APPLICATIONS_HANDLER.store(present, Relaxed);
    action.sa_sigaction = on_sigint as Handler as usize;
    change(&action, ptr::null_mut())
}

/// # Safety
/// The callback stays callable until this thread replaces it or ends.
pub unsafe fn set_callback(callback: Option<Callback>) {
    set_cpu_wait_hook(while_a_cpu_kernel_waits);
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
fn callback_interrupts(waited: Duration) -> bool {
    let is_due = waited >= POLL_INTERVAL
        && LAST_ASKED.get().is_none_or(|asked| asked.elapsed() >= POLL_INTERVAL);
    let Some(callback) = CALLBACK.get().filter(|_| is_due && !is_in_callback()) else {
        return false;
    };
    LAST_ASKED.set(Some(Instant::now()));
    // SAFETY: whoever set it vouches for it.
    call_back(|| unsafe { callback() }) != 0
}

extern "C" fn while_a_cpu_kernel_waits(status: *const Watch, waited_ns: u64) {
    if callback_interrupts(Duration::from_nanos(waited_ns)) {
        // SAFETY: it is the running kernel's own.
        unsafe { watch::interrupt_one(status) };
    }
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
