//! AMD GPUs, through the HIP runtime. `docs/amd.md` says what has been checked without a card.

mod api;
mod card;
mod code;
mod event;
mod gpu;
mod memory;
mod runtime;
mod stream;
mod survey;

pub use gpu::{Gpu, usable};
pub use runtime::{LIBRARY, start};
pub use survey::survey;
