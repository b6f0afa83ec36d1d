//! The build, the runtime and the GPUs, for a bug report.

use serde_json::{Value, json};

use super::card::Card;
use super::gpu::usable;
use super::{code, runtime};
use crate::platform::kind::problem;
use crate::platform::sharing::Link;

pub fn survey() -> Value {
    let (cards, runtime) = (Card::all().unwrap_or_default(), runtime::get().ok());
    let version = runtime.and_then(|runtime| runtime.version().ok());
    let describe = |card: &Card| {
        let link = |peer: &Card| match card.link_to(peer.ordinal) {
            Ok(Link::Fabric) => "xgmi",
            link => link.map_or("none", Link::name),
        };
        json!({
            "name": card.name,
            "architecture": card.target,
            "problem": problem(card.usable()),
            "clock_khz": card.clock_khz,
            "links": Vec::from_iter(cards.iter().map(link)),
        })
    };
    let problem = problem(usable());
    json!({
        "usable": problem.is_none(),
        "problem": problem,
        "compiler": code::COMPILER,
        "architectures": code::TARGETS,
        "runtime": runtime.map(|runtime| runtime.path.to_string_lossy()),
        "driver": version.map(|(major, minor)| format!("{major}.{minor}")),
        "devices": Vec::from_iter(cards.iter().map(describe)),
    })
}
