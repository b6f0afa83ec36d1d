//! What is checked of a caller's arrays before a launch.

use crate::algorithm::MAX_MESSAGE_BYTES;
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::platform::{Device, Stream};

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
        stream: Stream,
    ) -> Result<Self> {
        let array = Self::of(name, address, numel, dtype)?;
        if array.bytes > 0 {
            device.check_array(name, address, array.bytes, stream)?;
        }
        Ok(array)
    }

    /// Refuses one that no device could.
    pub fn of(name: &'static str, address: u64, numel: u64, dtype: Dtype) -> Result<Self> {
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
        }
        Ok(Self { name, address, bytes })
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.address.max(other.address)
            < (self.address + self.bytes).min(other.address + other.bytes)
    }

    /// Refuses an overlap, unless `part` begins exactly `offset` bytes into this array.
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
