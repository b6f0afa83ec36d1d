//! Known answers for the fused kernels. Their inputs are chosen so that no step has to round.

use super::{RmsNorm, Rows, Sample};
use crate::algorithm::{Algorithm, WHT6_GROUP};
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::launch::{Call, Group};
use crate::platform::SideStream;

/// A group that has just been set up, and 32 KiB that its rank may use from `free` on.
///
/// # Safety
/// That memory is as described for every method.
pub struct Trial<'a> {
    pub group: Group<'a>,
    pub side: &'a dyn SideStream,
    pub free: u64,
}

impl Trial<'_> {
    /// A group that is a multiple of one row of the transform has a single code that is not zero.
    pub unsafe fn wht6(mut self) -> Result<()> {
        let value = |i: u32| 31 - 62 * (((i % 64) & (i / 64)).count_ones() as i32 % 2);
        let values = || (0..37 * WHT6_GROUP as u32).map(value);
        let expected = Dtype::Bf16.encode(values().map(|value| 2 * value));
        // SAFETY: see the type.
        unsafe {
            let (input, output) = (self.put(&Dtype::Bf16.encode(values()))?, self.room(&expected)?);
            let bytes = expected.len() as u64;
            let call = Call::new(Algorithm::AllreduceWht6, Dtype::Bf16, input, output, bytes);
            self.group.launch(&call, self.side.stream())?;
            self.expect(call.algorithm, &[(output, &expected)])
        }
    }

    /// The residual makes every value 4 or -4, so the norm leaves only the signs and the weights.
    pub unsafe fn rmsnorm(
        mut self,
        own: impl Fn(usize) -> i32,
        sum: impl Fn(usize) -> i32,
    ) -> Result<()> {
        const COLS: usize = 328;
        /// 64, 128 and so on to 448.
        const FP8: [u8; 7] = [0x68, 0x70, 0x74, 0x78, 0x7a, 0x7c, 0x7e];
        let (dtype, all) = (Dtype::Bf16, || 0..2 * COLS);
        let value = |i: usize| if i.is_multiple_of(3) { -4 } else { 4 };
        let q = Vec::from_iter(all().map(|i| FP8[i % COLS % 7] | u8::from(value(i) < 0) << 7));
        let (scales, values) =
            ([1f32 / 64.0; 2].map(f32::to_ne_bytes), dtype.encode(all().map(value)));
        // SAFETY: see the type.
        unsafe {
            let call = RmsNorm {
                input: self.put(&dtype.encode(all().map(own)))?,
                residual: self.put(&dtype.encode(all().map(|i| value(i) - sum(i))))?,
                weight: self.put(&dtype.encode((0..COLS as i32).map(|i| i % 7)))?,
                output: self.room(&q)?,
                scale_out: self.room(scales.as_flattened())?,
                residual_out: self.room(&values)?,
                rows: 2,
                cols: COLS as u64,
                dtype,
                eps: 0.0,
                unit_offset: true,
            };
            call.launch(&self.group, self.side.stream(), |_| Ok(()))?;
            self.expect(
                Algorithm::AllreduceRmsnorm,
                &[
                    (call.output, &q),
                    (call.scale_out, scales.as_flattened()),
                    (call.residual_out, &values),
                ],
            )
        }
    }

    /// Thirty-two equal logits lie evenly over all the shards. The key makes Philox's counter zero,
    /// whose published answer, 0x6627e8d5, picks the fifth.
    pub unsafe fn sampler(mut self, tally: u64) -> Result<()> {
        const WIDTH: i32 = 1120;
        let (offset, gap) =
            (self.group.rank as i32 * WIDTH, self.group.world() as i32 * WIDTH / 32);
        let logit = |id: i32| if id % gap == 1 { 3 } else { 2 - id % 7 };
        let [token, ids, error] =
            [vec![4 * gap + 1], (0..32).map(|k| k * gap + 1).collect(), vec![0]]
                .map(|values| Dtype::I32.encode(values.into_iter()));
        let q = (1f32 / 32.0).to_ne_bytes().repeat(32);
        // SAFETY: see the type.
        unsafe {
            let logits = self.put(&Dtype::Bf16.encode((offset..offset + WIDTH).map(logit)))?;
            let call = Sample {
                logits: Rows { first: logits, stride: 0 },
                dtype: Dtype::Bf16,
                rows: 1,
                width: WIDTH as u64,
                offset: offset as u64,
                keys: self.put(bytemuck::cast_slice(&[0, 0, 0x5050_3301u64 << 32]))?,
                sample: 0,
                temperature: 1.0,
                step: 0,
                bias: None,
                token: self.room(&token)?,
                ids: self.room(&ids)?,
                q: self.room(&q)?,
                error: self.room(&error)?,
            };
            call.launch(&self.group, tally, self.side.stream())?;
            self.expect(
                Algorithm::SampleTop32,
                &[(call.token, &token), (call.ids, &ids), (call.q, &q), (call.error, &error)],
            )
        }
    }

    unsafe fn put(&mut self, bytes: &[u8]) -> Result<u64> {
        let address = self.free;
        self.free += bytes.len().next_multiple_of(16) as u64;
        // SAFETY: see the type.
        unsafe { self.side.write(address, bytes) }.map(|()| address)
    }

    /// A poisoned output.
    unsafe fn room(&mut self, like: &[u8]) -> Result<u64> {
        // SAFETY: see the type.
        unsafe { self.put(&vec![0xff; like.len()]) }
    }

    unsafe fn expect(&self, algorithm: Algorithm, outputs: &[(u64, &[u8])]) -> Result<()> {
        for &(address, expected) in outputs {
            let mut got = vec![0; expected.len()];
            // SAFETY: it came from `room`, and `read` waits for the kernel.
            unsafe { self.side.read(address, &mut got) }?;
            self.group.watcher.check()?;
            ensure!(got == expected, Unsupported, "{} gave a wrong answer", algorithm.name());
        }
        Ok(())
    }
}
