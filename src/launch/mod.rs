//! From a call to a kernel launch, the same for both doors.

mod plan;
mod program;
mod watch;

pub use plan::{Plan, lamport_limit};
pub use program::Program;
pub use watch::Watcher;

use bytemuck::Zeroable;

use crate::algorithm::{Algorithm, MAX_MESSAGE_BYTES};
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::platform::abi::{BYTES_PER_NOTE, Control, GREETING_CALL_BITS, Inbox, Launch};
use crate::platform::{Device, Stream};

/// Bytes that an `Inbox::control` needs for `lanes` lanes.
pub const fn control_bytes(lanes: u64, stage_bytes: u64) -> u64 {
    size_of::<Control>() as u64 + lanes * 2 * (stage_bytes + stage_bytes / BYTES_PER_NOTE)
}

/// A caller's array.
#[derive(Clone, Copy, Debug)]
pub struct Array {
    pub name: &'static str,
    pub address: u64,
    pub bytes: u64,
}

impl Array {
    /// Refuses an array that kernels on `device` could not use.
    pub fn checked(
        device: &dyn Device,
        name: &'static str,
        address: u64,
        numel: u64,
        dtype: Dtype,
    ) -> Result<Self> {
        let bytes = numel.saturating_mul(dtype.size());
        ensure!(
            bytes <= MAX_MESSAGE_BYTES,
            InvalidArgument,
            "{name} has {numel} elements of {}; the limit is {MAX_MESSAGE_BYTES} bytes",
            dtype.name()
        );
        if bytes > 0 {
            ensure!(address != 0, InvalidArgument, "{name} is null");
            ensure!(
                address.checked_add(bytes).is_some(),
                InvalidArgument,
                "{name} ({address:#x}) is no address"
            );
            ensure!(
                address.is_multiple_of(dtype.size()),
                InvalidArgument,
                "{name} ({address:#x}) is not aligned to its {}-byte elements",
                dtype.size()
            );
            device.check_array(name, address, bytes)?;
        }
        Ok(Self { name, address, bytes })
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.address.max(other.address)
            < (self.address + self.bytes).min(other.address + other.bytes)
    }

    pub fn check_apart(&self, other: &Self) -> Result<()> {
        ensure!(!self.overlaps(other), InvalidArgument, "{} overlaps {}", self.name, other.name);
        Ok(())
    }
}

/// One rank's view of the memory through which its group talks.
#[derive(Clone, Copy)]
pub struct Group<'a> {
    pub program: &'static Program,
    pub watcher: &'a Watcher,
    pub rank: u32,
    pub inboxes: &'a [Inbox],
    pub seq: u64,
    pub stage_bytes: u64,
    pub slot_bytes: u64,
}

/// What one launch is to do.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub algorithm: Algorithm,
    pub dtype: Dtype,
    pub input: u64,
    pub output: u64,
    pub bytes: u64,
}

impl Call {
    /// From the top: 38 bits of length, 5 of algorithm, 4 of dtype, 5 spare, and the call number's.
    fn signature(&self) -> u64 {
        let signature = (self.bytes << 5 | (self.algorithm as u64 + 1)) << 4 | self.dtype as u64;
        signature << 5 << GREETING_CALL_BITS
    }
}

impl Group<'_> {
    /// Launches `call`, unless the group has failed.
    ///
    /// # Safety
    /// The group's memory and the call's arrays have the sizes given, and outlive the kernel.
    pub unsafe fn launch(&self, call: &Call, stream: Stream) -> Result<()> {
        let (device, world) = (self.program.device(), self.inboxes.len() as u32);
        self.watcher.check(world)?;
        let plan = Plan::new(device, world, call, self.slot_bytes);
        let mut launch = Launch {
            input: call.input,
            output: call.output,
            bytes: call.bytes,
            signature: call.signature(),
            seq: self.seq,
            watch: self.watcher.address(),
            rank: self.rank,
            world,
            stage_bytes: self.stage_bytes as u32,
            algorithm: call.algorithm as u32,
            slot_bytes: self.slot_bytes,
            slices: plan.slices,
            tile_packs: plan.tile_packs,
            own: self.inboxes[self.rank as usize],
            ..Launch::zeroed()
        };
        launch.inboxes[..self.inboxes.len()].copy_from_slice(self.inboxes);
        let kernel = self.program.kernel(call.algorithm, call.dtype, world);
        // SAFETY: the plan fits the slots and stages, and the caller vouches for the rest.
        unsafe { device.launch(kernel, plan.grid, &launch, stream) }?;
        // On the CPU the kernel has run by now.
        self.watcher.check(world)
    }
}
