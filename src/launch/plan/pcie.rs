//! The plans of the kernels for PCIe: through host memory, staggered, and compressed.
//!
//! A few blocks fill such a link. The host kernels' figures were tuned on PCIe 5. Those of the
//! others follow from the link's latency and bandwidth.

use super::shapes::{Limits, Plan, Shots, Work};
use super::tiles::{STEP_PACKS, UNIT_PACKS, tiled};
use super::{max_channels, resident};
use crate::abi::{HOST_PLACES, MAX_THREADS, WHT6_STEP_PACKS};

/// With a pack for each of their threads, they have 128 KiB in flight: 2 microseconds of PCIe 5.
const STAGGERED_CHANNELS: u64 = 16;
/// The most blocks with payload in a host Lamport kernel.
const LAMPORT_BLOCKS: u64 = 32;
/// A send buffer has at least this many segments, and each channel needs one.
const MAX_HOST_CHANNELS: u64 = 64;

/// One more block, without payload, takes the fence of `HostRound::start` off the others' time.
fn with_spare_block(limits: &Limits, mut plan: Plan) -> Plan {
    plan.grid.blocks += 1;
    resident(limits, plan)
}

/// One thread for each pack.
pub fn host_lamport(limits: &Limits, work: &Work) -> Plan {
    let packs = work.packs_per_peer(limits);
    let threads =
        packs.div_ceil(LAMPORT_BLOCKS).clamp(256, MAX_THREADS.into()).next_multiple_of(32);
    with_spare_block(limits, Plan::new(packs.div_ceil(threads).min(LAMPORT_BLOCKS), threads, 0, 0))
}

/// A block for each row of 16-bit values. Two more warps stand in for the spare block.
pub fn host_rows(limits: &Limits, work: &Work) -> Plan {
    let threads = (work.cols / 8 + 64).next_multiple_of(32).min(MAX_THREADS.into());
    resident(limits, Plan::new(work.rows.into(), threads, 0, 0))
}

/// A place of the host flag protocol has a tile for each rank whatever the shots, and a copy of its
/// scratch is a scratch buffer for each rank. So its tiles fit like those of a one-shot, but
/// for the third place.
///
/// The link runs one way only until the first step is written, so tiles are short. With more ranks,
/// each channel has more tiles in a step, and so fewer channels fill the link.
pub fn host_tiles(limits: &Limits, work: &Work) -> Plan {
    let channels = (MAX_HOST_CHANNELS / u64::from(limits.world)).max(8).min(max_channels(limits));
    let packs = work.packs_per_peer(limits);
    let scratch_bytes = limits.scratch_bytes / u64::from(HOST_PLACES) * 2;
    with_spare_block(
        limits,
        tiled(&Limits { scratch_bytes, ..*limits }, packs, Shots::One, UNIT_PACKS, channels),
    )
}

/// Few channels with long tiles stay in step, and so send to the same peer at the same time.
pub fn staggered(limits: &Limits, work: &Work) -> Plan {
    let (packs, channels) =
        (work.packs_per_peer(limits), max_channels(limits).min(STAGGERED_CHANNELS));
    resident(limits, tiled(limits, packs, Shots::Two, STEP_PACKS / 2, channels))
}

/// The codes of all ranks' tiles must fit in shared memory, where each tile is rounded up to 64 packs.
fn compressed_tile(limits: &Limits) -> u64 {
    (WHT6_STEP_PACKS / limits.world / 64 * 64).into()
}

/// The codec takes more SMs than the link does.
pub fn compressed(limits: &Limits, work: &Work) -> Plan {
    let (packs, tile) = (work.packs_per_peer(limits), compressed_tile(limits));
    resident(limits, tiled(limits, packs, Shots::Two, tile, max_channels(limits)))
}

pub fn host_compressed(limits: &Limits, work: &Work) -> Plan {
    let (packs, tile) = (work.packs_per_peer(limits), compressed_tile(limits));
    let channels = max_channels(limits).min(MAX_HOST_CHANNELS);
    with_spare_block(limits, tiled(limits, packs, Shots::One, tile, channels))
}
