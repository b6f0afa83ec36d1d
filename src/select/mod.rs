//! The kernel table and the choice among its rows. Nothing here touches a device or does I/O.

mod constraint;
pub mod history;
mod query;
pub mod table;

pub use query::{Keyword, Op, Query, Value};
pub use table::Row;

use crate::error::{Result, error};

/// Why a row cannot serve, or `Ok`.
pub type Verdict = std::result::Result<(), String>;

/// Every row of the op, best first, with its verdict. `machine` says whether kernels can run at all.
pub fn explain(op: &str, keywords: &[Keyword], machine: &Verdict) -> Vec<(&'static Row, Verdict)> {
    let Ok(op) = op.parse::<Op>() else {
        return Vec::new();
    };
    let query = Query::parse(keywords);
    let judge = |row: &Row| {
        let query = query.as_ref().map_err(ToString::to_string)?;
        row.constraints.iter().try_for_each(|constraint| constraint.check(query))?;
        machine.clone()
    };
    table::ROWS.iter().filter(|row| row.op == op).map(|row| (row, judge(row))).collect()
}

/// The best row that serves, or `Unsupported` with the reasons why none does.
pub fn select(op: &str, keywords: &[Keyword], machine: &Verdict) -> Result<&'static Row> {
    let name = op.parse::<Op>()?.name();
    let mut reasons = Vec::new();
    for (row, verdict) in explain(op, keywords, machine) {
        match verdict {
            Ok(()) => return Ok(row),
            // This row would do, so the other rows' reasons are beside the point.
            Err(_) if verdict == *machine => {
                return Err(error!(Unsupported, "{}", verdict.unwrap_err()));
            }
            Err(reason) if !reasons.contains(&reason) => reasons.push(reason),
            Err(_) => {}
        }
    }
    Err(error!(Unsupported, "no {name} kernel serves this: {}", reasons.join("; ")))
}
