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
    let most = Tiling::of(platform, 1, 1);
    2 * most.slices * most.step_packs * PACK_BYTES
}

/// The blocks that may wait for one late rank on its own GPU, as far as the slicing knows.
const MOST_WAITING_BLOCKS: u64 = 128;
/// Multiprocessors on which no block may wait for a late rank.
const SPARE_MULTIPROCESSORS: u32 = 4;

impl Group<'_> {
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

struct Tiling {
    slices: u64,
    /// A tile is a multiple of this, if the slot allows.
    unit_packs: u64,
    /// The most that a slice sends to one peer in a step.
    step_packs: u64,
    threads: u32,
}

impl Tiling {
    fn of(platform: Platform, world: u64, sharers: u64) -> Self {
        match platform {
            Platform::Host => Self { slices: 4, unit_packs: 64, step_packs: 2048, threads: 1 },
            _ => Self {
                slices: (256 / world).min(MOST_WAITING_BLOCKS / (sharers - 1).max(1)),
                unit_packs: 512,
                step_packs: 4096,
                threads: BLOCK_THREADS,
            },
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub grid: Grid,
    pub slices: u32,
    pub tile_packs: u32,
}

impl Plan {
    pub fn new(group: &Group, algorithm: Algorithm, bytes: u64) -> Self {
        let (platform, ranks) = (group.program.device().platform(), u64::from(group.world()));
        let (packs, slot_packs) =
            (bytes.div_ceil(PACK_BYTES).max(1), group.slot_bytes / PACK_BYTES);
        let tiling = Tiling::of(platform, ranks, group.sharers.into());
        let mut plan = match algorithm.protocol() {
            _ if algorithm == Algorithm::Agree => Self::untiled(1, tiling.threads.min(32).into()),
            _ if algorithm == Algorithm::AllreduceWht6 => {
                let tiling = Tiling { step_packs: WHT6_TILE_PACKS.into(), ..tiling };
                Self::tiled(&tiling, packs, 1, slot_packs)
            }
            Protocol::Lamport => Self::lamport(platform, ranks, packs),
            Protocol::OneTile => Self::tiled(&tiling, packs, 1, slot_packs),
            Protocol::TilePerRank => Self::tiled(&tiling, packs.div_ceil(ranks), 2, slot_packs),
        };
        plan.grid.blocks = plan.grid.blocks.min(group.waiting_blocks(plan.grid.threads));
        plan
    }

    /// A block to a row, and as far as they go, a thread to a pack.
    pub fn by_rows(group: &Group, rows: u32, row_packs: u32) -> Self {
        let threads = match group.program.device().platform() {
            Platform::Host => 1,
            _ => row_packs.div_ceil(row_packs.div_ceil(MAX_THREADS)).next_multiple_of(32),
        };
        Self::untiled(rows.min(group.waiting_blocks(threads)).into(), threads.into())
    }

    /// `slices` blocks share each row of `width` logits. Ranks need not agree on that number.
    pub fn by_tiles_of_rows(group: &Group, rows: u32, width: u64) -> Self {
        let tiling = Tiling::of(group.program.device().platform(), 1, 1);
        let most = group.resident_blocks(tiling.threads).min(tiling.slices as u32);
        let tiles = width.div_ceil(BLOCK_THREADS.into()).min((most / rows).into()).max(1) as u32;
        let tiles = if rows > group.waiting_blocks(tiling.threads) { 1 } else { tiles };
        // Of a row's tiles, only the last waits.
        let at_once = rows.min(group.waiting_blocks(tiling.threads));
        let grid = Grid { blocks: most.min(at_once * tiles), threads: tiling.threads };
        Self { grid, slices: tiles, tile_packs: 0 }
    }

    fn untiled(blocks: u64, threads: u64) -> Self {
        Self {
            grid: Grid { blocks: blocks as u32, threads: threads as u32 },
            slices: 0,
            tile_packs: 0,
        }
    }

    fn lamport(platform: Platform, ranks: u64, packs: u64) -> Self {
        if platform == Platform::Host {
            return Self::untiled(packs.div_ceil(64).min(4), 1);
        }
        // A pack a thread, and small blocks first: they start sooner and use more load units.
        let threads = packs.div_ceil(32).next_multiple_of(32).clamp(128, BLOCK_THREADS.into());
        // More blocks only get in the way of the writes that they poll for. A power of two divides
        // the usual lengths evenly.
        let blocks = packs.div_ceil(threads).min(1 << (MAX_BLOCKS as u64 / ranks).ilog2());
        Self::untiled(blocks, threads.min(packs.next_multiple_of(32)))
    }

    /// `packs` go to each peer, `parts` tiles a step. A slot holds two steps of every slice.
    fn tiled(tiling: &Tiling, packs: u64, parts: u64, slot_packs: u64) -> Self {
        let room = slot_packs / (2 * parts);
        let slices = packs
            .div_ceil(tiling.unit_packs)
            .min(tiling.slices)
            .min(room / tiling.unit_packs)
            .max(1);
        // Whole cache lines keep neighbouring slices out of each other's way.
        let most_tile = (tiling.step_packs / parts).min(room / slices) / 8 * 8;
        let steps = packs.div_ceil(slices * most_tile);
        let tile =
            packs.div_ceil(slices * steps).next_multiple_of(tiling.unit_packs).min(most_tile);
        let slices = slices.min(packs.div_ceil(tile)) as u32;
        Self {
            grid: Grid { blocks: slices, threads: tiling.threads },
            slices,
            tile_packs: tile as u32,
        }
    }
}
