//! Letting Ctrl-C end a wait.

use super::status::{guard, r4d_status};
use crate::interrupt;
use crate::launch::interrupts;

/// Asks whether to stop waiting: 0 means no.
pub type r4d_interrupt_check = Option<unsafe extern "C" fn() -> i32>;

/// Makes SIGINT end every wait that is under way in this process, those of GPU kernels too, with
/// `R4D_ABORTED`. A collective that is ended so fails its group. r4d puts a handler in front of the one
/// that the application has installed, and does nothing if there is none. Installing another handler
/// ends this. Since ABI 3.
#[unsafe(no_mangle)]
pub extern "C" fn r4d_interrupt_on_sigint() -> r4d_status {
    guard(interrupts::end_waits_on_sigint)
}

/// From now on, while the calling thread waits inside r4d, it calls `check` about every 20 ms. If that
/// says to stop, the call fails, as a rule with `R4D_ABORTED`. An interpreter can run its signal handlers there.
/// Null removes the check. Since ABI 3.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_set_interrupt_check(check: r4d_interrupt_check) -> r4d_status {
    guard(|| {
        interrupts::ask_callbacks_in_cpu_kernels();
        // SAFETY: the header's contract.
        unsafe { interrupt::set_callback(check) };
        Ok(())
    })
}
