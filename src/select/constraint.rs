//! The conditions under which a row serves.

use std::fmt;

use super::{Query, Verdict};
use crate::algorithm::MAX_MESSAGE_BYTES;
use crate::dtype::{Dtype, Reduce};

#[derive(Clone, Copy, Debug)]
pub enum Constraint {
    /// Hosts call the answer with the bare arguments of an exact all-reduce.
    BareExact,
    World(u64),
    TunedDtype,
    Sum,
    Length,
}

impl Constraint {
    pub fn check(self, query: &Query) -> Verdict {
        let bytes = query.numel.unwrap_or(0).saturating_mul(query.dtype.size());
        let found = match self {
            Self::BareExact if query.comm => "comm=1".into(),
            Self::BareExact if !query.exact => "exact=0".into(),
            Self::World(world) if query.world != world => query.world.to_string(),
            Self::TunedDtype if !Dtype::TUNED.contains(&query.dtype) => query.dtype.name().into(),
            Self::Sum if query.reduce != Reduce::Sum => query.reduce.name().into(),
            Self::Length if bytes > MAX_MESSAGE_BYTES => format!("{bytes} bytes"),
            _ => return Ok(()),
        };
        Err(format!("needs {self}, not {found}"))
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::BareExact => write!(out, "comm=0 and exact=1"),
            Self::World(world) => write!(out, "world_size {world}"),
            Self::TunedDtype => write!(out, "dtype bf16, fp16 or fp32"),
            Self::Sum => write!(out, "reduce sum"),
            Self::Length => write!(out, "a message under 256 GiB"),
        }
    }
}
