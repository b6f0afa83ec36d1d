//! The part of a kernel's spec that the launcher reads.

use super::plan::{self, Planner, Protocol, Shots};
use super::sources::Source;

#[derive(Clone, Copy)]
pub struct Code {
    pub source: &'static Source,
    pub protocol: Protocol,
    pub shots: Shots,
    pub plan: Planner,
}

impl Code {
    /// A kernel whose threads divide the message among them by bytes.
    pub const fn new(source: &'static Source, protocol: Protocol, shots: Shots) -> Self {
        Self { source, protocol, shots, plan: plan::by_bytes }
    }

    pub const fn planned_by(self, plan: Planner) -> Self {
        Self { plan, ..self }
    }
}
