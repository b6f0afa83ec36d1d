//! From a message to a grid. Everything here is a pure function, and `src/ops/properties.rs` tests it
//! for every kernel.
//!
//! Ranks must agree on the channels and tiles without talking. So those follow only from what is the
//! same on all ranks, and only the grid may depend on the rest of the `Limits`.

pub mod pcie;
mod pull;
mod rows;
mod shapes;
mod shared_gpu;
mod tiles;

pub use rows::{blocks_per_row, cluster_per_row, rows_per_launch};
pub use shapes::{Limits, Plan, Planner, Protocol, Shots, Work};
use tiles::{CPU_STEP_PACKS, NOMINAL_SMS, STEP_PACKS, tiled};

use crate::abi::{BROADCAST_TILE_WARPS, MAX_THREADS, PACK_BYTES};

/// Scratch buffers larger than this go unused.
pub fn useful_scratch_bytes(is_cpu: bool) -> u64 {
    let step = if is_cpu { CPU_STEP_PACKS } else { NOMINAL_SMS * STEP_PACKS };
    2 * step * PACK_BYTES
}

/// The most bytes that one launch takes of a message, or of a shard if the op has shards.
pub fn bytes_per_launch(
    protocol: Protocol,
    shots: Shots,
    world: u64,
    (lamport_bytes, scratch_bytes): (u64, u64),
) -> u64 {
    match (protocol, shots) {
        (Protocol::Lamport, Shots::One) => lamport_bytes,
        // A Lamport buffer holds one rank's part of the input, and then that part's sums.
        (Protocol::Lamport, Shots::Two) => lamport_bytes / 2 * world,
        (Protocol::Flag, _) => u64::MAX,
        // What is not registered must fit the scratch, a shard to a buffer.
        (Protocol::Pull, Shots::One) => scratch_bytes,
        (Protocol::Pull, Shots::Two) => scratch_bytes * world,
    }
}

/// The usual plan, for a kernel in which every rank sends to every peer.
pub fn by_bytes(limits: &Limits, work: &Work) -> Plan {
    by_bytes_from(limits, work, work.full_shards.min(limits.ranks_per_gpu - 1))
}

/// For a kernel in which only the root sends.
pub fn from_root(limits: &Limits, work: &Work) -> Plan {
    by_bytes_from(limits, work, 1)
}

/// A block for each tile of the Lamport broadcast.
pub fn broadcast_tiles(limits: &Limits, work: &Work) -> Plan {
    let (packs, tile) = (work.packs_per_peer(limits), u64::from(BROADCAST_TILE_WARPS) * 32);
    let threads = if limits.is_cpu { 1 } else { tile.min(packs.next_multiple_of(32) + 32) };
    resident(limits, Plan::new(packs.div_ceil(tile), threads, 0, 0))
}

/// For a flag one-shot that holds a tile in shared memory, where at most `tile_packs` fit.
pub fn small_tiles(limits: &Limits, work: &Work, tile_packs: u32) -> Plan {
    let packs = work.packs_per_peer(limits);
    let plan = tiled(limits, packs, Shots::One, tile_packs.into(), max_channels(limits));
    resident(limits, plan)
}

/// For the self-test: one small block, so that even a short message takes the loops of a long one,
/// over packs, channels and steps.
pub fn narrow(limits: &Limits, work: &Work) -> Plan {
    match work.protocol {
        Protocol::Lamport => Plan { has_loops: true, ..Plan::new(1, 32, 0, 0) },
        Protocol::Flag => Plan::new(1, 32, 2, 8),
        Protocol::Pull => Plan::new(1, 32, 2, work.packs_per_peer(limits).div_ceil(2)),
    }
}

fn by_bytes_from(limits: &Limits, work: &Work, senders_on_gpu: u32) -> Plan {
    let packs = work.packs_per_peer(limits);
    if limits.is_cpu {
        return on_cpu(limits, work, packs);
    }
    let plan = match work.protocol {
        Protocol::Lamport => return resident(limits, lamport(limits, packs)).covering(packs),
        Protocol::Pull => pull::plan(limits, packs, work.shots),
        Protocol::Flag => shared_gpu::flag_plan(limits, packs, work.shots, senders_on_gpu)
            .unwrap_or_else(|| {
                let tile = STEP_PACKS / work.shots.count();
                tiled(limits, packs, work.shots, tile, max_channels(limits))
            }),
    };
    resident(limits, plan)
}

/// Blocks wait for their peers' blocks, so a grid must fit on the GPU all at once.
fn resident(limits: &Limits, mut plan: Plan) -> Plan {
    plan.grid.blocks = plan.grid.blocks.min(shared_gpu::waiting_blocks(limits, plan.grid.threads));
    plan
}

/// With more ranks, each channel has more to send, and so fewer channels fill the link. A block with
/// several channels would open and close each in turn.
fn max_channels(limits: &Limits) -> u64 {
    let most =
        (2 * NOMINAL_SMS / u64::from(limits.world).max(2)).min(limits.group_max_blocks.into());
    most.min(shared_gpu::max_channels(limits))
}

/// One thread for each pack. Small blocks come first: they start sooner, and use more load units.
fn lamport(limits: &Limits, packs: u64) -> Plan {
    // More polling blocks than this only delay the writes that they poll for.
    let most = (NOMINAL_SMS / 2).min(shared_gpu::sms_per_rank(limits));
    let most = most.min(limits.max_blocks.into());
    // With many peers, a warp has enough loads and stores to keep an SM's load unit busy.
    let least = if limits.world > 4 && packs > 64 { 64 } else { 128 };
    let threads = packs.div_ceil(most).clamp(least, MAX_THREADS.into()).next_multiple_of(32);
    // A single block gets an extra warp with no payload, whose threads send the call headers.
    let threads = if packs <= threads { packs.next_multiple_of(32) + 32 } else { threads };
    let threads = threads.min(MAX_THREADS.into());
    let plan = Plan::new(packs.div_ceil(threads).min(most), threads, 0, 0);
    // Beyond this, a trip for the headers takes less time than all warps' polls of them.
    Plan { has_large_blocks: threads > 256, ..plan }
}

/// The CPU has one thread, and so one channel. There, even the divisions in `tiled` would show in
/// the time. A step needs 512 bytes of scratch. A communicator has at least 4096, and the bare API
/// runs a flag kernel only for a message of over 512 bytes that fits its scratch.
fn on_cpu(limits: &Limits, work: &Work, packs: u64) -> Plan {
    let step = (limits.scratch_bytes / PACK_BYTES / 2).min(CPU_STEP_PACKS);
    match (work.protocol, work.shots) {
        (Protocol::Lamport, _) => Plan::new(1, 1, 0, 0),
        (Protocol::Pull, _) => Plan::new(1, 1, 1, packs),
        (Protocol::Flag, Shots::One) => Plan::new(1, 1, 1, step / 8 * 8),
        (Protocol::Flag, Shots::Two) => {
            Plan::new(1, 1, 1, packs.next_multiple_of(8).min(step / 16 * 8))
        }
    }
}
