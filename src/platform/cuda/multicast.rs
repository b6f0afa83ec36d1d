//! Multicast objects. The driver's order is: one process creates, every device is added, and only
//! then does each bind its memory and map the object. Like NCCL, r4d keeps the handles that it got
//! at creation, and imports only those of other processes.

use std::os::fd::{BorrowedFd, OwnedFd};

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED;
use cudarc::driver::sys::{self, CUmulticastGranularity_flags::CU_MULTICAST_GRANULARITY_MINIMUM};

use super::code;
use super::driver::{self, call};
use super::vmm::{self, Handle, Mapping, Place};
use crate::error::{Result, ensure};
use crate::platform::sharing::{Memory, Multicast, MulticastObject};

pub fn usable(device: sys::CUdevice) -> Result<()> {
    ensure!(
        code::has_multimem(device)?,
        Unsupported,
        "multimem needs sm_90 or later, and a build by nvcc 12.2 or later"
    );
    let supported = driver::attribute(device, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED)? != 0;
    ensure!(supported, Unsupported, "device {device} has no multicast, which needs NVSwitch");
    Ok(())
}

fn properties(world: u32, size: usize) -> sys::CUmulticastObjectProp {
    let handle_types = vmm::AS_DESCRIPTOR.0.into();
    sys::CUmulticastObjectProp { numDevices: world, size, handleTypes: handle_types, flags: 0 }
}

impl Multicast for Place {
    fn unit(&self, world: u32) -> Result<u64> {
        let (_entered, mut unit) = (self.context.enter()?, 0);
        let wanted = properties(world, vmm::rounded(*self, 1)?);
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(cuMulticastGetGranularity(&mut unit, &wanted, CU_MULTICAST_GRANULARITY_MINIMUM))
        }?;
        // Both granularities are powers of two.
        Ok(vmm::rounded(*self, unit as u64)? as u64)
    }

    fn create(&self, world: u32, bytes: u64) -> Result<(Box<dyn MulticastObject>, OwnedFd)> {
        let (_entered, mut raw) = (self.context.enter()?, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(cuMulticastCreate(&mut raw, &properties(world, bytes as usize))) }?;
        let handle = Handle { context: self.context, raw };
        let descriptor = handle.export()?;
        Ok((Box::new(Object { gpu: *self, handle, bound: None }), descriptor))
    }

    fn import(&self, descriptor: BorrowedFd) -> Result<Box<dyn MulticastObject>> {
        let handle = Handle::import(self.context, descriptor)?;
        Ok(Box::new(Object { gpu: *self, handle, bound: None }))
    }
}

struct Object {
    gpu: Place,
    handle: Handle,
    /// With its size.
    bound: Option<(Box<dyn Memory>, usize)>,
}

impl MulticastObject for Object {
    fn add_this_device(&self) -> Result<()> {
        let _entered = self.gpu.context.enter()?;
        // SAFETY: it takes no pointers.
        unsafe { call!(cuMulticastAddDevice(self.handle.raw, self.gpu.device)) }
    }

    fn bind(
        mut self: Box<Self>,
        memory: Box<dyn Memory>,
        bytes: u64,
        unit: u64,
    ) -> Result<Box<dyn Memory>> {
        let _entered = self.gpu.context.enter()?;
        let (raw, size) = (memory.driver_handle().expect("it has a descriptor"), bytes as usize);
        // SAFETY: it takes no pointers.
        unsafe { call!(cuMulticastBindMem(self.handle.raw, 0, raw, 0, size, 0)) }?;
        self.bound = Some((memory, size));
        Ok(Box::new(Bound { mapping: self.handle.map(self.gpu, bytes, unit)?, _object: self }))
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if let Some((_, size)) = self.bound
            && let Ok(_entered) = self.gpu.context.enter()
        {
            // SAFETY: it undoes our own binding.
            let _ = unsafe { call!(cuMulticastUnbind(self.handle.raw, self.gpu.device, 0, size)) };
        }
    }
}

/// Its fields drop in order: unmap, unbind, release.
struct Bound {
    mapping: Mapping,
    _object: Box<Object>,
}

impl Memory for Bound {
    fn address(&self) -> u64 {
        self.mapping.address
    }
}
