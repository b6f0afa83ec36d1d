//! Multicast objects. The driver's order is: one process creates, every device is added, and only
//! then does each bind its memory and map the object.

use std::os::fd::{BorrowedFd, OwnedFd};

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED;
use cudarc::driver::sys::{self, CUmulticastGranularity_flags::CU_MULTICAST_GRANULARITY_MINIMUM};

use super::code;
use super::driver::{self, call};
use super::vmm::{self, Handle, Mapping, Place};
use crate::error::{Result, ensure};
use crate::platform::sharing::{Memory, MulticastMember};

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

pub fn create(gpu: Place, world: u32, bytes: u64) -> Result<OwnedFd> {
    let _entered = gpu.context.enter()?;
    let size = vmm::rounded(gpu, bytes)?;
    let wanted = sys::CUmulticastObjectProp {
        numDevices: world,
        size,
        handleTypes: vmm::AS_DESCRIPTOR.0.into(),
        flags: 0,
    };
    let (mut unit, mut raw) = (0, 0);
    // SAFETY: the pointers are to locals.
    unsafe {
        call!(cuMulticastGetGranularity(&mut unit, &wanted, CU_MULTICAST_GRANULARITY_MINIMUM))
    }?;
    ensure!(
        size.is_multiple_of(unit),
        Unsupported,
        "multicast binds {unit} bytes at a time, and the workspace has {size}"
    );
    // SAFETY: the pointers are to locals.
    unsafe { call!(cuMulticastCreate(&mut raw, &wanted)) }?;
    Handle { context: gpu.context, raw }.export()
}

pub struct Member {
    gpu: Place,
    object: Handle,
    /// Bytes bound so far.
    bound: usize,
}

impl Member {
    pub fn join(gpu: Place, object: BorrowedFd) -> Result<Self> {
        let (_entered, object) = (gpu.context.enter()?, Handle::import(gpu.context, object)?);
        // SAFETY: it takes no pointers.
        unsafe { call!(cuMulticastAddDevice(object.raw, gpu.device)) }?;
        Ok(Self { gpu, object, bound: 0 })
    }
}

impl MulticastMember for Member {
    fn bind(mut self: Box<Self>, memory: BorrowedFd, bytes: u64) -> Result<Box<dyn Memory>> {
        let _entered = self.gpu.context.enter()?;
        let (memory, size) =
            (Handle::import(self.gpu.context, memory)?, vmm::rounded(self.gpu, bytes)?);
        // SAFETY: it takes no pointers.
        unsafe { call!(cuMulticastBindMem(self.object.raw, 0, memory.raw, 0, size, 0)) }?;
        self.bound = size;
        Ok(Box::new(Bound {
            mapping: self.object.map(self.gpu, bytes)?,
            _member: self,
            _memory: memory,
        }))
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if self.bound > 0
            && let Ok(_entered) = self.gpu.context.enter()
        {
            // SAFETY: it undoes our own binding.
            let _ = unsafe {
                call!(cuMulticastUnbind(self.object.raw, self.gpu.device, 0, self.bound))
            };
        }
    }
}

/// Its fields drop in order: unmap, unbind, release.
struct Bound {
    mapping: Mapping,
    _member: Box<Member>,
    _memory: Handle,
}

impl Memory for Bound {
    fn address(&self) -> u64 {
        self.mapping.address()
    }
}
