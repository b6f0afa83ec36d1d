//! Cuts a message of the flag protocol into channels and tiles.

use super::shapes::{Limits, Plan, Shots};
use crate::abi::PACK_BYTES;
use crate::platform::BLOCK_THREADS;

/// The SM count that plans assume. The real one may differ among the ranks.
pub const NOMINAL_SMS: u64 = 128;
/// The most that a channel sends to one peer in a step.
pub const STEP_PACKS: u64 = 4096;
pub const CPU_STEP_PACKS: u64 = 8192;
/// A tile is a multiple of this, if the scratch allows.
pub const UNIT_PACKS: u64 = 512;

/// `packs` go to each peer, in a tile for each shot in each step. A scratch buffer must hold two
/// steps of every channel.
pub fn tiled(limits: &Limits, packs: u64, shots: Shots, max_tile: u64, max_channels: u64) -> Plan {
    let room = limits.scratch_bytes / PACK_BYTES / (2 * shots.count());
    let channels = packs.div_ceil(UNIT_PACKS).min(max_channels).min(room / UNIT_PACKS).max(1);
    // Tiles of whole cache lines keep neighbouring channels out of each other's way.
    let max_tile = max_tile.min(room / channels) / 8 * 8;
    let steps = packs.div_ceil(channels * max_tile);
    let tile = packs.div_ceil(channels * steps).next_multiple_of(UNIT_PACKS).min(max_tile);
    let channels = channels.min(packs.div_ceil(tile));
    Plan::new(channels, BLOCK_THREADS.into(), channels, tile)
}
