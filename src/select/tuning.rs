//! Reads the text of `R4D_TUNING`: parameters of the cost model, and crossovers.

use super::cost::Costs;
use super::crossovers::{Band, Choice, Crossovers};
use crate::abi::MAX_RANKS;
use crate::error::{Result, error};
use crate::ops::Op;
use crate::platform::Link;

/// An error completes "the tuning ...".
type Parsed<T> = std::result::Result<T, String>;

#[derive(Clone, Debug)]
pub struct Tuning {
    pub costs: Costs,
    pub crossovers: Crossovers,
}

impl Tuning {
    /// The parameters for `link`, changed by a text such as
    /// `link=pcie, flag_gbps=25; allreduce@4: lamport <64K, twoshot <8M, fallback/twoshot`.
    /// Crossovers for other rank counts are checked, and then dropped.
    pub fn new(link: Link, world: u64, ranks_per_gpu: u32, text: &str) -> Result<Self> {
        parse(link, world, ranks_per_gpu, text).map_err(|why| {
            // Messages are clipped on their way to the other ranks, and the cause must survive.
            let start: String = text.chars().take(60).collect();
            let shown = if start == text { start } else { start + "..." };
            error!(
                InvalidArgument,
                "the tuning {shown:?} (R4D_TUNING, or the communicator's) {why}"
            )
        })
    }

    /// What must be alike on all ranks.
    pub fn summary(&self) -> (Costs, String) {
        (self.costs, self.crossovers.summary())
    }
}

fn parse(link: Link, world: u64, ranks_per_gpu: u32, text: &str) -> Parsed<Tuning> {
    let mut text = text.to_lowercase().replace("<=", "≤").replace(['=', ',', ':'], " ");
    for mark in ["@", "<", "≤", "/", ";"] {
        text = text.replace(mark, &format!(" {mark} "));
    }
    let words: Vec<&str> = text.split_whitespace().collect();

    let (mut rest, mut parameters, mut bands) = (&words[..], Vec::new(), Vec::<Band>::new());
    while let Some((&word, after)) = rest.split_first() {
        rest = after;
        if let ["@", after @ ..] = after {
            let end = (0..after.len()).find(|&at| ends_crossovers(&after[at..]));
            let (clause, after) = after.split_at(end.unwrap_or(after.len()));
            let op: Op = word.parse().map_err(|why| format!("has crossovers whose {why}"))?;
            let (ranks, clause) = rank_count(op, clause)?;
            let theirs = bands_of(op, clause)
                .map_err(|why| format!("{why}, in the crossovers of {}@{ranks}", op.name()))?;
            if ranks == world {
                bands.retain(|band| band.op != op);
                bands.extend(theirs);
            }
            rest = after;
        } else if word != ";" {
            parameters.push(word);
        }
    }
    let costs = costs(link, world, ranks_per_gpu, &parameters)?;
    Ok(Tuning { costs, crossovers: Crossovers::new(bands) })
}

fn ends_crossovers(words: &[&str]) -> bool {
    matches!(words, [";" | "link", ..] | [_, "@", ..])
        || Costs::of(Link::Memory, 1, 1).parameter(words[0]).is_some()
}

fn costs(link: Link, world: u64, ranks_per_gpu: u32, words: &[&str]) -> Parsed<Costs> {
    let link = match words.chunks(2).rfind(|pair| pair[0] == "link") {
        None => link,
        // Host memory is reached in no other way, whatever joins the GPUs.
        Some([_, "shared" | "nvlink" | "xgmi" | "pcie" | "cpu"]) if link == Link::Host => link,
        Some([_, "host"]) => Link::Host,
        Some([_, "shared"]) => Link::Shared,
        Some([_, "nvlink" | "xgmi"]) => Link::Fabric,
        Some([_, "pcie"]) => Link::Pcie,
        Some([_, "cpu"]) => Link::Memory,
        Some(_) => return Err("needs a link of shared, nvlink, xgmi, pcie, host or cpu".into()),
    };
    let mut costs = Costs::of(link, world, ranks_per_gpu);
    for pair in words.chunks(2).filter(|pair| pair[0] != "link") {
        let name = pair[0];
        let parameter = costs.parameter(name).ok_or_else(|| match name.parse::<Op>() {
            Ok(_) => format!("needs a rank count after {name}, as in {name}@{world}"),
            Err(_) => format!("names {name:?}, which is no parameter of the cost model"),
        })?;
        let may_be_zero = name == "fallback_ramp_us";
        let number = pair.get(1).and_then(|word| word.parse().ok());
        *parameter = number
            .filter(|&number| number > 0.0 || (may_be_zero && number == 0.0))
            .ok_or_else(|| format!("needs a number above zero for {name}"))?;
    }
    Ok(costs)
}

fn rank_count<'a>(op: Op, words: &'a [&'a str]) -> Parsed<(u64, &'a [&'a str])> {
    let found = words.split_first().and_then(|(word, rest)| Some((word.parse().ok()?, rest)));
    found
        .filter(|(ranks, _)| (1..=MAX_RANKS as u64).contains(ranks))
        .ok_or_else(|| format!("needs a rank count from 1 to {MAX_RANKS} after {}@", op.name()))
}

fn bands_of(op: Op, mut words: &[&str]) -> Parsed<Vec<Band>> {
    let mut bands = Vec::<Band>::new();
    loop {
        let choices = choices(op, &mut words)?;
        let most_bytes = match *words {
            [] => u64::MAX,
            [mark @ ("<" | "≤"), ..] => {
                words = &words[1..];
                size(&mut words)? - u64::from(mark == "<")
            }
            [next, ..] => return Err(format!("needs a limit such as <64K before {next:?}")),
        };
        if let Some(last) = bands.last().filter(|last| last.most_bytes >= most_bytes) {
            let (first, second) = (last.most_bytes + 1, most_bytes + 1);
            return Err(format!("needs limits that rise, not {first} bytes and then {second}"));
        }
        bands.push(Band { op, most_bytes, choices });
        if words.is_empty() {
            return Ok(bands);
        }
    }
}

/// Takes `model`, or a list such as `multimem/fallback/twoshot`.
fn choices(op: Op, words: &mut &[&str]) -> Parsed<Vec<Choice>> {
    let mut choices = Vec::new();
    loop {
        match *words.split_off_first().ok_or("needs a kernel, fallback or model at the end")? {
            "model" if words.first() == Some(&"/") => return Err("has a choice after model".into()),
            "model" => return Ok(choices),
            word => choices.push(choice(op, word)?),
        }
        let Some(rest) = words.strip_prefix(&["/"]) else { return Ok(choices) };
        *words = rest;
    }
}

/// A kernel's name may do without the op's at its start.
fn choice(op: Op, word: &str) -> Parsed<Choice> {
    let all = Vec::from_iter(op.kernels().map(Choice::Kernel).chain([Choice::Fallback]));
    let short = |choice: &Choice| choice.name().trim_start_matches(op.name()).trim_matches('_');
    let is = |name: &str| name.replace('_', "") == word.replace(['_', '-'], "");
    all.iter().find(|choice| is(choice.name()) || is(short(choice))).copied().ok_or_else(|| {
        let names = Vec::from_iter(all.iter().map(short)).join(", ");
        format!("names {word:?}, which is none of {names} and model")
    })
}

/// Takes a number of bytes above zero, whose unit may be a word of its own.
fn size(words: &mut &[&str]) -> Parsed<u64> {
    let scale = |unit: &str| match unit {
        "" | "b" | "bytes" => Some(1u64),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        "g" | "gb" | "gib" => Some(1 << 30),
        _ => None,
    };
    let word = words.split_off_first().copied().unwrap_or_default();
    let (number, mut unit) = word.split_at(word.find(char::is_alphabetic).unwrap_or(word.len()));
    if unit.is_empty() && words.first().is_some_and(|next| scale(next).is_some()) {
        (unit, *words) = (words[0], &words[1..]);
    }
    let number = number.replace('_', "").parse::<f64>().ok();
    let bytes = number.zip(scale(unit)).map(|(number, scale)| number * scale as f64);
    bytes
        .filter(|bytes| (1.0..1e18).contains(bytes))
        .map(|bytes| bytes as u64)
        .ok_or_else(|| format!("has {word:?} in place of a size such as 4096, 512K or 2 MiB"))
}
