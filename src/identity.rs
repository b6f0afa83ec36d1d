//! Whether two ranks are in one process, or on one machine.

use std::fs;
use std::os::unix::fs::MetadataExt;

use once_cell::sync::OnceCell;

use crate::error::{Attempt, Result};
use crate::settings;

pub fn random() -> Result<u64> {
    getrandom::u64().attempting("draw a random number")
}

/// Differs between processes, also across PID namespaces and after a fork.
pub fn this_process() -> Result<[u64; 2]> {
    static TOKEN: OnceCell<u64> = OnceCell::new();
    Ok([*TOKEN.get_or_try_init(random)?, std::process::id().into()])
}

/// Alike for processes that can reach each other's sockets: one kernel, network namespace and user.
pub fn this_machine() -> Result<String> {
    let what = "identify this machine";
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").attempting(what)?;
    let namespace = fs::metadata("/proc/self/ns/net").attempting(what)?.ino();
    let (user, name) =
        (rustix::process::geteuid().as_raw(), crc32fast::hash(settings::host_id().as_bytes()));
    Ok(format!("{} {namespace} {user} {name}", boot.trim()))
}
