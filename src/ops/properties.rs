//! What must hold for every kernel's spec and plan. A new kernel is tested as soon as it has a spec.

use proptest::prelude::*;

use super::op::OPS;
use super::{Entry, Kernel, Op, Query};
use crate::abi::{
    HOST_PLACES, HOST_SEGMENT_PACKS, MAX_BLOCKS, MAX_RANKS, MAX_THREADS, NORM_ROW_PACKS,
    PACK_BYTES, SAMPLE_ROW_PACKS, WHT6_STEP_PACKS,
};
use crate::dtype::{Dtype, Reduce};
use crate::launch::MAX_MESSAGE_BYTES;
use crate::launch::plan::{self, Limits, Plan, Protocol, Work};
use crate::platform::BLOCK_THREADS;
use crate::transport::Abilities;

/// Numbers whose magnitudes are spread evenly, up to `most`.
fn any_size(most: u64) -> impl Strategy<Value = u64> {
    (any::<u64>(), 0..=most.ilog2() + 1)
        .prop_map(move |(bits, width)| (bits % (1 << width)).min(most))
}

#[derive(Clone, Copy, Debug)]
struct Case {
    limits: Limits,
    lamport_bytes: u64,
    bytes: u64,
    rows: u64,
    cols: u64,
    full_shards: u32,
}

prop_compose! {
    fn any_case()(
        (world, ranks_per_gpu) in (1..=MAX_RANKS as u32).prop_flat_map(|world| (Just(world), 1..=world)),
        is_cpu in prop::bool::weighted(0.1),
        (sms, max_blocks) in (16..=320u32, prop_oneof![Just(u32::MAX), Just(1), 1..=128u32]),
        // The bare API has the smallest scratch, which need not be a multiple of a cache line.
        scratch_packs in any_size(1 << 22),
        (lamport_kib, full_shards) in (32..=1024u64, 1..=MAX_RANKS as u32),
        (bytes, rows, cols) in (any_size(MAX_MESSAGE_BYTES), any_size(1000), any_size(1 << 20)),
    ) -> Case {
        let (scratch_bytes, resident_blocks) = (if scratch_packs % 2 == 0 { (32 + scratch_packs) * PACK_BYTES } else { (scratch_packs * PACK_BYTES).next_multiple_of(4096) }, if is_cpu { 1 } else { 2 * sms });
        let resident_clusters = [2, 4, 8].map(|blocks| u32::from(!is_cpu && sms % 3 > 0) * (sms / 8 * 14 / blocks));
        let limits = Limits { is_cpu, world, ranks_per_gpu, scratch_bytes, resident_blocks, group_max_blocks: max_blocks, max_blocks, resident_clusters };
        Case { limits, lamport_bytes: lamport_kib << 10, bytes, rows, cols, full_shards }
    }
}

impl Case {
    /// The first launch of the call, as the launcher cuts it. `None` if the kernel refuses the call.
    fn work(&self, kernel: Kernel) -> Option<Work> {
        let (protocol, shots, world) =
            (kernel.code.protocol, kernel.code.shots, self.limits.world.into());
        let dtype = Entry::Kernel(kernel).dtypes().next()?;
        let query = Query {
            exact: false,
            registered: true,
            compress: true,
            numel: None,
            ..Query::new(world, dtype, 0)
        };
        // The bare API, whose scratch can have any size, runs no pull kernel.
        if protocol == Protocol::Pull && !self.limits.scratch_bytes.is_multiple_of(4096) {
            return None;
        }
        let has_bytes = kernel.op.arrays.is_some() || kernel.op.even_form.is_some();
        if has_bytes || kernel.op.op == Op::Barrier {
            let bytes = self.bytes.min(plan::bytes_per_launch(
                protocol,
                shots,
                world,
                (self.lamport_bytes, self.limits.scratch_bytes),
            ));
            let bytes = if has_bytes { bytes } else { 0 };
            return kernel.admits(&query).then_some(Work {
                protocol,
                shots,
                bytes,
                rows: 0,
                cols: 0,
                full_shards: self.full_shards,
            });
        }
        let longest_row = u64::from(NORM_ROW_PACKS) * 8;
        let candidates = [self.cols, (self.cols % longest_row + 1).next_multiple_of(8)];
        let cols = candidates
            .into_iter()
            .find(|&cols| kernel.admits(&Query { cols: Some(cols), ..query }))?;
        // The shortest row that any op sends gives the most rows in a launch.
        let most_rows = plan::rows_per_launch(
            self.rows,
            u64::from(SAMPLE_ROW_PACKS) * PACK_BYTES,
            self.lamport_bytes,
        );
        let (rows, full_shards) = (self.rows.clamp(1, most_rows) as u32, self.full_shards);
        Some(Work { protocol, shots, bytes: 0, rows, cols, full_shards })
    }

    fn plans(&self) -> impl Iterator<Item = (Kernel, Work, Plan)> {
        Kernel::all().filter_map(|kernel| {
            let work = self.work(kernel)?;
            Some((kernel, work, (kernel.code.plan)(&self.limits, &work)))
        })
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_plan_stays_within_the_scratch_and_the_lamport_buffers(case in any_case()) {
        for (kernel, work, plan) in case.plans() {
            let (channels, tile_bytes) = (u64::from(plan.channels), u64::from(plan.tile_packs) * PACK_BYTES);
            let about = format!("{kernel:?}: {work:?} gives {plan:?}");
            if work.protocol == Protocol::Flag {
                // See `Flags::offset_of`: two steps of every channel, with a tile for each shot.
                // `HostChannel::offset_of` has a tile for each rank, in a buffer for each rank.
                let parts = if kernel.needs.send_buffers { 1 } else { work.shots.count() };
                let is_pipelined = kernel.needs.send_buffers && !kernel.is_compressed;
                let places = if is_pipelined { HOST_PLACES.into() } else { 2 };
                let used = places * channels * parts * tile_bytes;
                let segments = case.lamport_bytes / PACK_BYTES / HOST_SEGMENT_PACKS as u64;
                prop_assert!(!kernel.needs.send_buffers || channels <= segments, "{about}");
                // See `CompressedSum::first_group`.
                let coded = case.limits.world * plan.tile_packs.next_multiple_of(64);
                let holds_groups = plan.tile_packs % 8 == 0 && coded <= WHT6_STEP_PACKS;
                prop_assert!(!kernel.is_compressed || holds_groups, "{about}");
                prop_assert!(0 < used && used <= case.limits.scratch_bytes.min(u32::MAX.into()), "{about}");
                prop_assert!(channels <= MAX_BLOCKS as u64, "{about}");
            } else if work.protocol == Protocol::Pull {
                let shard = work.packs_per_peer(&case.limits) * PACK_BYTES..=case.limits.scratch_bytes;
                prop_assert!(shard.contains(&(channels * tile_bytes)), "{about}");
                prop_assert!(channels <= MAX_BLOCKS as u64, "{about}");
            } else if work.rows == 0 {
                let sent = work.packs_per_peer(&case.limits) * PACK_BYTES * work.shots.count();
                prop_assert!(sent <= case.lamport_bytes, "{about}");
            } else {
                // `SamplerState::candidates` has a list for each tile of each row.
                prop_assert!(u64::from(work.rows) * channels <= MAX_BLOCKS as u64, "{about}");
            }
        }
    }

    #[test]
    fn all_ranks_blocks_are_resident_at_once(case in any_case()) {
        let Limits { ranks_per_gpu, resident_blocks, .. } = case.limits;
        for (kernel, work, Plan { grid, .. }) in case.plans().filter(|_| !case.limits.is_cpu) {
            let about = format!("{kernel:?}: {work:?} gives {grid:?}");
            prop_assert!((1..=MAX_BLOCKS as u32).contains(&grid.blocks), "{about}");
            prop_assert!((32..=MAX_THREADS).contains(&grid.threads) && grid.threads % 32 == 0, "{about}");
            let needed = ranks_per_gpu * grid.blocks * grid.threads.div_ceil(BLOCK_THREADS);
            prop_assert!(needed <= resident_blocks, "{about}");
            if grid.cluster > 1 {
                // Such a cluster can take only one row.
                prop_assert_eq!(grid.blocks, work.rows * grid.cluster, "{}", about);
                let room = case.limits.resident_clusters[grid.cluster.ilog2() as usize - 1];
                prop_assert!(needed <= room * grid.cluster, "{about}");
            }
        }
    }

    #[test]
    fn a_late_rank_on_a_shared_gpu_finds_an_empty_sm(case in any_case()) {
        for (kernel, work, plan) in case.plans().filter(|_| !case.limits.is_cpu) {
            // In a kernel with several blocks in a row, only one of them waits.
            let per_waiter = if work.rows > 0 { plan.channels.max(1) } else { 1 };
            let waiting = (case.limits.ranks_per_gpu - 1) * plan.grid.blocks.div_ceil(per_waiter);
            prop_assert!(waiting < case.limits.resident_blocks / 2, "{kernel:?}: {work:?} gives {plan:?}");
        }
    }

    #[test]
    fn ranks_on_different_cards_agree(case in any_case(), other_sms in 16..=320u32) {
        let other = Limits { resident_blocks: 2 * other_sms, max_blocks: other_sms, ..case.limits };
        for (kernel, work, ours) in case.plans() {
            let theirs = (kernel.code.plan)(&other, &work);
            // A kernel on rows keeps its tiles to itself.
            let shared = |plan: Plan| (work.rows == 0).then_some((plan.channels, plan.tile_packs));
            prop_assert_eq!(shared(ours), shared(theirs), "{:?}: {:?}", kernel, work);
        }
    }

    #[test]
    fn every_valid_call_has_a_kernel_on_every_transport(
        (world, numel) in (1..=MAX_RANKS as u64, any_size(MAX_MESSAGE_BYTES)),
        (dtype, reduce) in (0..Dtype::COUNT as i64, 0..Reduce::COUNT as i64),
    ) {
        let query = Query { reduce: reduce.try_into()?, ..Query::new(world, dtype.try_into()?, numel) };
        for op in OPS.iter().filter(|op| op.constraints.iter().all(|rule| (rule.holds)(&query))) {
            let serves = |kernel: Kernel| kernel.admits(&query) && Abilities::NONE.lacks(kernel.needs).is_none();
            prop_assert!(op.op.kernels().any(serves), "{}", op.name);
        }
    }
}

#[test]
fn every_call_that_a_spec_admits_has_an_instance() {
    let reductions = (0..Reduce::COUNT as i64).map(|number| Reduce::try_from(number).unwrap());
    for (dtype, reduce) in
        reductions.flat_map(|reduce| Dtype::all().map(move |dtype| (dtype, reduce)))
    {
        let query = Query {
            exact: false,
            registered: true,
            compress: true,
            reduce,
            ..Query::new(2, dtype, 1024)
        };
        for kernel in Kernel::all().filter(|kernel| kernel.admits(&query)) {
            let has_instance = kernel.code.source.has_instance(dtype, reduce);
            assert!(
                has_instance,
                "{kernel:?} needs a constraint, or an instance, for {reduce:?} of {dtype:?}"
            );
        }
    }
}
