//! Carries the interrupts of `crate::interrupt` to kernels that are waiting.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{mem, ptr};

use parking_lot::Mutex;

use super::status;
use crate::abi::StatusWords;
use crate::error::{Attempt, Result};
use crate::interrupt;
use crate::platform::set_cpu_wait_hook;

static APPLICATIONS_HANDLER: AtomicUsize = AtomicUsize::new(0);

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

extern "C" fn on_sigint(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    interrupt::count_sigint();
    status::interrupt_all();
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

/// From now on, a kernel that waits on the CPU platform asks its thread's interrupt callback.
pub fn ask_callbacks_in_cpu_kernels() {
    extern "C" fn while_waiting(words: *const StatusWords, waited_ns: u64) {
        if interrupt::callback_interrupts(Duration::from_nanos(waited_ns)) {
            // SAFETY: the running kernel has passed its own status words.
            unsafe { status::interrupt_one(words) };
        }
    }
    set_cpu_wait_hook(while_waiting);
}
