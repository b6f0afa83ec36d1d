//! Statuses, the last error, and the guard around every export.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char};
use std::io::Write;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use super::arguments::c_string;
use crate::error::{ErrorKind, Result};
use crate::settings;

/// What every function returns. Later releases may add values: treat an unknown one as a failure.
pub type r4d_status = i32;

/// Done, or for a GPU kernel, enqueued.
pub const R4D_OK: r4d_status = 0;
/// r4d cannot serve this. Nothing was launched: fall back to NCCL or RCCL.
pub const R4D_UNSUPPORTED: r4d_status = 1;
/// The call is wrong. Nothing was launched.
pub const R4D_INVALID_ARGUMENT: r4d_status = 2;
/// A wait for a peer reached its deadline.
pub const R4D_TIMEOUT: r4d_status = 3;
/// A peer failed, left or gave up.
pub const R4D_PEER_FAILED: r4d_status = 4;
/// The ranks disagree on a call or a setting.
pub const R4D_MISMATCH: r4d_status = 5;
/// This rank's application asked to stop.
pub const R4D_ABORTED: r4d_status = 6;
/// Device or host memory ran out.
pub const R4D_OUT_OF_MEMORY: r4d_status = 7;
/// The driver or the operating system refused.
pub const R4D_SYSTEM_ERROR: r4d_status = 8;
/// A bug in r4d.
pub const R4D_INTERNAL_ERROR: r4d_status = 9;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    static GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// Turns the body's error or panic into a status and a message.
#[inline]
pub fn guard(body: impl FnOnce() -> Result<()>) -> r4d_status {
    static PREPARE: Once = Once::new();
    PREPARE.call_once(prepare);
    let outer = GUARDED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(body));
    GUARDED.set(outer);
    let (status, message) = match outcome {
        Ok(Ok(())) => return R4D_OK,
        Ok(Err(error)) => (status_of(error.kind()), error.to_string()),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            (R4D_INTERNAL_ERROR, format!("a bug in r4d, please report it: {text}"))
        }
    };
    if status != R4D_UNSUPPORTED {
        log::warn!("{message}");
    }
    // A destructor may call us while its thread exits; it then gets the status alone.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(&message)));
    status
}

/// Silences our own panics, and starts the log if `R4D_LOG` asks for one.
fn prepare() {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if !GUARDED.get() {
            print(info);
        }
    }));
    let level = settings::log_level();
    if level != log::LevelFilter::Off {
        let mut logger = env_logger::Builder::new();
        logger.format(|out, record| {
            writeln!(out, "r4d[{}] {}: {}", std::process::id(), record.level(), record.args())
        });
        // A Rust application that links us may have a logger already.
        let _ = logger.filter_level(level).try_init();
    }
}

fn status_of(kind: ErrorKind) -> r4d_status {
    match kind {
        ErrorKind::Unsupported => R4D_UNSUPPORTED,
        ErrorKind::InvalidArgument => R4D_INVALID_ARGUMENT,
        ErrorKind::Timeout => R4D_TIMEOUT,
        ErrorKind::PeerFailed => R4D_PEER_FAILED,
        ErrorKind::Mismatch => R4D_MISMATCH,
        ErrorKind::Aborted => R4D_ABORTED,
        ErrorKind::OutOfMemory => R4D_OUT_OF_MEMORY,
        ErrorKind::System => R4D_SYSTEM_ERROR,
    }
}

/// Why this thread's latest failed call failed; empty if none has. It is never null, and lasts
/// until this thread's next failure. This is the one function that returns no status.
#[unsafe(no_mangle)]
pub extern "C" fn r4d_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(guard(|| panic!("boom {}", 7)), R4D_INTERNAL_ERROR);
        // SAFETY: it is never null, and no call fails before we have read it.
        assert!(unsafe { CStr::from_ptr(r4d_last_error()) }.to_string_lossy().ends_with("boom 7"));
    }
}
