//! The conditions under which a row serves.

use std::fmt;

use super::Query;
use crate::algorithm::MAX_MESSAGE_BYTES;
use crate::dtype::{Dtype, Reduce};
use crate::platform::abi::MAX_RANKS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Constraint {
    /// Hosts call the answer with the bare arguments of an exact all-reduce.
    BareExact,
    /// Hosts call an all-reduce answer with the bare arguments, unless they say otherwise.
    Comm,
    World(u64),
    AnyWorld,
    Inexact,
    TunedDtype,
    Sum,
    Divisible,
    Length,
    GatheredLength,
}

impl Constraint {
    pub fn holds(self, query: &Query) -> bool {
        match self {
            Self::BareExact => !query.comm && query.exact,
            Self::Comm => query.comm,
            Self::World(world) => query.world == world,
            Self::AnyWorld => (1..=MAX_RANKS as u64).contains(&query.world),
            Self::Inexact => !query.exact,
            Self::TunedDtype => Dtype::TUNED.contains(&query.dtype),
            Self::Sum => query.reduce == Reduce::Sum,
            Self::Divisible => query.numel.is_none_or(|numel| numel.is_multiple_of(query.world)),
            Self::Length => query.bytes() <= MAX_MESSAGE_BYTES,
            Self::GatheredLength => query.bytes().saturating_mul(query.world) <= MAX_MESSAGE_BYTES,
        }
    }

    /// Why it does not hold.
    pub fn complaint(self, query: &Query) -> String {
        let found = match self {
            Self::BareExact | Self::Comm | Self::Inexact => {
                format!("comm={} and exact={}", u8::from(query.comm), u8::from(query.exact))
            }
            Self::World(_) | Self::AnyWorld => query.world.to_string(),
            Self::TunedDtype => query.dtype.name().into(),
            Self::Sum => query.reduce.name().into(),
            Self::Divisible | Self::Length | Self::GatheredLength => {
                format!("{} elements at {} ranks", query.numel.unwrap_or(0), query.world)
            }
        };
        format!("needs {self}, not {found}")
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::BareExact => write!(out, "comm=0 and exact=1"),
            Self::Comm => write!(out, "comm=1"),
            Self::World(world) => write!(out, "world_size {world}"),
            Self::AnyWorld => write!(out, "world_size 1 to {MAX_RANKS}"),
            Self::Inexact => write!(out, "exact=0"),
            Self::TunedDtype => write!(out, "dtype bf16, fp16 or fp32"),
            Self::Sum => write!(out, "reduce sum"),
            Self::Divisible => write!(out, "numel a multiple of world_size"),
            Self::Length => write!(out, "an input under 256 GiB"),
            Self::GatheredLength => write!(out, "an output under 256 GiB"),
        }
    }
}
