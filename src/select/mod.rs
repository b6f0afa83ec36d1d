//! The kernel table and the choice among its rows. Nothing here touches a device or does I/O.

mod constraint;
mod cost;
pub mod history;
mod query;
pub mod table;

pub use cost::Costs;
pub use query::{Keyword, Query, Value};
pub use table::Row;

use crate::algorithm::{Algorithm, Op};
use crate::error::{Result, error};

/// Why a row cannot serve, or `Ok`.
pub type Verdict = std::result::Result<(), String>;

/// What the choice needs to know of a group.
#[derive(Clone, Debug)]
pub struct Setting {
    pub costs: Costs,
    /// The most that one Lamport launch sends to a peer.
    pub stage_bytes: u64,
    /// `Ok` once multimem has given the known answers.
    pub multimem: Verdict,
}

/// Every row of `op`, with its verdict. Of those that serve, the best comes first.
pub fn explain(
    op: &str,
    query: &Result<Query>,
    setting: impl FnOnce(&Query) -> Result<Setting>,
) -> Vec<(&'static Row, Verdict)> {
    let Ok(op) = op.parse::<Op>() else {
        return Vec::new();
    };
    let query = match query {
        Ok(query) => query,
        Err(reason) => return table::rows(op).map(|row| (row, Err(reason.to_string()))).collect(),
    };
    let setting = setting(query);
    let time = |row: &Row| -> std::result::Result<f64, String> {
        row.admits(query)?;
        let setting = setting.as_ref().map_err(ToString::to_string)?;
        // A bare row is the only one with its arguments, so it has no rival.
        let Some(algorithm) = row.algorithm else { return Ok(0.0) };
        if algorithm.uses_multicast() {
            setting.multimem.clone()?;
        }
        let (ours, theirs) =
            (cost::of(algorithm, query, setting), cost::of_fallback(op, query, &setting.costs));
        match ours <= theirs {
            true => Ok(ours),
            false => Err(format!(
                "the cost model expects {ours:.0} microseconds, against the fallback's {theirs:.0}"
            )),
        }
    };
    let mut timed: Vec<_> = table::rows(op).map(|row| (row, time(row))).collect();
    let key = |time: &std::result::Result<f64, _>| *time.as_ref().unwrap_or(&f64::INFINITY);
    timed.sort_by(|a, b| key(&a.1).total_cmp(&key(&b.1)));
    timed.into_iter().map(|(row, time)| (row, time.map(drop))).collect()
}

/// The best row that serves, or `Unsupported` with the reasons of the rows that came closest.
pub fn select(
    op: &str,
    query: &Result<Query>,
    setting: impl FnOnce(&Query) -> Result<Setting>,
) -> Result<&'static Row> {
    let name = op.parse::<Op>()?.name();
    let verdicts = explain(op, query, setting);
    if let Some((row, Ok(()))) = verdicts.first() {
        return Ok(row);
    }
    let closeness = |row: &Row| query.as_ref().map_or(0, |query| row.closeness(query));
    let closest = verdicts.iter().map(|(row, _)| closeness(row)).max();
    let near = verdicts.into_iter().filter(|(row, _)| Some(closeness(row)) == closest);
    let mut reasons: Vec<String> = near.filter_map(|(_, verdict)| verdict.err()).collect();
    reasons.dedup();
    Err(error!(Unsupported, "no {name} kernel serves this: {}", reasons.join("; ")))
}

/// What a communicator runs when it is not told which row to use, even where the fallback is faster.
pub fn cheapest(op: Op, query: &Query, setting: &Setting) -> Algorithm {
    let serving = table::rows(op)
        .filter(|row| row.closeness(query) == usize::MAX)
        .filter_map(|row| row.algorithm);
    let timed = serving.filter(|algorithm| setting.multimem.is_ok() || !algorithm.uses_multicast());
    let timed = timed.map(|algorithm| (algorithm, cost::of(algorithm, query, setting)));
    timed.min_by(|a, b| a.1.total_cmp(&b.1)).expect("every op has a row for all valid calls").0
}
