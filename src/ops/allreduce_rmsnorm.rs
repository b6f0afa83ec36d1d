//! All-reduce, residual and RMSNorm in one launch. `r4d_rmsnorm` has the formula.

use super::constraint::{self as needs, Constraint};
use super::op::Op;
use super::query::Query;
use super::self_test::SelfTest;
use super::spec::{BareEntry, Kernel, KernelSpec, OpSpec};
use super::{allreduce, barrier};
use crate::abi::{
    HAS_PLAIN_NORM, Launch, NORM_GROUP_PACKS, NORM_ROW_PACKS, NORM_SEGMENT_PACKS, NormArguments,
    PACK_BYTES, r4d_rmsnorm,
};
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::launch::plan::{self, Protocol, Shots};
use crate::launch::{Arguments, Array, Code, Extent, Group, digest, sources};
use crate::platform::{Device, Stream};

const SHAPE: &str = "[rows, cols] -> [rows, cols]";
const COMPUTES: &str = "the exact sum, residual and RMSNorm, plain or as fp8";

pub static SPEC: OpSpec = OpSpec {
    op: Op::AllreduceRmsnorm,
    name: "allreduce_rmsnorm",
    shape: SHAPE,
    arrays: None,
    reduces: true,
    must_match: "op, shape, dtype, eps and form must be the same on all ranks",
    constraints: &[
        needs::COMM,
        needs::ANY_WORLD,
        needs::HALF_DTYPE,
        needs::SUM,
        needs::LENGTH,
        COLS,
    ],
    fallback: |n, w| allreduce::two_shot(n, w).then_epilogue(n),
    unfused: Some(Op::Allreduce),
    even_form: None,
    self_test,
    kernels: &[
        KernelSpec::new(
            Code::new(&sources::ALLREDUCE_RMSNORM_LAMPORT, Protocol::Lamport, Shots::One)
                .planned_by(plan::cluster_per_row),
            COMPUTES,
            |n, w| allreduce::one_shot(n, w).with_epilogue(n),
        )
        .with_own_symbol(),
        KernelSpec::new(
            Code::new(&sources::ALLREDUCE_RMSNORM_TWOSHOT_LAMPORT, Protocol::Lamport, Shots::Two)
                .planned_by(plan::cluster_per_row),
            COMPUTES,
            |n, w| allreduce::two_shot(n, w).with_epilogue(n),
        )
        .with_constraints(&[needs::PEERS]),
        KernelSpec::new(
            Code::new(&sources::ALLREDUCE_RMSNORM_LAMPORT_HOST, Protocol::Lamport, Shots::One)
                .planned_by(plan::pcie::host_rows),
            COMPUTES,
            |n, w| allreduce::one_shot(n, w).with_epilogue(n),
        )
        .in_host_memory(),
    ],
    bare_entries: &[BareEntry {
        name: c"ar_oneshot_2rank_exact_nq",
        shape: SHAPE,
        computes: "x0 + x1, residual and RMSNorm, as fp8",
        constraints: &[
            Constraint::new("comm=0", |query| !query.comm, needs::api_of),
            needs::TWO_RANKS,
            Constraint::on_dtype("dtype bf16", |query| query.dtype == Dtype::Bf16),
            needs::SUM,
            COLS,
            Constraint::new("up to 512 rows", has_few_rows, needs::rows_of),
        ],
    }],
};

pub const MAX_BARE_ROWS: u64 = 512;
const GROUP_SIZE: u64 = NORM_GROUP_PACKS as u64 * 8;
const MAX_COLS: u64 = NORM_ROW_PACKS as u64 * 8;
const _: () = assert!(MAX_COLS == 16384, "the text of `COLS` spells it out");
const COLS: Constraint = Constraint::new(
    "cols a multiple of 8, up to 16384",
    |query| match query.cols {
        Some(cols) => can_normalise(cols),
        None => query.numel.is_none_or(|numel| numel.is_multiple_of(8)),
    },
    needs::rows_of,
);

fn can_normalise(cols: u64) -> bool {
    (8..=MAX_COLS).contains(&cols) && cols.is_multiple_of(8)
}

fn has_few_rows(query: &Query) -> bool {
    let cols = query.cols.unwrap_or(MAX_COLS);
    query.numel.is_none_or(|numel| numel <= cols.saturating_mul(MAX_BARE_ROWS))
}

/// A call that has been checked.
#[derive(Clone, Copy)]
pub struct Checked {
    call: r4d_rmsnorm,
    pub dtype: Dtype,
    /// `NormArguments::multiplies`.
    pub multiplies: bool,
    /// The four inputs, and then the three outputs. An absent array is empty.
    pub arrays: [Array; 7],
    /// The room that a row takes in a Lamport buffer.
    row_bytes: u64,
}

pub fn check(call: &r4d_rmsnorm, device: &dyn Device, stream: Stream) -> Result<Checked> {
    let (&r4d_rmsnorm { rows, cols, eps, .. }, dtype) = (call, Dtype::try_from(call.dtype)?);
    ensure!(
        Dtype::HALF.contains(&dtype),
        Unsupported,
        "the norm takes bf16 or fp16, not {}",
        dtype.name()
    );
    ensure!(
        can_normalise(cols),
        Unsupported,
        "cols is {cols}; it must be a multiple of 8, from 8 to {MAX_COLS}"
    );
    ensure!(
        eps >= 0.0 && (eps as f32).is_finite(),
        InvalidArgument,
        "eps is {eps}; it must be finite, and not below zero"
    );
    check_scales(call)?;
    let numel = rows.saturating_mul(cols);
    let array =
        |name, address, numel, dtype| Array::checked(device, name, address, numel, dtype, stream);
    let optional = |name, address, numel, dtype| {
        array(name, address, if address == 0 { 0 } else { numel }, dtype)
    };
    let out_dtype = if is_fp8(call) { Dtype::U8 } else { dtype };
    let weight_dtype = if call.fp32_weight == 0 { dtype } else { Dtype::Fp32 };
    let scales = rows.saturating_mul(scales_per_row(call));
    let arrays = [
        array("inp", call.inp as u64, numel, dtype)?,
        optional("residual", call.residual as u64, numel, dtype)?,
        array("weight", call.weight as u64, cols, weight_dtype)?,
        optional("scale", call.scale as u64, 1, Dtype::Fp32)?,
        array("out", call.out as u64, numel, out_dtype)?,
        optional("residual_out", call.residual_out as u64, numel, dtype)?,
        optional("scale_out", call.scale_out as u64, scales, Dtype::Fp32)?,
    ];
    for (written, output) in arrays.iter().enumerate().skip(4) {
        for (read, other) in arrays[..written].iter().enumerate() {
            let is_in_place =
                read < 2 && (other.address, other.bytes) == (output.address, output.bytes);
            if !is_in_place {
                output.check_apart(other)?;
            }
        }
    }
    Ok(Checked { call: *call, dtype, multiplies: false, arrays, row_bytes: 2 * cols })
}

fn check_scales(call: &r4d_rmsnorm) -> Result<()> {
    let &r4d_rmsnorm { cols, group_size, .. } = call;
    let is_dynamic = !call.scale_out.is_null();
    ensure!(
        call.scale.is_null() || !is_dynamic,
        InvalidArgument,
        "give a static scale or scale_out, not both"
    );
    if group_size == 0 {
        return Ok(());
    }
    ensure!(is_dynamic, InvalidArgument, "group_size needs scale_out");
    ensure!(
        group_size == GROUP_SIZE && cols.is_multiple_of(GROUP_SIZE),
        Unsupported,
        "group_size is {group_size} and cols is {cols}; the group size must be {GROUP_SIZE}, and \
         divide cols"
    );
    Ok(())
}

fn is_fp8(call: &r4d_rmsnorm) -> bool {
    !(call.scale_out.is_null() && call.scale.is_null())
}

fn scales_per_row(call: &r4d_rmsnorm) -> u64 {
    call.cols.checked_div(call.group_size).unwrap_or(1)
}

impl Checked {
    /// # Safety
    /// The arrays outlive the kernel, and a Lamport buffer of the group holds a row.
    pub unsafe fn launch(&self, group: &Group, kernel: Kernel, stream: Stream) -> Result<()> {
        assert!(kernel.op.op == Op::AllreduceRmsnorm);
        let mut arguments = *self;
        if kernel.code.shots == Shots::Two {
            // A buffer holds one rank's segments of a row, and then their sums.
            let segment = u64::from(NORM_SEGMENT_PACKS) * PACK_BYTES;
            arguments.row_bytes =
                2 * self.row_bytes.div_ceil(segment * u64::from(group.world())) * segment;
        }
        // SAFETY: this op's kernels read these arguments, and the caller vouches for the rest.
        unsafe { barrier::launch_rows(group, kernel, self.dtype, &arguments, stream) }
    }
}

impl Arguments for Checked {
    const TAIL_BYTES: usize = size_of::<NormArguments>();

    fn extent(&self) -> Extent {
        let r4d_rmsnorm { rows, cols, .. } = self.call;
        Extent::Rows { rows, cols, row_bytes: self.row_bytes }
    }

    fn digest(&self) -> u64 {
        let call = &self.call;
        let eps = (call.eps as f32).to_bits();
        let form =
            [call.unit_offset != 0, call.fp32_weight != 0, is_fp8(call), call.scale.is_null()];
        let form = form.into_iter().fold(call.group_size, |bits, bit| 2 * bits + u64::from(bit));
        digest(&[call.cols, eps.into(), form])
    }

    /// Scales are accessed one at a time, so their alignment does not matter.
    fn is_aligned(&self) -> bool {
        let [inp, residual, weight, _, out, residual_out, _] = &self.arrays;
        let in_packs = [inp, residual, weight, out, residual_out];
        in_packs.iter().all(|array| array.address.is_multiple_of(PACK_BYTES))
    }

    fn write(&self, first: u64, rows: u64, launch: &mut Launch) {
        let call = self.call;
        let skip =
            |is_null: bool, row_bytes: u64| if is_null { 0 } else { (first * row_bytes) as usize };
        let (wide, scales) = (2 * call.cols, 4 * scales_per_row(&call));
        let out = if is_fp8(&call) { call.cols } else { wide };
        let call = r4d_rmsnorm {
            rows,
            inp: call.inp.wrapping_byte_add(skip(false, wide)),
            residual: call.residual.wrapping_byte_add(skip(call.residual.is_null(), wide)),
            out: call.out.wrapping_byte_add(skip(false, out)),
            residual_out: call
                .residual_out
                .wrapping_byte_add(skip(call.residual_out.is_null(), wide)),
            scale_out: call.scale_out.wrapping_byte_add(skip(call.scale_out.is_null(), scales)),
            ..call
        };
        (launch.input, launch.stride) = (call.inp as u64, rows << 32 | wide);
        let has_residuals = !call.residual.is_null() && !call.residual_out.is_null();
        if has_residuals && call.fp32_weight == 0 && !is_fp8(&call) {
            launch.options |= HAS_PLAIN_NORM;
        }
        launch.tail.norm =
            NormArguments { call, multiplies: self.multiplies.into(), eps: call.eps as f32 };
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Scales {
    /// The output is bf16.
    None,
    ByRow,
    ByGroup,
    Static,
}

fn self_test(test: &mut SelfTest, kernel: Kernel) -> Result<()> {
    if !kernel.admits(&Query::new(test.group.world().into(), Dtype::Bf16, 8)) {
        return Ok(());
    }
    test_form(test, kernel, Scales::None, Dtype::Bf16)?;
    test_form(test, kernel, Scales::ByRow, Dtype::Bf16)?;
    test_form(test, kernel, Scales::ByGroup, Dtype::Fp32)?;
    test_form(test, kernel, Scales::Static, Dtype::Bf16)
}

/// The residual makes every value 4 or -4. The norm then leaves only the signs and the weights, and no
/// step has to round.
fn test_form(test: &mut SelfTest, kernel: Kernel, form: Scales, weight_dtype: Dtype) -> Result<()> {
    // Enough for a cluster of two blocks.
    const COLS: usize = 2048 - 128;
    /// 64, 128 and so on to 448.
    const FP8: [u8; 7] = [0x68, 0x70, 0x74, 0x78, 0x7a, 0x7c, 0x7e];
    let (dtype, all) = (Dtype::Bf16, || 0..2 * COLS);
    let (me, world) = (test.group.rank as usize, test.group.world() as usize);
    let value = |i: usize| if i.is_multiple_of(3) { -4 } else { 4 };
    let sum = |i| (0..world).map(|rank| test.value(rank, i, 0)).sum::<i32>();
    let input = dtype.encode(all().map(|i| test.value(me, i, 0)));
    let residual = dtype.encode(all().map(|i| value(i) - sum(i)));
    let normed = match form {
        Scales::None => dtype.encode(all().map(|i| value(i) / 4 * (1 + i % COLS % 7) as i32)),
        _ => Vec::from_iter(all().map(|i| FP8[i % COLS % 7] | u8::from(value(i) < 0) << 7)),
    };
    test.free_all();
    let (scale, values) = ((1f32 / 64.0).to_ne_bytes(), dtype.encode(all().map(value)));
    let scales = scale.repeat(match form {
        Scales::ByRow => 2,
        Scales::ByGroup => 2 * COLS / GROUP_SIZE as usize,
        Scales::None | Scales::Static => 0,
    });
    let outputs = [&normed, &values, &scales];
    let [out, residual_out, scale_out] = array_util::try_from_fn(|k| test.output(outputs[k]))?;
    let call = r4d_rmsnorm {
        struct_size: 0,
        rows: 2,
        cols: COLS as u64,
        dtype: dtype as i64,
        inp: test.input(&input)? as _,
        residual: test.input(&residual)? as _,
        weight: test.input(&weight_dtype.encode((0..COLS as i32).map(|i| i % 7)))? as _,
        eps: 0.0,
        unit_offset: 1,
        out: out as _,
        residual_out: residual_out as _,
        scale_out: if scales.is_empty() { 0 } else { scale_out } as _,
        scale: if form == Scales::Static { test.input(&scale)? } else { 0 } as _,
        group_size: if form == Scales::ByGroup { GROUP_SIZE } else { 0 },
        fp32_weight: (weight_dtype == Dtype::Fp32).into(),
    };
    let checked = check(&call, test.group.program.device(), test.stream())?;
    // SAFETY: the arrays lie in the test's memory, and `expect` waits for the kernel.
    unsafe { checked.launch(&test.group, kernel, test.stream()) }?;
    test.expect(kernel, dtype, &[(out, &normed), (residual_out, &values), (scale_out, &scales)])
}
