//! The distinct questions that `select` has been asked, for people who wonder why r4d went unused.

use parking_lot::Mutex;

use super::keywords::{Keyword, Value};
use crate::error::Result;
use crate::ops::Entry;

const MOST_QUESTIONS: usize = 256;
const MOST_CHARACTERS: usize = 400;

#[derive(Clone)]
pub struct Selection {
    pub op: String,
    pub keywords: Vec<Keyword>,
    /// The latest answer.
    pub answer: std::result::Result<Entry, String>,
    pub count: u64,
}

/// The most recently asked comes last.
static ASKED: Mutex<Vec<Selection>> = Mutex::new(Vec::new());

pub fn record(op: &str, mut keywords: Vec<Keyword>, answer: &Result<Entry>) {
    let clipped = |text: &str| text.chars().take(MOST_CHARACTERS).collect::<String>();
    // This keyword says how the caller runs kernels, and is no part of the question.
    keywords.retain(|keyword| keyword.key != "all_kernels");
    // The last of several values for one key is the one that counts.
    keywords.reverse();
    keywords.sort_by_key(|keyword| keyword.key);
    keywords.dedup_by_key(|keyword| keyword.key);
    keywords.shrink_to_fit();
    for keyword in &mut keywords {
        if let Value::Text(text) = &mut keyword.value {
            *text = clipped(text);
        }
    }
    let (op, answer) = (clipped(op), answer.clone().map_err(|reason| clipped(&reason.to_string())));

    let mut asked = ASKED.lock();
    let before = asked.iter().rposition(|earlier| earlier.op == op && earlier.keywords == keywords);
    let count = before.map_or(0, |index| asked.remove(index).count) + 1;
    if count == 1 {
        let shown = Vec::from_iter(keywords.iter().map(ToString::to_string)).join(", ");
        log::info!(
            "select({op:?}, {shown}): {}",
            answer.as_ref().map_or_else(String::as_str, |entry| entry.name())
        );
    }
    if asked.len() == MOST_QUESTIONS {
        asked.remove(0);
    }
    asked.push(Selection { op, keywords, answer, count });
}

pub fn all() -> Vec<Selection> {
    ASKED.lock().clone()
}
