//! How a message is cut up, and how many threads work on it.
//!
//! Ranks must agree on the slices and tiles without talking, so those follow from the platform, the
//! rank count, the `sharers`, the length and the slot size alone. Only the grid may depend on the card.

use super::Group;
use crate::algorithm::{Algorithm, Protocol};
use crate::platform::abi::{MAX_BLOCKS, MAX_THREADS, PACK_BYTES, WHT6_TILE_PACKS};
use crate::platform::{BLOCK_THREADS, Grid, Platform};

/// Larger scratch slots than this go unused.
pub fn useful_slot_bytes(platform: Platform) -> u64 {
    let step = if platform == Platform::Host { HOST_STEP_PACKS } else { ROOM * STEP_PACKS };
    2 * step * PACK_BYTES
}

/// About a GPU's multiprocessors, as far as the slicing knows.
const ROOM: u64 = 128;
/// Multiprocessors on which no block may wait for a late rank.
const SPARE_MULTIPROCESSORS: u32 = 4;
/// The most that a slice sends to one peer in a step.
const STEP_PACKS: u64 = 4096;
const HOST_STEP_PACKS: u64 = 8192;
/// A tile is a multiple of this, if the slot allows.
const UNIT_PACKS: u64 = 512;

impl Group<'_> {
    fn is_on_cpu(&self) -> bool {
        self.program.device().platform() == Platform::Host
    }

    /// Few enough that a late rank's peers leave it a multiprocessor, as `waiting_blocks` demands.
    fn most_slices(&self) -> u64 {
        (2 * ROOM / u64::from(self.world()).max(2)).min(ROOM / u64::from(self.sharers - 1).max(1))
    }

    /// Blocks wait for their peers' blocks, so those of all the ranks on a GPU must fit at once.
    fn resident_blocks(&self, threads: u32) -> u32 {
        let all = self.program.device().resident_blocks();
        (all / threads.div_ceil(BLOCK_THREADS) / self.sharers).clamp(1, MAX_BLOCKS as u32)
    }

    /// A late rank may first have to run a kernel of its host's that starts only on an empty
    /// multiprocessor. Blocks spread out, so its peers must have fewer than there are of those.
    fn waiting_blocks(&self, threads: u32) -> u32 {
        let multiprocessors = self.program.device().resident_blocks() / 2;
        let usable = multiprocessors.saturating_sub(SPARE_MULTIPROCESSORS);
        let each = usable.checked_div(self.sharers - 1).unwrap_or(u32::MAX);
        each.clamp(1, self.resident_blocks(threads))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub grid: Grid,
    pub slices: u32,
    pub tile_packs: u32,
}

impl Plan {
    #[inline]
    pub fn new(group: &Group, algorithm: Algorithm, bytes: u64) -> Self {
        let (ranks, packs) = (u64::from(group.world()), bytes.div_ceil(PACK_BYTES).max(1));
        // What goes to each peer in a trip.
        let packs = if algorithm.is_twoshot() { packs.div_ceil(ranks) } else { packs };
        if group.is_on_cpu() && algorithm != Algorithm::AllreduceWht6 {
            return Self::alone(group, algorithm.protocol(), packs);
        }
        let mut plan = match algorithm.protocol() {
            _ if algorithm == Algorithm::AllreduceWht6 => {
                Self::tiled(group, packs, 1, WHT6_TILE_PACKS.into(), group.most_slices())
            }
            Protocol::Lamport => Self::lamport(group, packs),
            Protocol::OneTile => Self::flagged(group, algorithm, packs, 1),
            Protocol::TilePerRank => Self::flagged(group, algorithm, packs, 2),
        };
        plan.grid.blocks = plan.grid.blocks.min(group.waiting_blocks(plan.grid.threads));
        plan
    }

    /// Whether a Lamport message has more packs than a GPU's grid has threads.
    pub fn has_loops(&self) -> bool {
        let Grid { blocks, threads } = self.grid;
        self.slices == 0 && threads > 1 && self.tile_packs > blocks * threads
    }

    /// A block to a row, and as far as they go, a thread to a pack.
    pub fn by_rows(group: &Group, rows: u32, row_packs: u32) -> Self {
        let threads = row_packs.div_ceil(row_packs.div_ceil(MAX_THREADS)).next_multiple_of(32);
        Self::of(rows.min(group.waiting_blocks(threads)).into(), threads.into(), 0, 0)
    }

    /// `slices` blocks share each row of `width` logits. Ranks need not agree on that number.
    pub fn by_tiles_of_rows(group: &Group, rows: u32, width: u64) -> Self {
        let most = group.resident_blocks(BLOCK_THREADS);
        // Of a row's tiles, only the last waits.
        let at_once = rows.min(group.waiting_blocks(BLOCK_THREADS));
        let tiles = width.div_ceil(BLOCK_THREADS.into()).min((most / rows).into()).max(1) as u32;
        let tiles = if at_once < rows { 1 } else { tiles };
        Self::of(most.min(at_once * tiles).into(), BLOCK_THREADS.into(), tiles.into(), 0)
    }

    fn of(blocks: u64, threads: u64, slices: u64, tile_packs: u64) -> Self {
        let grid = Grid { blocks: blocks as u32, threads: threads as u32 };
        Self { grid, slices: slices as u32, tile_packs: tile_packs as u32 }
    }

    /// The CPU has one thread, and so one slice. There, even the divisions of `tiled` would show.
    /// A slot has at least 512 bytes, since shorter messages go by Lamport.
    fn alone(group: &Group, protocol: Protocol, packs: u64) -> Self {
        let step = (group.slot_bytes / PACK_BYTES / 2).min(HOST_STEP_PACKS);
        match protocol {
            Protocol::Lamport => Self::of(1, 1, 0, packs),
            Protocol::OneTile => Self::of(1, 1, 1, step / 8 * 8),
            Protocol::TilePerRank => {
                Self::of(1, 1, 1, packs.next_multiple_of(8).min(step / 16 * 8))
            }
        }
    }

    /// A pack a thread, and small blocks first: they start sooner and use more load units.
    fn lamport(group: &Group, packs: u64) -> Self {
        // More blocks than multiprocessors only get in the way of the writes that they poll for.
        let most = ROOM / u64::from(group.sharers).max(2);
        let threads = packs.div_ceil(most).clamp(128, MAX_THREADS.into()).next_multiple_of(32);
        // A lone block gets a warp without payload, whose threads greet the peers.
        let threads = if packs <= threads { packs.next_multiple_of(32) + 32 } else { threads };
        Self::of(packs.div_ceil(threads).min(most), threads, 0, packs)
    }

    fn flagged(group: &Group, algorithm: Algorithm, packs: u64, parts: u64) -> Self {
        let sharers = u64::from(group.sharers);
        if sharers == 1 {
            return Self::tiled(group, packs, parts, STEP_PACKS / parts, group.most_slices());
        }
        let (one_each, tile) = (ROOM / sharers, STEP_PACKS / parts);
        // A second block on a multiprocessor works while the first meets, which pays if most get one.
        if sharers < 4 && packs > 2 * one_each * tile {
            return Self::tiled(group, packs, parts, tile, group.most_slices());
        }
        // Ranks on one GPU share its cache, which holds whole steps from three senders to each. With
        // more senders and many steps, shorter ones keep the scratch there.
        let senders = if algorithm == Algorithm::BroadcastChunked { 1 } else { sharers - 1 };
        let short = (1 << (3 * tile / senders).ilog2()).clamp(2 * UNIT_PACKS, tile);
        let tile = if packs > 3 * one_each * short { short } else { tile };
        let mut plan = Self::tiled(group, packs, parts, tile, one_each);
        if packs > 2 * one_each * UNIT_PACKS {
            plan.grid.threads = MAX_THREADS;
        }
        plan
    }

    /// `packs` go to each peer, `parts` tiles a step. A slot holds two steps of every slice.
    fn tiled(group: &Group, packs: u64, parts: u64, most_tile: u64, most_slices: u64) -> Self {
        let room = group.slot_bytes / PACK_BYTES / (2 * parts);
        let slices = packs.div_ceil(UNIT_PACKS).min(most_slices).min(room / UNIT_PACKS).max(1);
        // Whole cache lines keep neighbouring slices out of each other's way.
        let most_tile = most_tile.min(room / slices) / 8 * 8;
        let steps = packs.div_ceil(slices * most_tile);
        let tile = packs.div_ceil(slices * steps).next_multiple_of(UNIT_PACKS).min(most_tile);
        let slices = slices.min(packs.div_ceil(tile));
        Self::of(slices, BLOCK_THREADS.into(), slices, tile)
    }
}
