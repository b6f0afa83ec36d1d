//! How a message is cut up, and how many threads work on it.
//!
//! Ranks must agree on the slices and tiles without talking, so those follow from the platform, the
//! rank count, the length and the slot size alone. Only the grid may depend on the card.

use super::Call;
use crate::algorithm::Algorithm;
use crate::platform::abi::{MAX_BLOCKS, MAX_THREADS, PACK_BYTES};
use crate::platform::{Device, Grid, Platform};

pub fn tune(i: usize, default: u64) -> u64 {
    //TUNE
    static T: once_cell::sync::Lazy<Vec<Option<u64>>> = once_cell::sync::Lazy::new(|| {
        (0..12).map(|i| std::env::var(format!("T{i}")).ok().and_then(|v| v.parse().ok())).collect()
    }); //TUNE
    T[i].unwrap_or(default) //TUNE
} //TUNE

/// The longest message for which a bare call takes the Lamport path.
pub fn lamport_limit(platform: Platform, _world: u32) -> u64 {
    match platform {
        Platform::Host => 4 << 10,
        Platform::Cuda => tune(0, 1 << 20),
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub grid: Grid,
    pub slices: u32,
    pub tile_packs: u32,
}

impl Plan {
    pub fn new(device: &dyn Device, world: u32, call: &Call, slot_bytes: u64) -> Self {
        let packs = call.bytes.div_ceil(PACK_BYTES).max(1);
        let mut plan = match call.algorithm {
            Algorithm::AllreduceLamport => Self::lamport(device.platform(), packs),
            Algorithm::AllreduceFlag => {
                Self::tiled(device.platform(), world, packs, slot_bytes / PACK_BYTES)
            }
        };
        // Blocks wait for their peers' blocks, so all must fit even if the ranks share one GPU.
        plan.grid.blocks = plan.grid.blocks.min(device.resident_blocks() / world).max(1);
        plan
    }

    fn lamport(platform: Platform, packs: u64) -> Self {
        let grid = match platform {
            Platform::Host => Grid { blocks: packs.div_ceil(64).min(4) as u32, threads: 1 },
            Platform::Cuda => {
                // A pack a thread, and small blocks first: they start sooner and use more load units.
                let threads = packs
                    .div_ceil(tune(1, 32))
                    .next_multiple_of(32)
                    .clamp(tune(2, 128), MAX_THREADS.into());
                let blocks = packs.div_ceil(threads).min(tune(3, MAX_BLOCKS as u64));
                Grid {
                    blocks: blocks as u32,
                    threads: threads.min(packs.next_multiple_of(32)) as u32,
                }
            }
        };
        Self { grid, slices: 0, tile_packs: tune(4, 3) as u32 }
    }

    fn tiled(platform: Platform, world: u32, packs: u64, slot_packs: u64) -> Self {
        let (most_slices, least_tile, most_tile, threads) = match platform {
            Platform::Host => (4, 64, 2048, 1),
            Platform::Cuda => (
                tune(5, 256 / u64::from(world)).min(MAX_BLOCKS as u64),
                512,
                tune(6, 2048),
                MAX_THREADS,
            ),
        };
        // A slot holds two tiles of every slice.
        let slices = packs.div_ceil(least_tile).min(most_slices).min(slot_packs / 2).max(1);
        let most_tile = most_tile.min(slot_packs / (2 * slices));
        let steps = packs.div_ceil(slices * most_tile);
        let tile = packs.div_ceil(slices * steps).next_multiple_of(least_tile).min(most_tile);
        let slices = slices.min(packs.div_ceil(tile)) as u32;
        Self { grid: Grid { blocks: slices, threads }, slices, tile_packs: tile as u32 }
    }
}
