//! Broadcast: the root's array replaces every other rank's. `src/comm/broadcast.rs` cuts it into
//! chunks, and puts a barrier before and after them.

use super::all_gather::to_all_peers;
use super::arrays::{self, ArrayOp, Input, Output};
use super::constraint as needs;
use super::op::Op;
use super::self_test::SelfTest;
use super::spec::{Kernel, KernelSpec, OpSpec, Traffic, ZeroCopy};
use super::{array_self_test, barrier};
use crate::abi::BarrierArguments;
use crate::dtype::Dtype;
use crate::error::Result;
use crate::launch::plan::{self, Protocol, Shots};
use crate::launch::{Code, sources};

pub static SPEC: OpSpec = OpSpec {
    op: Op::Broadcast,
    name: "broadcast",
    shape: "[n], in place",
    arrays: Some(ArrayOp { input: Input::Whole, output: Output::FromRoot }),
    reduces: false,
    must_match: arrays::MUST_MATCH,
    constraints: &[needs::ANY_WORLD, needs::LENGTH],
    fallback: |n, _| Traffic::new(n, n, 0.0),
    unfused: None,
    even_form: None,
    self_test,
    kernels: &[
        KernelSpec::new(
            Code::new(&sources::BROADCAST_CHUNKED, Protocol::Flag, Shots::One)
                .planned_by(plan::from_root),
            "the root's bytes",
            traffic,
        )
        .with_zero_copy(ZeroCopy::Output)
        .with_own_symbol(),
        KernelSpec::new(
            Code::new(&sources::BROADCAST_LAMPORT, Protocol::Lamport, Shots::One)
                .planned_by(plan::broadcast_tiles),
            "the root's bytes",
            traffic,
        ),
    ],
    bare_entries: &[],
};

/// Without a callback. The closing barrier then does nothing, which takes about half a launch.
fn traffic(bytes: f64, world: f64) -> Traffic {
    Traffic { extra_launches: 1.5, ..to_all_peers(bytes, world) }
}

/// The barrier before a chunk decides whether the chunk is acknowledged, and the closing barrier runs.
fn self_test(test: &mut SelfTest, kernel: Kernel) -> Result<()> {
    let mut outcome = Ok(());
    for awaits_result in [0, 1] {
        let opening = BarrierArguments { awaits_result, ..Default::default() };
        barrier::launch(&test.group, barrier::usual_kernel(), &opening, test.stream())?;
        outcome = outcome.and(array_self_test::run(test, kernel));
        let closing = BarrierArguments { is_for_callbacks: 1, ..opening };
        barrier::launch(&test.group, barrier::usual_kernel(), &closing, test.stream())?;
        test.expect(kernel, Dtype::U8, &[])?;
    }
    outcome
}
