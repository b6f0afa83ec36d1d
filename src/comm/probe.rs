//! Proves P2P access. Some systems claim it and then lose the writes.

use crate::abi::MAX_RANKS;
use crate::error::{Error, Result, ensure};
use crate::launch::{LINK_REMEDY, Status, Words};
use crate::transport::{Region, Transport};

/// The probe needs a word for each rank, in every rank's memory.
pub const PROBE_BYTES: u64 = 8 * MAX_RANKS as u64;

/// Each rank writes a word to every rank. It then reads all the words that it received, and
/// every rank's own.
///
/// # Safety
/// Every piece of `region` has `PROBE_BYTES` to spare at `offset`.
pub unsafe fn probe(
    transport: &mut Transport,
    words: &Words,
    status: &Status,
    region: &Region,
    offset: u64,
) -> Result<()> {
    let word = |from: usize, to: usize| 0x5eed_0000_5eed_0000 | (from as u64) << 32 | to as u64;
    let place = |from: usize, to: usize| region.pieces[to] + offset + 8 * from as u64;
    let (me, ranks) = (transport.rank, 0..region.pieces.len());
    // SAFETY: the caller vouches for the place.
    let write = |to| unsafe { words.write(place(me, to), word(me, to)) };
    let written = ranks.clone().try_for_each(write).map_err(Error::into_unsupported);
    transport.bootstrap.vote("write to its peers", written)?;

    let confirm = |(from, to)| {
        // SAFETY: the caller vouches for the place.
        let found = unsafe { words.read(place(from, to), status) }?;
        ensure!(
            found == word(from, to),
            Unsupported,
            "it does not see what rank {from} wrote to rank {to}; {LINK_REMEDY}"
        );
        Ok(())
    };
    let confirmed = ranks.flat_map(|rank| [(rank, me), (rank, rank)]).try_for_each(confirm);
    transport.bootstrap.vote("confirm peer access", confirmed.map_err(Error::into_unsupported))
}
