//! What goes into a plan, and what comes out.

use crate::abi::PACK_BYTES;
use crate::platform::Grid;

/// How a kernel's payload travels. `kernels/sync/` has a file for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Lamport,
    Flag,
    Pull,
}

/// How many trips over the link each element makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shots {
    One = 1,
    /// A reduce-scatter and then an all-gather: each rank sums one part of the message.
    Two = 2,
}

impl Shots {
    pub fn count(self) -> u64 {
        self as u64
    }
}

/// What a plan must fit in.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub is_cpu: bool,
    pub world: u32,
    /// The most ranks that may be on one device.
    pub ranks_per_gpu: u32,
    pub scratch_bytes: u64,
    /// The least of the ranks' `max_blocks`, if the ranks have told each other.
    pub group_max_blocks: u32,
    /// `Device::resident_blocks`, and the operator's limit. From here on, the ranks may differ.
    pub resident_blocks: u32,
    pub max_blocks: u32,
    /// `Device::resident_clusters`, for clusters of 2, 4 and 8 blocks.
    pub resident_clusters: [u32; 3],
}

/// What one launch is to do.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub protocol: Protocol,
    pub shots: Shots,
    /// `Launch::bytes`.
    pub bytes: u64,
    /// The shape of the input, if the op works on rows; otherwise 0.
    pub rows: u32,
    pub cols: u64,
    /// See `Arguments::full_shards`.
    pub full_shards: u32,
}

impl Work {
    /// How many packs go to each peer in one trip.
    pub fn packs_per_peer(&self, limits: &Limits) -> u64 {
        let packs = self.bytes.div_ceil(PACK_BYTES).max(1);
        if self.shots == Shots::Two { packs.div_ceil(limits.world.into()) } else { packs }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub grid: Grid,
    /// `Launch::channels`.
    pub channels: u32,
    /// `Launch::tile_packs`.
    pub tile_packs: u32,
    /// Whether a thread must take several packs where the kernel's instances for a fixed rank count
    /// take one.
    pub has_loops: bool,
    /// `HAS_LARGE_BLOCKS`. The ranks need not agree on it.
    pub has_large_blocks: bool,
}

pub type Planner = fn(&Limits, &Work) -> Plan;

impl Plan {
    pub(super) fn new(blocks: u64, threads: u64, channels: u64, tile_packs: u64) -> Self {
        let grid = Grid { blocks: blocks as u32, threads: threads as u32, cluster: 1 };
        let (channels, tile_packs) = (channels as u32, tile_packs as u32);
        Self { grid, channels, tile_packs, has_loops: false, has_large_blocks: false }
    }

    /// For a Lamport kernel that sends `packs` to each peer. The CPU's instances all have loops.
    pub(super) fn covering(self, packs: u64) -> Self {
        let Grid { blocks, threads, .. } = self.grid;
        Self { has_loops: threads > 1 && packs > u64::from(blocks * threads), ..self }
    }
}
