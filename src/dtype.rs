//! Element types and reductions, with their numbers in C and the ways people spell them.

use std::str::FromStr;

use crate::error::{Error, Result, error};

/// An element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u8)]
pub enum Dtype {
    Bf16 = 0,
    Fp16 = 1,
    Fp32 = 2,
    Fp64 = 3,
    I8 = 4,
    U8 = 5,
    I32 = 6,
    U32 = 7,
    I64 = 8,
    U64 = 9,
}

/// How the ranks' values are folded into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u8)]
pub enum Reduce {
    Sum = 0,
    Prod = 1,
    Min = 2,
    Max = 3,
    Avg = 4,
}

/// In the order of their numbers. The first spelling is ours.
const DTYPES: [(Dtype, u64, &[&str]); 10] = [
    (Dtype::Bf16, 2, &["bf16", "bfloat16"]),
    (Dtype::Fp16, 2, &["fp16", "f16", "float16", "half"]),
    (Dtype::Fp32, 4, &["fp32", "f32", "float32", "float", "single"]),
    (Dtype::Fp64, 8, &["fp64", "f64", "float64", "double"]),
    (Dtype::I8, 1, &["i8", "int8"]),
    (Dtype::U8, 1, &["u8", "uint8"]),
    (Dtype::I32, 4, &["i32", "int32", "int"]),
    (Dtype::U32, 4, &["u32", "uint32"]),
    (Dtype::I64, 8, &["i64", "int64", "long"]),
    (Dtype::U64, 8, &["u64", "uint64"]),
];

const REDUCTIONS: [(Reduce, &[&str]); 5] = [
    (Reduce::Sum, &["sum", "add"]),
    (Reduce::Prod, &["prod", "product"]),
    (Reduce::Min, &["min", "minimum"]),
    (Reduce::Max, &["max", "maximum"]),
    (Reduce::Avg, &["avg", "mean", "average"]),
];

impl Dtype {
    /// The types whose sums have kernels of their own.
    pub(crate) const TUNED: [Self; 3] = [Self::Bf16, Self::Fp16, Self::Fp32];

    pub(crate) const COUNT: usize = DTYPES.len();

    pub(crate) fn all() -> impl Iterator<Item = Self> + Clone {
        DTYPES.into_iter().map(|row| row.0)
    }

    pub(crate) const HALF: [Self; 2] = [Self::Bf16, Self::Fp16];

    /// Small whole numbers as the bytes of a tuned type, or of `I32`.
    pub(crate) fn encode(self, values: impl Iterator<Item = i32>) -> Vec<u8> {
        let bytes = |value: i32| match self {
            Self::Bf16 => half::bf16::from_f32(value as f32).to_ne_bytes().to_vec(),
            Self::Fp16 => half::f16::from_f32(value as f32).to_ne_bytes().to_vec(),
            Self::Fp32 => (value as f32).to_ne_bytes().to_vec(),
            _ => value.to_ne_bytes().to_vec(),
        };
        values.flat_map(bytes).collect()
    }

    /// Bytes in an element.
    pub fn size(self) -> u64 {
        DTYPES[self as usize].1
    }

    /// The short name, such as `bf16`.
    pub fn name(self) -> &'static str {
        DTYPES[self as usize].2[0]
    }
}

impl Reduce {
    pub(crate) const COUNT: usize = REDUCTIONS.len();

    /// The short name, such as `sum`.
    pub fn name(self) -> &'static str {
        REDUCTIONS[self as usize].1[0]
    }
}

/// `torch.bfloat16`, `numpy.float32` and `ReduceOp.SUM` all say what they mean last.
fn last_word(text: &str) -> String {
    text.rsplit('.').next().unwrap_or(text).trim().to_lowercase()
}

impl FromStr for Dtype {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let word = last_word(text);
        let found = DTYPES.iter().find(|row| row.2.contains(&word.as_str()));
        found.map(|row| row.0).ok_or_else(|| {
            let known = DTYPES.map(|row| row.2[0]).join(", ");
            error!(Unsupported, "dtype {text:?} is none of {known}")
        })
    }
}

impl FromStr for Reduce {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let word = last_word(text);
        let found = REDUCTIONS.iter().find(|row| row.1.contains(&word.as_str()));
        found.map(|row| row.0).ok_or_else(|| {
            let known = REDUCTIONS.map(|row| row.1[0]).join(", ");
            error!(InvalidArgument, "reduction {text:?} is none of {known}")
        })
    }
}

impl TryFrom<i64> for Dtype {
    type Error = Error;

    #[inline]
    fn try_from(number: i64) -> Result<Self> {
        let row = usize::try_from(number).ok().and_then(|index| DTYPES.get(index));
        row.map(|row| row.0)
            .ok_or_else(|| error!(InvalidArgument, "dtype {number} is not an R4D_DTYPE_ number"))
    }
}

impl TryFrom<i64> for Reduce {
    type Error = Error;

    #[inline]
    fn try_from(number: i64) -> Result<Self> {
        let row = usize::try_from(number).ok().and_then(|index| REDUCTIONS.get(index));
        row.map(|row| row.0).ok_or_else(|| {
            error!(InvalidArgument, "reduction {number} is not an R4D_REDUCE_ number")
        })
    }
}
