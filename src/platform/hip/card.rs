//! What the runtime says of a GPU and its links, before anything runs on it.

use std::ffi::CStr;

use bytemuck::Zeroable;

use super::runtime::{self, call};
use super::{api, code};
use crate::error::{Result, ensure};
use crate::platform::sharing::{Link, Uuid};

pub struct Card {
    pub ordinal: i32,
    pub name: String,
    /// Such as `gfx942`. Our code suits every setting of the features that may follow it.
    pub target: String,
    pub uuid: Uuid,
    pub is_integrated: bool,
    /// Compute units, or on Radeon cards pairs of them.
    pub multiprocessors: u32,
    pub clock_khz: u64,
    has_fine_grained_memory: bool,
}

fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into()
}

impl Card {
    pub fn all() -> Result<Vec<Self>> {
        (0..runtime::start()?).map(Self::describe).collect()
    }

    pub fn describe(ordinal: i32) -> Result<Self> {
        let (mut about, mut khz, mut fine) = (api::hipDeviceProp_tR0600::zeroed(), 0, 0);
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(hipGetDevicePropertiesR0600(&mut about, ordinal))?;
            call!(hipDeviceGetAttribute(&mut khz, api::hipDeviceAttributeWallClockRate, ordinal))?;
            call!(hipDeviceGetAttribute(
                &mut fine,
                api::hipDeviceAttributeFineGrainSupport,
                ordinal
            ))?;
        }
        // Some cards have no UUID, and the partitions of one card share its place on the bus.
        let serial = crc32fast::hash(&about.uuid) as i32;
        Ok(Self {
            ordinal,
            name: text(&about.name),
            target: text(&about.gcnArchName).split(':').next().unwrap_or_default().into(),
            uuid: bytemuck::cast([about.pciDomainID, about.pciBusID, about.pciDeviceID, serial]),
            is_integrated: about.integrated != 0,
            multiprocessors: about.multiProcessorCount as u32,
            clock_khz: khz.max(0) as u64,
            has_fine_grained_memory: fine != 0,
        })
    }

    pub fn usable(&self) -> Result<()> {
        let ordinal = self.ordinal;
        code::runs_on(&self.target)?;
        // Asked for such memory anyway, the runtime would silently give the ordinary kind.
        ensure!(
            self.has_fine_grained_memory,
            Unsupported,
            "device {ordinal} has no fine-grained memory; on PCIe, set HSA_FORCE_FINE_GRAIN_PCIE=1"
        );
        ensure!(
            self.clock_khz > 0,
            Unsupported,
            "device {ordinal} does not tell its clock's rate, so waits would have no deadline"
        );
        Ok(())
    }

    /// Fails if this card's kernels cannot reach the other's memory.
    pub fn link_to(&self, peer: i32) -> Result<Link> {
        let (device, mut possible, mut kind) = (self.ordinal, 0, 0);
        if peer == device {
            return Ok(Link::Shared);
        }
        // SAFETY: the pointer is to a local.
        unsafe { call!(hipDeviceCanAccessPeer(&mut possible, device, peer)) }?;
        ensure!(
            possible != 0,
            Unsupported,
            "device {device} has no peer access to device {peer}; on PCIe, check Resizable BAR"
        );
        // SAFETY: the pointers are to locals. The answer only tunes the cost model, so none will do.
        let _ = unsafe { call!(hipExtGetLinkTypeAndHopCount(device, peer, &mut kind, &mut 0)) };
        Ok(if kind == api::HSA_AMD_LINK_INFO_TYPE_XGMI { Link::Fabric } else { Link::Pcie })
    }
}
