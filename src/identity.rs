//! Whether two ranks run the same build, in one process, or on one machine.

use std::fs;
use std::os::unix::fs::MetadataExt;

use once_cell::sync::Lazy;
use parking_lot::Mutex;

use crate::error::{Attempt, Result, ensure};
use crate::fork::Process;
use crate::platform::{Device, Uuid};
use crate::settings;

/// The release and a hash of its sources, such as `0.2.0+0123456789ab`.
pub fn this_build() -> &'static str {
    static BUILD: Lazy<String> =
        Lazy::new(|| format!("{}+{}", crate::VERSION, r4d_fingerprint::FINGERPRINT));
    &BUILD
}

/// Refuses a peer whose kernels or layout could differ from ours.
pub fn check_build(peer: &str, build: &str) -> Result<()> {
    ensure!(
        build == this_build(),
        Mismatch,
        "{peer} runs r4d {build:?}, and another rank {:?}; all need the same release, built from \
         the same sources",
        this_build()
    );
    Ok(())
}

pub fn random() -> Result<u64> {
    getrandom::u64().attempting("draw a random number")
}

/// Differs between processes. The random half is drawn again after a fork, since two children in
/// PID namespaces of their own can have the same process id.
pub fn this_process() -> Result<[u64; 2]> {
    static TOKEN: Mutex<Option<(Process, u64)>> = Mutex::new(None);
    let mut kept = TOKEN.lock();
    let token = match *kept {
        Some((process, token)) if process.is_current() => token,
        _ => kept.insert((Process::current(), random()?)).1,
    };
    Ok([token, std::process::id().into()])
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

/// Ranks with the same value plan their launches for a GPU that they share.
pub fn of_gpu(device: &dyn Device) -> Result<Uuid> {
    if settings::pretends_own_gpu()? { this_process().map(bytemuck::cast) } else { device.uuid() }
}
