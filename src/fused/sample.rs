//! The top-32 sampler.

use crate::algorithm::{Algorithm, MAX_TOKENS};
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::launch::{Array, Call, Group, Plan};
use crate::platform::abi::{CANDIDATES, Markov, PACK_BYTES, SAMPLE_ROW_PACKS, Sampling, Strided};
use crate::platform::{Device, Stream};

const MAX_FACTORS: u64 = 1 << 16;

/// Rows of an array, `stride` elements apart.
#[derive(Clone, Copy)]
pub struct Rows {
    pub first: u64,
    pub stride: i64,
}

impl Rows {
    fn starting_at(self, row: u64, dtype: Dtype) -> Strided {
        let stride = (self.stride as u64).wrapping_mul(dtype.size());
        Strided { first: self.first.wrapping_add(row.wrapping_mul(stride)), stride }
    }

    /// The first element and the length of the stretch that holds all the rows.
    fn stretch(self, rows: u64, width: u64, dtype: Dtype) -> (u64, u64) {
        let Some(last) = rows.checked_sub(1).filter(|_| width > 0 && self.first != 0) else {
            return (self.first, rows.saturating_mul(width));
        };
        let lowest = self.starting_at(if self.stride < 0 { last } else { 0 }, dtype).first;
        (lowest, last.saturating_mul(self.stride.unsigned_abs()).saturating_add(width))
    }
}

/// `r4d_markov` explains the fields.
#[derive(Clone, Copy)]
pub struct Bias {
    pub previous: Rows,
    pub previous_dtype: Dtype,
    pub slot_of_token: u64,
    pub slot_dtype: Dtype,
    pub w1: u64,
    pub tokens: u64,
    pub factors: u64,
    pub cache: Rows,
    pub slots: u64,
    pub w2: u64,
}

/// `r4d_sampling` explains the fields.
#[derive(Clone, Copy)]
pub struct Sample {
    pub logits: Rows,
    pub dtype: Dtype,
    pub rows: u64,
    pub width: u64,
    pub offset: u64,
    pub keys: u64,
    pub sample: u64,
    pub temperature: f64,
    pub step: u64,
    pub bias: Option<Bias>,
    pub token: u64,
    pub ids: u64,
    pub q: u64,
    pub error: u64,
}

impl Sample {
    /// Launches it, unless something is wrong with it.
    ///
    /// # Safety
    /// As for [`Group::launch`]; `tally` is this rank's own `Tally`.
    pub unsafe fn launch(&self, group: &Group, tally: u64, stream: Stream) -> Result<()> {
        self.check_numbers()?;
        self.check_arrays(group.program.device(), stream)?;
        let temperature = self.temperature as f32;
        let terms = [temperature.to_bits().into(), self.step, self.bias.is_some().into()];
        let call = Call::new(Algorithm::SampleTop32, self.dtype, 0, 0, 0);
        let row_bytes = u64::from(SAMPLE_ROW_PACKS) * PACK_BYTES;
        let per_row = 4 * CANDIDATES as u64;
        // SAFETY: the rows of each piece lie in the arrays, and the plan fits the tally.
        unsafe {
            group.launch_rows(&call, &terms, self.rows, row_bytes, stream, |launch, first, rows| {
                launch.sampling = Sampling {
                    logits: self.logits.starting_at(first, self.dtype),
                    keys: self.keys + 24 * first,
                    sample: if self.sample == 0 { 0 } else { self.sample + first },
                    token: self.token + 4 * first,
                    ids: self.ids + per_row * first,
                    q: self.q + per_row * first,
                    error: self.error + 4 * first,
                    tally,
                    step: self.step,
                    temperature,
                    rows,
                    offset: self.offset as u32,
                    width: self.width as u32,
                    markov: self.bias.map_or_else(Markov::default, |bias| bias.starting_at(first)),
                };
                Plan::by_tiles_of_rows(group, rows, self.width)
            })
        }
    }

    fn check_numbers(&self) -> Result<()> {
        let &Self { dtype, offset, width, temperature, .. } = self;
        ensure!(
            Dtype::TUNED.contains(&dtype),
            Unsupported,
            "logits must be bf16, fp16 or fp32, not {}",
            dtype.name()
        );
        ensure!(
            offset.saturating_add(width) <= MAX_TOKENS,
            InvalidArgument,
            "a shard of {width} from vocab_offset {offset} goes past the limit of {MAX_TOKENS} tokens"
        );
        ensure!(
            temperature as f32 > 0.0 && (temperature as f32).is_finite(),
            InvalidArgument,
            "temperature is {temperature}; it must be finite and above zero, and `sample` makes rows greedy"
        );
        let Some(bias) = self.bias else { return Ok(()) };
        ensure!(
            dtype == Dtype::Bf16,
            Unsupported,
            "markov needs bf16 logits, not {}",
            dtype.name()
        );
        for (name, dtype) in [("previous", bias.previous_dtype), ("slot_of_token", bias.slot_dtype)]
        {
            ensure!(
                matches!(dtype, Dtype::I32 | Dtype::I64),
                InvalidArgument,
                "{name} is {}; it must be i32 or i64",
                dtype.name()
            );
        }
        ensure!(
            ((offset + width).max(1)..=MAX_TOKENS).contains(&bias.tokens),
            InvalidArgument,
            "slot_of_token and w1 have {} rows; they must cover the whole vocabulary, which has at least {}",
            bias.tokens,
            offset + width
        );
        ensure!(
            bias.factors <= MAX_FACTORS && bias.slots <= MAX_TOKENS,
            InvalidArgument,
            "markov has rank {} and {} slots; the limits are {MAX_FACTORS} and {MAX_TOKENS}",
            bias.factors,
            bias.slots
        );
        Ok(())
    }

    fn check_arrays(&self, device: &dyn Device, stream: Stream) -> Result<()> {
        let &Self { rows, width, .. } = self;
        let array = |name, address, rows: u64, width, dtype| {
            Array::checked(device, name, address, rows.saturating_mul(width), dtype, stream)
        };
        let strided = |name, given: Rows, rows, width, dtype| {
            let (address, numel) = given.stretch(rows, width, dtype);
            array(name, address, 1, numel, dtype)
        };
        let outputs = [
            array("token", self.token, rows, 1, Dtype::I32)?,
            array("ids", self.ids, rows, CANDIDATES as u64, Dtype::I32)?,
            array("q", self.q, rows, CANDIDATES as u64, Dtype::Fp32)?,
            array("error", self.error, rows, 1, Dtype::I32)?,
        ];
        let apart = |outputs: &[Array], other: Array| {
            outputs.iter().try_for_each(|output| output.check_apart(&other))
        };
        (1..outputs.len()).try_for_each(|k| apart(&outputs[..k], outputs[k]))?;
        apart(&outputs, strided("logits", self.logits, rows, width, self.dtype)?)?;
        apart(&outputs, array("keys", self.keys, rows, 3, Dtype::I64)?)?;
        apart(&outputs, array("sample", self.sample, rows, (self.sample != 0).into(), Dtype::U8)?)?;
        let Some(bias) = self.bias else { return Ok(()) };
        apart(
            &outputs,
            array("slot_of_token", bias.slot_of_token, bias.tokens, 1, bias.slot_dtype)?,
        )?;
        apart(&outputs, array("w1", bias.w1, bias.tokens, bias.factors, Dtype::Bf16)?)?;
        apart(&outputs, array("w2", bias.w2, width, bias.factors, Dtype::Bf16)?)?;
        apart(&outputs, strided("cache", bias.cache, bias.slots, width, Dtype::Bf16)?)?;
        // A row's token is written only after all its tiles have read the previous one.
        let previous = strided("previous", bias.previous, rows, 1, bias.previous_dtype)?;
        let is_in_place = (bias.previous.first, previous.bytes) == (self.token, 4 * rows)
            && (rows == 1 || bias.previous.stride == 1);
        apart(&outputs[usize::from(is_in_place)..], previous)
    }
}

impl Bias {
    fn starting_at(self, row: u64) -> Markov {
        Markov {
            previous: self.previous.starting_at(row, self.previous_dtype),
            cache: self.cache.starting_at(0, Dtype::Bf16),
            slot_of_token: self.slot_of_token,
            w1: self.w1,
            w2: self.w2,
            tokens: self.tokens as u32,
            slots: self.slots as u32,
            factor_bytes: 2 * self.factors as u32,
            previous_bytes: self.previous_dtype.size() as u16,
            slot_bytes: self.slot_dtype.size() as u16,
        }
    }
}
