//! The build, the driver and the GPUs, for a bug report.

use std::ffi::CStr;

use cudarc::driver::sys::CUdevice;
use serde_json::{Value, json};

use super::driver::{self, call};
use super::gpu::usable;
use super::{code, multicast, topology, vmm};
use crate::error::Result;
use crate::platform::kind::problem;

pub fn survey() -> Value {
    let (version, problem) = (driver::start().ok(), problem(usable()));
    let count = version.and_then(|_| driver::device_count().ok()).unwrap_or(0);
    let devices: Vec<_> =
        (0..count.into()).filter_map(|ordinal| driver::device(ordinal).ok()).collect();
    let describe = |&device: &CUdevice| {
        gpu(device, &devices, version.unwrap_or(0))
            .unwrap_or_else(|cause| json!({ "problem": cause.to_string() }))
    };
    json!({
        "usable": problem.is_none(),
        "problem": problem,
        "toolkit": (code::TOOLKIT > 0).then(|| code::version_name(code::TOOLKIT)),
        "architectures": code::ARCHITECTURES,
        "ptx": (code::TOOLKIT > 0).then_some(code::PTX_ARCHITECTURE),
        "driver": version.map(code::version_name),
        "devices": Vec::from_iter(devices.iter().map(describe)),
    })
}

fn gpu(device: CUdevice, all: &[CUdevice], driver_version: i32) -> Result<Value> {
    let mut name = [0u8; 256];
    // SAFETY: it writes no more than the length given.
    unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device)) }?;
    let link = |&peer: &CUdevice| {
        topology::uuid(peer)
            .and_then(|peer| topology::link(device, peer))
            .map_or("none", |link| link.name())
    };
    Ok(json!({
        "name": CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy(),
        "architecture": code::compute_capability(device)?,
        "problem": problem(code::runs_on(device, driver_version)),
        "virtual_memory": vmm::is_supported(device),
        "multicast_problem": problem(multicast::usable(device)),
        "links": Vec::from_iter(all.iter().map(link)),
    }))
}
