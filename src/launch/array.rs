//! What is checked of a caller's arrays before a launch.

use super::signature::MAX_MESSAGE_BYTES;
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::platform::{Device, Stream};

#[derive(Clone, Copy, Debug)]
pub struct Array {
    pub name: &'static str,
    pub address: u64,
    pub bytes: u64,
    /// The driver's number for the allocation that holds its first byte, or 0 if there is none. An
    /// allocation that takes a freed one's address gets another number.
    pub allocation: u64,
}

impl Array {
    /// Refuses an array that kernels on `device` could not use.
    #[inline(always)]
    pub fn checked(
        device: &dyn Device,
        name: &'static str,
        address: u64,
        numel: u64,
        dtype: Dtype,
        stream: Stream,
    ) -> Result<Self> {
        let mut array = Self::of(name, address, numel, dtype)?;
        if array.bytes > 0 {
            array.allocation = device.check_array(name, address, array.bytes, stream)?;
        }
        Ok(array)
    }

    /// Refuses an array that no device could use.
    #[inline(always)]
    pub fn of(name: &'static str, address: u64, numel: u64, dtype: Dtype) -> Result<Self> {
        // The messages get copies of their own, so that a valid call keeps all this in registers.
        let (size, bytes) = (dtype.size(), numel.saturating_mul(dtype.size()));
        ensure!(
            bytes <= MAX_MESSAGE_BYTES,
            InvalidArgument,
            "{} has {} elements of {}; the limit is {MAX_MESSAGE_BYTES} bytes",
            { name },
            { numel },
            dtype.name()
        );
        if bytes > 0 {
            ensure!(address != 0, InvalidArgument, "{} is null", { name });
            ensure!(
                address.checked_add(bytes).is_some(),
                InvalidArgument,
                "{} ({:#x}) is no address",
                { name },
                { address }
            );
            ensure!(
                address & (size - 1) == 0,
                InvalidArgument,
                "{} ({:#x}) is not aligned to its {}-byte elements",
                { name },
                { address },
                { size }
            );
        }
        Ok(Self { name, address, bytes, allocation: 0 })
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.address.max(other.address)
            < (self.address + self.bytes).min(other.address + other.bytes)
    }

    /// Refuses an overlap, unless `part` begins exactly `offset` bytes into this array.
    #[inline]
    pub fn check_in_place_or_apart(&self, part: &Self, offset: u64) -> Result<()> {
        ensure!(
            part.address == self.address + offset || !self.overlaps(part),
            InvalidArgument,
            "inp and out overlap; in place, {} must begin {offset} bytes into {}",
            part.name,
            self.name
        );
        Ok(())
    }

    pub fn check_apart(&self, other: &Self) -> Result<()> {
        ensure!(!self.overlaps(other), InvalidArgument, "{} overlaps {}", self.name, other.name);
        Ok(())
    }
}
