//! The kernel table. `select`, `explain`, Python and the table in the docs all read it.

use std::ffi::CStr;

use super::Op;
use super::constraint::Constraint::{self, BareExact, Length, Sum, TunedDtype, World};
use crate::dtype::Dtype;

pub struct Row {
    /// With `r4d_` before it, an exported function.
    pub symbol: &'static CStr,
    pub family: &'static str,
    pub op: Op,
    pub computes: &'static str,
    pub shape: &'static str,
    pub constraints: &'static [Constraint],
}

impl Row {
    pub fn dtypes(&self) -> &'static [Dtype] {
        &Dtype::TUNED
    }
}

pub static ROWS: &[Row] = &[
    Row {
        symbol: c"ar_oneshot_2rank_exact",
        family: "oneshot",
        op: Op::Allreduce,
        computes: "x0 + x1 in fp32, rounded once",
        shape: "[numel] -> [numel], at most a slot",
        constraints: &[World(2), BareExact, TunedDtype, Sum, Length],
    },
    Row {
        symbol: c"ar_oneshot_3rank_exact",
        family: "oneshot",
        op: Op::Allreduce,
        computes: "(x0 + x1) + x2 in fp32, rounded once",
        shape: "[numel] -> [numel], at most a slot",
        constraints: &[World(3), BareExact, TunedDtype, Sum, Length],
    },
];
