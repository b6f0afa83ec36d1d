//! The fused kernels' calls: their checks, their launches and their known answers, for both doors.

mod norm;
mod sample;
pub mod trials;

pub use norm::RmsNorm;
pub use sample::{Bias, Rows, Sample};
