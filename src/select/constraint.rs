//! The conditions under which a row serves.

use std::fmt;

use super::Query;
use crate::algorithm::{
    MAX_BARE_NORM_ROWS, MAX_MESSAGE_BYTES, MAX_NORM_COLS, MAX_TOKENS, WHT6_GROUP, can_normalise,
};
use crate::dtype::{Dtype, Reduce};
use crate::platform::abi::MAX_RANKS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Constraint {
    /// Hosts call the answer with the bare arguments of an exact all-reduce.
    BareExact,
    /// Likewise, with those of the compressed one.
    BareInexact,
    /// Hosts call an all-reduce answer with the bare arguments, unless they say otherwise.
    Comm,
    Bare,
    World(u64),
    AnyWorld,
    Inexact,
    TunedDtype,
    HalfDtype,
    Bf16,
    Sum,
    Groups,
    NormCols,
    BareNormRows,
    Vocabulary,
    Divisible,
    Length,
    GatheredLength,
}

impl Constraint {
    pub fn allows(self, dtype: Dtype) -> bool {
        match self {
            Self::TunedDtype => Dtype::TUNED.contains(&dtype),
            Self::HalfDtype => dtype.is_half(),
            Self::Bf16 => dtype == Dtype::Bf16,
            _ => true,
        }
    }

    pub fn holds(self, query: &Query) -> bool {
        match self {
            Self::BareExact => !query.comm && query.exact,
            Self::BareInexact => !query.comm && !query.exact,
            Self::Bare => !query.comm,
            Self::Comm => query.comm,
            Self::World(world) => query.world == world,
            Self::AnyWorld => (1..=MAX_RANKS as u64).contains(&query.world),
            Self::Inexact => !query.exact,
            Self::TunedDtype | Self::HalfDtype | Self::Bf16 => self.allows(query.dtype),
            Self::Sum => query.reduce == Reduce::Sum,
            Self::Groups => query.numel.is_none_or(|numel| numel.is_multiple_of(WHT6_GROUP)),
            Self::NormCols => match query.cols {
                Some(cols) => can_normalise(cols),
                None => query.numel.is_none_or(|numel| numel.is_multiple_of(8)),
            },
            Self::BareNormRows => {
                let cols = query.cols.unwrap_or(MAX_NORM_COLS);
                query.numel.is_none_or(|numel| numel <= cols.saturating_mul(MAX_BARE_NORM_ROWS))
            }
            Self::Vocabulary => query.cols.is_none_or(|cols| cols <= MAX_TOKENS),
            Self::Divisible => query.numel.is_none_or(|numel| numel.is_multiple_of(query.world)),
            Self::Length => query.bytes() <= MAX_MESSAGE_BYTES,
            Self::GatheredLength => query.bytes().saturating_mul(query.world) <= MAX_MESSAGE_BYTES,
        }
    }

    /// Why it does not hold.
    pub fn complaint(self, query: &Query) -> String {
        let found = match self {
            Self::BareExact | Self::BareInexact | Self::Bare | Self::Comm | Self::Inexact => {
                format!("comm={} and exact={}", u8::from(query.comm), u8::from(query.exact))
            }
            Self::World(_) | Self::AnyWorld => query.world.to_string(),
            Self::TunedDtype | Self::HalfDtype | Self::Bf16 => query.dtype.name().into(),
            Self::Sum => query.reduce.name().into(),
            Self::NormCols | Self::BareNormRows | Self::Vocabulary => {
                let rows = query.cols.map(|cols| format!(" in rows of {cols}")).unwrap_or_default();
                format!("{} elements{rows}", query.numel.unwrap_or(0))
            }
            Self::Groups | Self::Divisible | Self::Length | Self::GatheredLength => {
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
            Self::BareInexact => write!(out, "comm=0 and exact=0"),
            Self::Bare => write!(out, "comm=0"),
            Self::Comm => write!(out, "comm=1"),
            Self::World(world) => write!(out, "world_size {world}"),
            Self::AnyWorld => write!(out, "world_size 1 to {MAX_RANKS}"),
            Self::Inexact => write!(out, "exact=0"),
            Self::TunedDtype => write!(out, "dtype bf16, fp16 or fp32"),
            Self::HalfDtype => write!(out, "dtype bf16 or fp16"),
            Self::Bf16 => write!(out, "dtype bf16"),
            Self::Sum => write!(out, "reduce sum"),
            Self::Groups => write!(out, "numel a multiple of {WHT6_GROUP}"),
            Self::NormCols => write!(out, "cols a multiple of 8, up to {MAX_NORM_COLS}"),
            Self::BareNormRows => write!(out, "up to {MAX_BARE_NORM_ROWS} rows"),
            Self::Vocabulary => write!(out, "cols under 2^31"),
            Self::Divisible => write!(out, "numel a multiple of world_size"),
            Self::Length => write!(out, "an input under 256 GiB"),
            Self::GatheredLength => write!(out, "an output under 256 GiB"),
        }
    }
}
