//! The driver's virtual-memory calls: memory that travels as a file descriptor.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED as DESCRIPTORS,
    CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED as VIRTUAL_MEMORY,
};
use cudarc::driver::sys::{self, CUmemAllocationHandleType};

use super::context::Context;
use super::driver::{self, call};
use crate::error::{Attempt, Result};
use crate::platform::sharing::Memory;

pub const AS_DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

pub fn is_supported(device: sys::CUdevice) -> bool {
    [VIRTUAL_MEMORY, DESCRIPTORS]
        .into_iter()
        .all(|which| driver::attribute(device, which).is_ok_and(|has| has != 0))
}

/// A context, and its device.
#[derive(Clone, Copy)]
pub struct Place {
    pub context: Context,
    pub device: sys::CUdevice,
}

fn location(gpu: Place) -> sys::CUmemLocation {
    sys::CUmemLocation {
        type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        id: gpu.device,
    }
}

fn properties(gpu: Place) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: AS_DESCRIPTOR,
        location: location(gpu),
        win32HandleMetaData: std::ptr::null_mut(),
        // SAFETY: they are integers, and zero asks for nothing.
        allocFlags: unsafe { std::mem::zeroed() },
    }
}

/// The size of the allocation that holds `bytes`.
pub fn rounded(gpu: Place, bytes: u64) -> Result<usize> {
    let (mut unit, least) =
        (0, sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    // SAFETY: the pointers are to locals.
    unsafe { call!(cuMemGetAllocationGranularity(&mut unit, &properties(gpu), least)) }?;
    Ok((bytes as usize).next_multiple_of(unit))
}

/// A reference to physical memory, or to a multicast object.
pub struct Handle {
    pub context: Context,
    pub raw: sys::CUmemGenericAllocationHandle,
}

impl Handle {
    pub fn allocate(gpu: Place, bytes: u64) -> Result<Self> {
        let (_entered, mut raw) = (gpu.context.enter()?, 0);
        let size = rounded(gpu, bytes)?;
        // SAFETY: the pointers are to locals.
        unsafe { call!(cuMemCreate(&mut raw, size, &properties(gpu), 0)) }?;
        Ok(Self { context: gpu.context, raw })
    }

    pub fn import(context: Context, descriptor: BorrowedFd) -> Result<Self> {
        let (_entered, mut raw) = (context.enter()?, 0);
        let number = descriptor.as_raw_fd() as usize as *mut c_void;
        // SAFETY: the driver takes the descriptor's number in place of a pointer, and leaves it open.
        unsafe { call!(cuMemImportFromShareableHandle(&mut raw, number, AS_DESCRIPTOR)) }?;
        Ok(Self { context, raw })
    }

    pub fn export(&self) -> Result<OwnedFd> {
        let (_entered, mut number) = (self.context.enter()?, -1);
        // SAFETY: the driver writes a new descriptor, which is then ours.
        let descriptor = unsafe {
            call!(cuMemExportToShareableHandle(
                (&raw mut number).cast(),
                self.raw,
                AS_DESCRIPTOR,
                0
            ))?;
            OwnedFd::from_raw_fd(number)
        };
        rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::CLOEXEC)
            .attempting("keep a descriptor private")?;
        Ok(descriptor)
    }

    pub fn into_memory(self, gpu: Place, bytes: u64) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Mapped { mapping: self.map(gpu, bytes, 0)?, handle: self }))
    }

    /// Granting `gpu` access is all the peer access that it needs. An `alignment` of 0 is the usual.
    pub fn map(&self, gpu: Place, bytes: u64, alignment: u64) -> Result<Mapping> {
        let _entered = gpu.context.enter()?;
        let (size, mut address) = (rounded(gpu, bytes)?, 0);
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: location(gpu), flags };
        // SAFETY: the pointers are to locals, and the range is one that we have just reserved.
        unsafe {
            call!(cuMemAddressReserve(&mut address, size, alignment as usize, 0, 0))?;
            let mapping = Mapping { context: gpu.context, address, size };
            call!(cuMemMap(address, size, 0, self.raw, 0))?;
            call!(cuMemSetAccess(address, size, &access, 1))?;
            Ok(mapping)
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: the reference is ours.
            let _ = unsafe { call!(cuMemRelease(self.raw)) };
        }
    }
}

pub struct Mapping {
    context: Context,
    pub address: u64,
    size: usize,
}

struct Mapped {
    mapping: Mapping,
    handle: Handle,
}

impl Memory for Mapped {
    fn address(&self) -> u64 {
        self.mapping.address
    }

    fn driver_handle(&self) -> Option<u64> {
        Some(self.handle.raw)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: the range is ours. If nothing was mapped there, the first call only fails.
            let _ = unsafe {
                (
                    call!(cuMemUnmap(self.address, self.size)),
                    call!(cuMemAddressFree(self.address, self.size)),
                )
            };
        }
    }
}
