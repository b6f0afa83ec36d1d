//! All-reduce, residual and RMSNorm.

use crate::algorithm::{Algorithm, MAX_NORM_COLS, can_normalise};
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::launch::{Array, Call, Group, Plan};
use crate::platform::Stream;
use crate::platform::abi::{Norm, PACK_BYTES};

/// `r4d_rmsnorm` explains the fields.
#[derive(Clone, Copy)]
pub struct RmsNorm {
    pub input: u64,
    pub residual: u64,
    pub weight: u64,
    pub output: u64,
    pub scale_out: u64,
    pub residual_out: u64,
    pub rows: u64,
    pub cols: u64,
    pub dtype: Dtype,
    pub eps: f64,
    pub unit_offset: bool,
}

impl RmsNorm {
    /// Launches it, unless something is wrong with it or `check` refuses one of its arrays.
    ///
    /// # Safety
    /// As for [`Group::launch`]; a stage of the group holds a row.
    pub unsafe fn launch(
        &self,
        group: &Group,
        stream: Stream,
        check: impl Fn(&Array) -> Result<()>,
    ) -> Result<()> {
        let arrays = self.arrays(group, stream)?;
        arrays.iter().try_for_each(check)?;
        let is_unusual = arrays[..5].iter().any(|array| !array.address.is_multiple_of(PACK_BYTES));
        let (row_bytes, is_fp8) = (self.cols * 2, self.scale_out != 0);
        let (eps, row_packs) = (self.eps as f32, (row_bytes / PACK_BYTES) as u32);
        let form = [self.unit_offset, is_fp8].map(u64::from);
        let terms = [self.cols, eps.to_bits().into(), form[0], form[1]];
        let call =
            Call { is_unusual, ..Call::new(Algorithm::AllreduceRmsnorm, self.dtype, 0, 0, 0) };
        // SAFETY: the rows of each piece lie in the arrays, and fit a stage.
        unsafe {
            group.launch_rows(&call, &terms, self.rows, row_bytes, stream, |launch, first, rows| {
                let at =
                    |array: u64, stride: u64| if array == 0 { 0 } else { array + first * stride };
                launch.input = at(self.input, row_bytes);
                launch.output = at(self.output, if is_fp8 { self.cols } else { row_bytes });
                launch.extra.norm = Norm {
                    residual: at(self.residual, row_bytes),
                    weight: self.weight,
                    residual_out: at(self.residual_out, row_bytes),
                    scale_out: at(self.scale_out, 4),
                    rows,
                    row_packs,
                    eps,
                    // Adding -0.0 changes no weight.
                    weight_offset: if self.unit_offset { 1.0 } else { -0.0 },
                };
                Plan::by_rows(group, rows, row_packs)
            })
        }
    }

    fn arrays(&self, group: &Group, stream: Stream) -> Result<[Array; 6]> {
        let &Self { rows, cols, dtype, eps, .. } = self;
        ensure!(dtype.is_half(), Unsupported, "the norm takes bf16 or fp16, not {}", dtype.name());
        ensure!(
            can_normalise(cols),
            Unsupported,
            "cols is {cols}; it must be a multiple of 8, from 8 to {MAX_NORM_COLS}"
        );
        ensure!(
            eps >= 0.0 && (eps as f32).is_finite(),
            InvalidArgument,
            "eps is {eps}; it must be finite, and not below zero"
        );
        let (device, numel) = (group.program.device(), rows.saturating_mul(cols));
        let array = |name, address, numel, dtype| {
            Array::checked(device, name, address, numel, dtype, stream)
        };
        let optional = |name, address, numel, dtype| {
            array(name, address, if address == 0 { 0 } else { numel }, dtype)
        };
        let arrays = [
            array("inp", self.input, numel, dtype)?,
            optional("residual", self.residual, numel, dtype)?,
            array("weight", self.weight, cols, dtype)?,
            array("out", self.output, numel, if self.scale_out == 0 { dtype } else { Dtype::U8 })?,
            optional("residual_out", self.residual_out, numel, dtype)?,
            optional("scale_out", self.scale_out, rows, Dtype::Fp32)?,
        ];
        for (written, output) in arrays.iter().enumerate().skip(3) {
            for (read, other) in arrays[..written].iter().enumerate() {
                let is_in_place =
                    read < 2 && (other.address, other.bytes) == (output.address, output.bytes);
                if !is_in_place {
                    output.check_apart(other)?;
                }
            }
        }
        Ok(arrays)
    }
}
