//! Choices by size, measured or written by hand, which come before the cost model's.

use std::fmt;
use std::sync::Arc;

use crate::ops::{Kernel, Op, Query};

#[derive(Clone, Copy, PartialEq)]
pub enum Choice {
    Kernel(Kernel),
    Fallback,
}

impl Choice {
    pub fn name(self) -> &'static str {
        match self {
            Self::Kernel(kernel) => kernel.name(),
            Self::Fallback => "fallback",
        }
    }
}

/// The sizes above those of the op's band before it.
pub struct Band {
    pub op: Op,
    /// In a rank's input.
    pub most_bytes: u64,
    /// The best first. If none can serve, the cost model chooses.
    pub choices: Vec<Choice>,
}

/// For one rank count.
#[derive(Clone, Default)]
pub struct Crossovers(Arc<[Band]>);

impl Crossovers {
    /// Each op's bands come in rising order.
    pub fn new(mut bands: Vec<Band>) -> Self {
        // So that the order of the ops in a text makes no difference between ranks.
        bands.sort_by_key(|band| band.op as usize);
        Self(bands.into())
    }

    pub fn choices(&self, op: Op, query: &Query) -> &[Choice] {
        let band = self.0.iter().find(|band| band.op == op && query.bytes() <= band.most_bytes);
        band.map_or(&[], |band| &band.choices)
    }

    pub fn name_a_multimem_kernel(&self) -> bool {
        let is_multimem =
            |choice| matches!(choice, Choice::Kernel(kernel) if kernel.needs.multicast);
        self.0.iter().flat_map(|band| &band.choices).copied().any(is_multimem)
    }

    /// What ranks compare. However many bands there are, it fits in one of their messages.
    pub fn summary(&self) -> String {
        const MOST_BYTES: usize = 600;
        let text = format!("{self:?}");
        match text.get(..MOST_BYTES) {
            Some(start) => format!("{start}... {}", sha1_smol::Sha1::from(&text).digest()),
            None => text,
        }
    }
}

impl fmt::Debug for Crossovers {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_list().entries(self.0.iter()).finish()
    }
}

impl fmt::Debug for Band {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let names = Vec::from_iter(self.choices.iter().map(|choice| choice.name())).join("/");
        write!(out, "{}: {}", self.op.name(), if names.is_empty() { "model" } else { &names })?;
        self.most_bytes.checked_add(1).map_or(Ok(()), |limit| write!(out, " <{limit}"))
    }
}
