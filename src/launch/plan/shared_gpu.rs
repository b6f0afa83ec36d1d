//! The policy for ranks that share a GPU, as in tests, under MPS, or as threads. Users have a GPU for
//! each rank, and then every function here leaves the whole GPU to that rank.

use super::shapes::{Limits, Plan, Shots};
use super::tiles::{NOMINAL_SMS, STEP_PACKS, UNIT_PACKS, tiled};
use crate::abi::{MAX_BLOCKS, MAX_THREADS};
use crate::platform::BLOCK_THREADS;

/// SMs on which no block may wait for a late rank.
const SPARE_SMS: u32 = 4;

pub fn sms_per_rank(limits: &Limits) -> u64 {
    NOMINAL_SMS / u64::from(limits.ranks_per_gpu)
}

/// Few enough channels that `waiting_blocks` gives each its own block, on a GPU of the usual size.
pub fn max_channels(limits: &Limits) -> u64 {
    NOMINAL_SMS / u64::from(limits.ranks_per_gpu - 1).max(1)
}

/// How many blocks each rank may launch, so that the blocks of all ranks on a GPU fit at once.
pub fn resident_blocks(limits: &Limits, threads: u32) -> u32 {
    let all = limits.resident_blocks / threads.div_ceil(BLOCK_THREADS);
    (all / limits.ranks_per_gpu).clamp(1, limits.max_blocks.min(MAX_BLOCKS as u32))
}

/// How many of a rank's blocks may wait for a peer.
///
/// A late rank may first have to run a kernel of the application's, which may need an empty SM. The
/// GPU spreads blocks over all SMs. To leave the late rank an empty one, its peers together launch
/// fewer blocks than there are SMs.
pub fn waiting_blocks(limits: &Limits, threads: u32) -> u32 {
    let usable_sms = (limits.resident_blocks / 2).saturating_sub(SPARE_SMS);
    let each = usable_sms.checked_div(limits.ranks_per_gpu - 1).unwrap_or(u32::MAX);
    each.clamp(1, resident_blocks(limits, threads))
}

/// `None` where the plan of a rank with its own GPU applies. Each rank receives from `senders` others
/// on its GPU.
pub fn flag_plan(limits: &Limits, packs: u64, shots: Shots, senders: u32) -> Option<Plan> {
    let (sms, tile) = (sms_per_rank(limits), STEP_PACKS / shots.count());
    // A second block on an SM works while the first is in a barrier. That pays if most SMs get one.
    let fills_sms_twice = limits.ranks_per_gpu < 4 && packs > 2 * sms * tile;
    if limits.ranks_per_gpu == 1 || fills_sms_twice {
        return None;
    }
    // The ranks share the L2 cache, which holds whole steps from three senders to each rank. With
    // more senders and many steps, shorter tiles keep the scratch in that cache.
    let short = (1 << (3 * tile / u64::from(senders)).ilog2()).clamp(2 * UNIT_PACKS, tile);
    let tile = if packs > 3 * sms * short { short } else { tile };
    let mut plan = tiled(limits, packs, shots, tile, sms);
    if packs > 2 * sms * UNIT_PACKS {
        plan.grid.threads = MAX_THREADS;
    }
    Some(plan)
}
