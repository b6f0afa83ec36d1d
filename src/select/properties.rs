//! The route, its cache and its explanation give one answer.

use proptest::prelude::*;

use super::{Model, Route, Router, Tuning, explain, route};
use crate::dtype::{Dtype, Reduce};
use crate::launch::sources;
use crate::ops::{Kernel, Listing, OP_COUNT, Op, Query};
use crate::platform::Link;
use crate::transport::Abilities;

const WORLD: u64 = 4;
const TUNINGS: [&str; 4] = [
    "",
    "fallback_us=inf",
    "allreduce@4: multimem/flag <4K, fallback/twoshot <1M, lamport/fallback",
    "all_gather@4: fallback <64K, direct; broadcast@4: chunked",
];

fn model(link: Link, tuning: &str, has_multicast: bool) -> Model {
    let multicast = if has_multicast { Ok(()) } else { Err("no switch".into()) };
    Model::new(
        Tuning::new(link, WORLD, 1, tuning).unwrap(),
        (1 << 20, 1 << 20),
        if link == Link::Host { Abilities::HOST } else { Abilities::P2P },
        multicast,
    )
}

prop_compose! {
    /// It draws from few values, so that questions repeat, and differ from each other in one field.
    fn any_question()(
        op in 0..OP_COUNT as i64,
        (dtype, reduce) in (0..Dtype::COUNT as i64, 0..Reduce::COUNT as i64),
        numel in prop::option::weighted(0.9, prop::sample::select(&[0, 3, 4096, 1 << 17, 1 << 24, 1 << 40, u64::MAX])),
        cols in prop::option::of(prop::sample::select(&[0, 7, 4096, (1 << 32) + 4096])),
        shard in prop::option::of(prop::sample::select(&[0, 7, 4096, 1 << 22, 1 << 36])),
        (exact, all_kernels, registered, compress) in any::<(bool, bool, bool, bool)>(),
    ) -> (Op, Query) {
        let (dtype, reduce) = (dtype.try_into().unwrap(), reduce.try_into().unwrap());
        let query = Query { world: WORLD, exact, dtype, numel, cols, shard, reduce, comm: true, all_kernels, registered, compress };
        (Op::numbered(op).unwrap(), query)
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_cache_and_the_explanation_follow_the_route(
        link in prop::sample::select(&[Link::Shared, Link::Fabric, Link::Pcie, Link::Host, Link::Memory]),
        (tuning, has_multicast) in (prop::sample::select(&TUNINGS), any::<bool>()),
        questions in prop::collection::vec(any_question(), 1000),
    ) {
        let router = Router::new(model(link, tuning, has_multicast));
        for (op, query) in questions.iter().chain(questions.iter().rev()) {
            let expected = route(*op, query, router.model());
            prop_assert_eq!(router.route(*op, query), expected);
            let verdicts = explain(*op, &Ok(*query), &Ok(router.model()));
            let explained = verdicts.iter().find(|(_, verdict)| verdict.is_ok());
            prop_assert_eq!(explained.map(|(entry, _)| entry.name()), expected.selected().map(Kernel::name));
            let is_lossy = expected.best().is_some_and(|kernel| kernel.is_compressed);
            prop_assert!(query.compress || !is_lossy);
            let has_symbols = op.kernels().any(|kernel| kernel.listing == Listing::WithSymbol);
            if let Some(kernel) = expected.best().filter(|_| !query.all_kernels && has_symbols) {
                prop_assert_eq!(kernel.listing, Listing::WithSymbol);
            }
        }
    }
}

/// No group in the Python tests is offered multimem, short of NVSwitch.
#[test]
fn crossovers_choose_multimem_only_where_it_is_offered_and_allowed() {
    for (has_multicast, exact, expected) in [
        (true, false, &sources::ALLREDUCE_MULTIMEM),
        (true, true, &sources::ALLREDUCE_FLAG),
        (false, false, &sources::ALLREDUCE_FLAG),
    ] {
        let model = model(Link::Fabric, "allreduce@4: multimem/flag", has_multicast);
        let query = Query { exact, ..Query::new(WORLD, Dtype::Bf16, 8192) };
        assert_eq!(route(Op::Allreduce, &query, &model), Route::R4d(Kernel::of(expected)));
    }
}

#[test]
fn a_link_is_charged_for_its_busier_direction() {
    let model = model(Link::Fabric, "", true);
    for (op, shift) in
        [Op::AllGather, Op::ReduceScatter].into_iter().flat_map(|op| (3..28).map(move |n| (op, n)))
    {
        let query = Query { exact: false, ..Query::new(WORLD, Dtype::Bf16, WORLD << shift) };
        let best = route(op, &query, &model).best().expect("there is a kernel");
        assert!(!best.needs.multicast, "{best:?} moves more bytes, at 2^{shift} elements");
    }
}

#[test]
fn a_long_norm_is_refused_in_favour_of_the_unfused_pair() {
    let norm = |rows: u64, all_kernels, tuning| {
        let query = Query::new(WORLD, Dtype::Bf16, rows * 4096);
        let query = Query { cols: Some(4096), all_kernels, ..query };
        route(Op::AllreduceRmsnorm, &query, &model(Link::Shared, tuning, false)).selected()
    };
    assert!(norm(1, true, "").is_some());
    assert_eq!(norm(1024, true, "fallback_us=1e6"), None);
    assert!(norm(1024, false, "fallback_us=1e6").is_some());
    assert!(norm(1024, true, "fallback_us=inf").is_some());
}

#[test]
fn a_long_gather_from_one_rank_is_left_to_the_fallbacks_ring() {
    let model = model(Link::Fabric, "", false);
    for op in [Op::AllGatherv, Op::ReduceScatterv] {
        let is_served = |numel, shard| {
            let query = Query { shard: Some(shard), ..Query::new(WORLD, Dtype::U8, numel) };
            route(op, &query, &model).selected().is_some()
        };
        assert!(is_served(64 << 10, 64 << 10) && is_served(4 << 20, 1 << 20), "{op:?}");
        assert!(!is_served(4 << 20, 4 << 20), "{op:?}");
    }
}

#[test]
fn the_host_transport_runs_float_sums_and_gathers_on_its_own_kernels() {
    let model = model(Link::Host, "link=nvlink", false);
    for op in [Op::Allreduce, Op::ReduceScatter, Op::AllGather, Op::AllreduceRmsnorm] {
        for (shift, compress) in (3..28).flat_map(|n| [(n, false), (n, op == Op::Allreduce)]) {
            let query = Query { compress, ..Query::new(WORLD, Dtype::Bf16, WORLD << shift) };
            let best = route(op, &query, &model).best().expect("there is a kernel");
            assert!(
                best.needs.send_buffers && best.is_compressed == compress,
                "{best:?}, 2^{shift}"
            );
        }
    }
}

#[test]
fn ranks_that_share_a_link_to_host_memory_take_the_two_shot_sooner() {
    let choice = |ranks_per_gpu| {
        let tuning = Tuning::new(Link::Host, 3, ranks_per_gpu, "").unwrap();
        let model = Model::new(tuning, (1 << 20, 1 << 20), Abilities::HOST, Err("none".into()));
        route(Op::Allreduce, &Query::new(3, Dtype::Bf16, 64 << 10), &model).selected()
    };
    assert_eq!(choice(1), Some(Kernel::of(&sources::ALLREDUCE_LAMPORT_HOST)));
    assert_eq!(choice(3), Some(Kernel::of(&sources::ALLREDUCE_TWOSHOT_HOST)));
}
