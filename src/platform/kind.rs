//! The names of the platforms.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::sharing::Link;
use crate::error::Result;

/// Begins the reason why a platform has nothing to run on.
pub const NO_GPU: &str = "no usable GPU: ";
pub const NO_MULTIMEM_ON_AMD: &str = "multimem needs NVIDIA's switch, and has no AMD form";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Platform {
    Cpu = 1,
    Cuda = 2,
    Hip = 3,
}

impl Platform {
    /// The link that `select` assumes when it is asked without a communicator.
    pub fn usual_link(self) -> Link {
        match self {
            Self::Cpu => Link::Memory,
            Self::Cuda => Link::Fabric,
            Self::Hip => Link::Pcie,
        }
    }

    /// Why `select` names no multimem kernel when it is asked without a communicator.
    pub fn why_no_multimem(self) -> &'static str {
        match self {
            Self::Hip => NO_MULTIMEM_ON_AMD,
            _ => "multimem is offered only by a communicator that has checked it",
        }
    }
}

/// The CPU platform is `host` in settings and reports.
impl fmt::Display for Platform {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Cpu => "host",
            Self::Cuda => "cuda",
            Self::Hip => "hip",
        })
    }
}

/// An outcome as `r4d_survey` reports it.
pub fn problem(outcome: Result<()>) -> Option<String> {
    outcome.err().map(|cause| cause.to_string())
}
