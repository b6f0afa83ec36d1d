//! Barrier: no rank's kernel ends before every rank's has begun. The ranks also compare a few words,
//! with which other ops check their arguments. A launch that `is_for_callbacks` may do nothing.

use super::constraint as needs;
use super::op::Op;
use super::self_test::SelfTest;
use super::spec::{Kernel, KernelSpec, OpSpec, Traffic};
use crate::abi::{BarrierArguments, Launch};
use crate::dtype::{Dtype, Reduce};
use crate::error::{Result, ensure};
use crate::launch::plan::{Protocol, Shots};
use crate::launch::{Arguments, Code, Extent, Group, digest, sources};
use crate::platform::Stream;

pub static SPEC: OpSpec = OpSpec {
    op: Op::Barrier,
    name: "barrier",
    shape: "no arrays",
    arrays: None,
    reduces: false,
    must_match: "the op, and a broadcast's root, dtype, length and options, must be the same on all ranks",
    constraints: &[needs::ANY_WORLD],
    fallback: no_payload,
    unfused: None,
    even_form: None,
    self_test,
    kernels: &[KernelSpec::new(
        Code::new(&sources::BARRIER_LAMPORT, Protocol::Lamport, Shots::One),
        "no data: each rank waits for all",
        no_payload,
    )],
    bare_entries: &[],
};

fn no_payload(_: f64, _: f64) -> Traffic {
    Traffic::new(0.0, 0.0, 0.0)
}

impl Arguments for BarrierArguments {
    const TAIL_BYTES: usize = size_of::<Self>();

    fn extent(&self) -> Extent {
        Extent::Bytes(0)
    }

    /// A barrier has no arrays, so any instance serves.
    fn is_aligned(&self) -> bool {
        true
    }

    fn write(&self, _: u64, _: u64, launch: &mut Launch) {
        launch.tail.barrier = *self;
    }
}

/// The kernel that other ops use as their barrier.
pub fn usual_kernel() -> Kernel {
    Kernel { op: &SPEC, spec: &SPEC.kernels[0] }
}

pub fn launch(
    group: &Group,
    kernel: Kernel,
    arguments: &BarrierArguments,
    stream: Stream,
) -> Result<()> {
    assert!(kernel.op.op == Op::Barrier);
    // SAFETY: a barrier kernel reads these arguments, and touches only the group's memory.
    unsafe { group.launch(&kernel.code, (Dtype::U8, Reduce::Sum), arguments, stream) }
}

/// Launches a kernel that works on rows. If there are no rows it launches a barrier instead.
/// Otherwise, a peer that does have rows would pair its call with this rank's next one.
///
/// # Safety
/// As for `Group::launch`.
pub unsafe fn launch_rows(
    group: &Group,
    kernel: Kernel,
    dtype: Dtype,
    arguments: &impl Arguments,
    stream: Stream,
) -> Result<()> {
    if let Extent::Rows { rows: 0, .. } = arguments.extent() {
        let words = [digest(&[kernel.op.op as u64, arguments.digest()]); 5];
        return launch(
            group,
            usual_kernel(),
            &BarrierArguments { words, ..Default::default() },
            stream,
        );
    }
    // SAFETY: the caller vouches for the arguments.
    unsafe { group.launch(&kernel.code, (dtype, Reduce::Sum), arguments, stream) }
}

/// The ranks give different words, and every rank must find that out.
fn self_test(test: &mut SelfTest, kernel: Kernel) -> Result<()> {
    let words = [1, 2, 3, test.group.rank.into(), 5];
    let arguments = BarrierArguments { awaits_result: 1, words, ..Default::default() };
    launch(&test.group, kernel, &arguments, test.stream())?;
    test.expect(kernel, Dtype::U8, &[])?;
    let result = test.group.status.barrier_result();
    let has_peers = test.group.world() > 1;
    ensure!(
        result.all_await == 1 && (result.differing_rank != 0 && result.word == 3) == has_peers,
        Unsupported,
        "{} gave a wrong answer",
        kernel.name()
    );
    Ok(())
}
