//! Fast, bit-exact collectives inside one machine. `docs/architecture.md` is the map of this crate.

mod algorithm;
mod bare;
mod dtype;
mod error;
mod ffi;
mod launch;
mod platform;
mod select;
mod settings;

pub use dtype::{Dtype, Reduce};
pub use error::{Error, ErrorKind, Result};

/// Grows by one with each release that adds to the C API. Nothing is ever removed.
pub const ABI_VERSION: u32 = 1;
/// The release.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
