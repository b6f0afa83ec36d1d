//! The bare door: the host owns the buffers, and passes them to every call.
//!
//! A flags allocation is larger than the host asked for. Its hidden room holds the `Control` block
//! and the Lamport stages, which must be zero between calls and so cannot share the scratch.

pub mod buffers;
pub mod entries;
pub mod group;
mod handle;
mod selftest;

pub use handle::HANDLE_BYTES;

use crate::launch::control_bytes;

/// Hosts size their flags and counters from this.
pub const AR_MAX_BLOCKS: u64 = 512;
const FLAG_BYTES_PER_PEER: u64 = AR_MAX_BLOCKS * 4;
const STAGE_BYTES: u64 = 1 << 20;

/// The rank count that a flags allocation of this size is for, if it could be one.
fn world_of_flags(bytes: u64) -> Option<u64> {
    (2..=3).find(|world| bytes == (world - 1) * FLAG_BYTES_PER_PEER)
}

/// What we allocate when the host asks for `bytes`. The room begins where those end.
fn with_room(bytes: u64) -> u64 {
    bytes + world_of_flags(bytes).map_or(0, |world| control_bytes(world - 1, STAGE_BYTES))
}
