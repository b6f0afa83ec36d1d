//! Proves P2P access. Some systems claim it and then lose the writes.

use super::p2p::{Region, Transport};
use crate::abi::MAX_RANKS;
use crate::error::{Error, Result, error};
use crate::platform::SideStream;

/// The probe needs a word for each rank, in every rank's memory.
pub const PROBE_BYTES: u64 = 8 * MAX_RANKS as u64;

impl Transport {
    /// Each rank writes a word to every rank, and then reads every rank's words.
    ///
    /// # Safety
    /// Every piece of `region` has `PROBE_BYTES` to spare at `offset`.
    pub unsafe fn probe(
        &mut self,
        side: &dyn SideStream,
        region: &Region,
        offset: u64,
    ) -> Result<()> {
        let word = |from: usize, to: usize| 0x5eed_0000_5eed_0000 | (from as u64) << 32 | to as u64;
        let places = || region.pieces.iter().map(|piece| piece + offset).enumerate();
        let me = self.rank;
        // SAFETY: the caller vouches for the place, and this rank's word lies within it.
        let write =
            |(to, place)| unsafe { side.write(place + 8 * me as u64, &word(me, to).to_ne_bytes()) };
        let written = places().try_for_each(write).map_err(Error::into_unsupported);
        self.bootstrap.vote("write to its peers", written)?;

        let read = |(to, place)| {
            let mut words = vec![0u64; region.pieces.len()];
            // SAFETY: the caller vouches for the place, which has a word for each rank.
            unsafe { side.read(place, bytemuck::cast_slice_mut(&mut words)) }?;
            match (0..words.len()).find(|&from| words[from] != word(from, to)) {
                None => Ok(()),
                Some(from) => Err(error!(
                    Unsupported,
                    "it does not see what rank {from} wrote to rank {to}; on PCIe, check the IOMMU and ACS"
                )),
            }
        };
        let confirmed = places().try_for_each(read).map_err(Error::into_unsupported);
        self.bootstrap.vote("confirm peer access", confirmed)
    }
}
