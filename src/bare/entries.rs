//! The kernels on an application's buffers.
//!
//! # Safety
//! As far as the platform cannot check them, the arrays and `seq` are valid until the kernel ends.

use super::LAMPORT_BYTES;
use super::group::{Buffers, CheckedBuffers};
use crate::abi::r4d_rmsnorm;
use crate::dtype::{Dtype, Reduce};
use crate::error::{Result, ensure, error};
use crate::launch::Array;
use crate::launch::sources::{self, Source};
use crate::ops::allreduce_rmsnorm::{self, MAX_BARE_ROWS};
use crate::ops::{Kernel, WHT6_GROUP, arrays};
use crate::platform::{Platform, Stream};

/// Two steps of one group.
const LEAST_WHT6_SLOT_BYTES: u64 = 256;

/// Up to here, a second trip costs three ranks more than it saves.
const ONE_TRIP_BYTES: u64 = 384 << 10;

pub struct Message {
    pub input: u64,
    pub output: u64,
    pub numel: i64,
    pub dtype: i64,
}

impl Message {
    /// Checks the message, and launches the kernel that `choose` gives for its length and dtype.
    unsafe fn launch<const W: usize>(
        &self,
        found: &CheckedBuffers<W>,
        stream: Stream,
        choose: impl FnOnce(u64, Dtype) -> Result<&'static Source>,
    ) -> Result<()> {
        let dtype = Dtype::try_from(self.dtype).ok().filter(|dtype| Dtype::TUNED.contains(dtype));
        let dtype = dtype.ok_or_else(|| {
            error!(
                InvalidArgument,
                "dtype is {}; it must be 0 (bf16), 1 (fp16) or 2 (fp32)", self.dtype
            )
        })?;
        ensure!(self.numel >= 0, InvalidArgument, "numel is {}", self.numel);
        let (numel, device) = (self.numel as u64, found.device());
        found.check_fits(numel, dtype)?;
        let kernel = Kernel::of(choose(numel, dtype)?);
        let input = Array::checked(device, "inp", self.input, numel, dtype, stream)?;
        let output = Array::checked(device, "out", self.output, numel, dtype, stream)?;
        input.check_in_place_or_apart(&output, 0)?;
        found.check_apart(&input).and(found.check_apart(&output))?;
        let message = arrays::Message::new(input.address, output.address, input.bytes);
        // SAFETY: the buffers were checked, and freeing one waits for the device. The caller vouches
        // for the arrays.
        unsafe { found.group(stream).launch(&kernel.code, (dtype, Reduce::Sum), &message, stream) }
    }
}

pub unsafe fn exact<const W: usize>(
    buffers: &Buffers<W>,
    message: &Message,
    stream: Stream,
) -> Result<()> {
    let found = buffers.find(stream)?;
    let lamport_limit = match found.device().platform() {
        Platform::Cpu => 512,
        _ => LAMPORT_BYTES,
    };
    // Bare ranks agree on nothing beforehand, so the kernel may depend on nothing else.
    let choose = |numel: u64, dtype: Dtype| {
        Ok(match W {
            // Two-shot saves a third of the bytes on the wire, but needs ranks that know their numbers.
            3 if (ONE_TRIP_BYTES + 1..=lamport_limit).contains(&(numel * dtype.size())) => {
                &sources::ALLREDUCE_TWOSHOT_LAMPORT
            }
            _ if numel * dtype.size() <= lamport_limit => &sources::ALLREDUCE_LAMPORT,
            3 => &sources::ALLREDUCE_TWOSHOT,
            _ => &sources::ALLREDUCE_FLAG,
        })
    };
    // SAFETY: the caller vouches for the arrays.
    unsafe { message.launch(&found, stream, choose) }
}

pub unsafe fn wht6(buffers: &Buffers<2>, message: &Message, stream: Stream) -> Result<()> {
    let found = buffers.find(stream)?;
    let choose = |numel: u64, dtype: Dtype| {
        ensure!(
            Dtype::HALF.contains(&dtype),
            Unsupported,
            "wht6 takes bf16 or fp16, not {}",
            dtype.name()
        );
        ensure!(
            numel.is_multiple_of(WHT6_GROUP),
            Unsupported,
            "numel is {numel}; wht6 needs a multiple of {WHT6_GROUP}"
        );
        ensure!(
            found.scratch_bytes >= LEAST_WHT6_SLOT_BYTES,
            Unsupported,
            "wht6 needs a slot of at least {LEAST_WHT6_SLOT_BYTES} bytes"
        );
        Ok(&sources::ALLREDUCE_WHT6)
    };
    // SAFETY: the caller vouches for the arrays.
    unsafe { message.launch(&found, stream, choose) }
}

pub unsafe fn rmsnorm(buffers: &Buffers<2>, norm: &r4d_rmsnorm, stream: Stream) -> Result<()> {
    let found = buffers.find(stream)?;
    let rows = norm.rows;
    ensure!(rows <= MAX_BARE_ROWS, Unsupported, "rows is {rows}; the limit is {MAX_BARE_ROWS}");
    found.check_fits(rows.saturating_mul(norm.cols), Dtype::Bf16)?;
    for (name, address) in [
        ("residual", norm.residual as u64),
        ("scale_out", norm.scale_out as u64),
        ("residual_out", norm.residual_out as u64),
    ] {
        ensure!(address != 0 || rows == 0, InvalidArgument, "{name} is null");
    }
    let mut checked = allreduce_rmsnorm::check(norm, found.device(), stream)?;
    checked.multiplies = true;
    checked.arrays.iter().try_for_each(|array| found.check_apart(array))?;
    let kernel = Kernel::of(&sources::ALLREDUCE_RMSNORM_LAMPORT);
    // SAFETY: the buffers were checked, and their Lamport buffers hold the longest row. The caller
    // vouches for the arrays.
    unsafe { checked.launch(&found.group(stream), kernel, stream) }
}
