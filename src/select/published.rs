//! Holds the cost model to published all-reduce times of other libraries, since r4d itself has never
//! run over NVLink or PCIe. The H100 times are from the data files of ai-dynamo/aiconfigurator, and
//! the Radeon R9700 ones from brainchillz/r9700-tp4-allreduce, whose KB are taken for KiB.

use super::{Model, Tuning, cost, route};
use crate::dtype::Dtype;
use crate::launch::plan::Shots;
use crate::launch::sources::{
    ALLREDUCE_FLAG, ALLREDUCE_LAMPORT, ALLREDUCE_TWOSHOT, ALLREDUCE_TWOSHOT_STAGGERED, Source,
};
use crate::ops::{Kernel, Op, Query};
use crate::platform::Link::{self, Fabric, Pcie};
use crate::transport::Abilities;

/// How far a modelled time may lie from a published one, either way.
const FACTOR: f64 = 1.25;
/// The ratio of two published times from which one is the clear winner.
const CLEAR: f64 = 1.15;
/// NCCL was timed without a graph, and its rivals in one. It has lost only if it still does with
/// this much, about an eager launch, taken off.
const LAUNCH_US: f64 = 3.0;

const A_KERNEL: &str = "a kernel";
const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

struct Case {
    link: Link,
    world: u64,
    bytes: u64,
    /// Each library's time, with the kernel of ours that is comparable.
    kernels: Vec<(&'static Source, f64)>,
    fallback_us: f64,
}

/// On NVLink: SGLang 0.5.14, vLLM 0.24 and NCCL 2.29.2. The times do not name their algorithms. We
/// take short messages for one-shots, by Lamport in SGLang and by flags in vLLM, and long ones
/// among more than two GPUs for two-shots: in three of those four cases a one-shot would need more
/// than NVLink's 450 GB/s.
#[rustfmt::skip]
fn cases() -> [Case; 14] {
    let case = |link, world, bytes, kernels: &[_], fallback_us| Case { link, world, bytes, kernels: kernels.into(), fallback_us };
    [
        case(Fabric, 2, 8 * KIB, &[(&ALLREDUCE_LAMPORT, 2.56), (&ALLREDUCE_FLAG, 4.38)][..], 6.77),
        case(Fabric, 4, 8 * KIB, &[(&ALLREDUCE_LAMPORT, 2.82), (&ALLREDUCE_FLAG, 4.81)], 10.0),
        case(Fabric, 8, 8 * KIB, &[(&ALLREDUCE_LAMPORT, 3.55), (&ALLREDUCE_FLAG, 5.11)], 16.0),
        case(Fabric, 2, MIB, &[(&ALLREDUCE_LAMPORT, 5.89), (&ALLREDUCE_FLAG, 8.34)], 14.7),
        case(Fabric, 4, MIB, &[(&ALLREDUCE_TWOSHOT, 11.1), (&ALLREDUCE_TWOSHOT, 12.8)], 18.1),
        case(Fabric, 8, MIB, &[(&ALLREDUCE_TWOSHOT, 13.5), (&ALLREDUCE_TWOSHOT, 15.0)], 25.4),
        case(Fabric, 2, 64 * MIB, &[(&ALLREDUCE_TWOSHOT, 248.0), (&ALLREDUCE_FLAG, 307.0)], 255.0),
        case(Fabric, 4, 64 * MIB, &[(&ALLREDUCE_TWOSHOT, 328.0), (&ALLREDUCE_TWOSHOT, 330.0)], 330.0),
        case(Fabric, 8, 64 * MIB, &[(&ALLREDUCE_TWOSHOT, 322.0), (&ALLREDUCE_TWOSHOT, 344.0)], 325.0),
        case(Pcie, 2, 10 * KIB, &[(&ALLREDUCE_FLAG, 5.0)], 20.0),
        case(Pcie, 2, 80 * KIB, &[(&ALLREDUCE_FLAG, 7.0)], 24.0),
        case(Pcie, 2, 640 * KIB, &[(&ALLREDUCE_FLAG, 19.0)], 39.0),
        case(Pcie, 2, 40 * MIB, &[(&ALLREDUCE_FLAG, 965.0)], 1200.0),
        case(Pcie, 4, 80 * KIB, &[(&ALLREDUCE_FLAG, 13.0)], 38.0),
    ]
}

impl Case {
    fn query(&self) -> Query {
        Query::new(self.world, Dtype::Bf16, self.bytes / 2)
    }

    /// The model of a GPU's default workspace.
    fn model(&self) -> Model {
        let tuning = Tuning::new(self.link, self.world, 1, "").unwrap();
        Model::new(tuning, (MIB, MIB), Abilities::P2P, Err("the group is exact".into()))
    }

    fn modelled(&self, source: &Source) -> f64 {
        cost::of(Kernel::of(source), &self.query(), &self.model().costs, (MIB, MIB))
    }

    fn modelled_fallback(&self) -> f64 {
        cost::of_fallback(Op::Allreduce, &self.query(), &self.model().costs)
    }

    fn choice(&self) -> &'static str {
        route(Op::Allreduce, &self.query(), &self.model()).selected().map_or("fallback", kind)
    }

    /// Whether a kernel with this published time beats the fallback, where that is clear.
    fn wins(&self, kernel_us: f64) -> Option<bool> {
        let least_fallback = self.fallback_us - if self.link == Fabric { LAUNCH_US } else { 0.0 };
        let wins = kernel_us * CLEAR <= least_fallback;
        (wins || self.fallback_us * CLEAR <= kernel_us).then_some(wins)
    }

    /// The kind of the best published kernel, or the fallback, where the gap is clear.
    fn winner(&self) -> Option<&'static str> {
        let &(best, time) = self.kernels.iter().min_by(|a, b| a.1.total_cmp(&b.1))?;
        // No two-shot was timed on PCIe, and between two ranks both kinds send the same bytes.
        let is_kind_open = self.link == Pcie || (self.world == 2 && self.bytes >= MIB);
        Some(match self.wins(time)? {
            true if is_kind_open => A_KERNEL,
            true => kind(Kernel::of(best)),
            false => "fallback",
        })
    }

    fn name(&self) -> String {
        let (unit, name) = if self.bytes < MIB { (KIB, "KiB") } else { (MIB, "MiB") };
        format!("{}, {} ranks, {} {name}", self.link.name(), self.world, self.bytes / unit)
    }
}

fn kind(kernel: Kernel) -> &'static str {
    if kernel.code.shots == Shots::Two { "two-shot" } else { "one-shot" }
}

fn is_close(a: f64, b: f64) -> bool {
    a.max(b) <= FACTOR * a.min(b)
}

#[test]
fn times_are_close_to_the_published_ones() {
    for case in cases() {
        let kernels = case.kernels.iter().map(|&(ours, time)| (case.modelled(ours), time));
        for (modelled, published) in kernels.chain([(case.modelled_fallback(), case.fallback_us)]) {
            assert!(is_close(modelled, published), "{}: {modelled} for {published}", case.name());
        }
    }
}

#[test]
fn choices_follow_the_clear_winners() {
    for case in cases() {
        for &(ours, time) in &case.kernels {
            let wins = case.modelled(ours) <= case.modelled_fallback();
            assert!(case.wins(time).is_none_or(|w| w == wins), "{}: {}", case.name(), ours.name);
        }
        match case.winner() {
            Some(A_KERNEL) => assert_ne!(case.choice(), "fallback", "{}", case.name()),
            Some(winner) => assert_eq!(case.choice(), winner, "{}", case.name()),
            None => {}
        }
    }
}

fn on_pcie(world: u64, bytes: u64) -> Case {
    Case { link: Pcie, world, bytes, kernels: Vec::new(), fallback_us: 0.0 }
}

/// SGLang's times for FlashInfer's kernel, which keeps one outbound stream a rank, on eight cards.
#[test]
fn the_staggered_kernel_is_modelled_on_the_published_ring() {
    for (kib, published) in [(96, 15.3), (384, 34.6)] {
        let case = on_pcie(8, kib * KIB);
        assert!(is_close(case.modelled(&ALLREDUCE_TWOSHOT_STAGGERED), published), "{kib} KiB");
        assert_eq!(case.choice(), "two-shot");
    }
}

#[test]
fn pcie_from_three_ranks_up_gets_only_what_the_published_figures_support() {
    for (world, shift) in (3..=16).flat_map(|world| (4..30).map(move |shift| (world, shift))) {
        let case = on_pcie(world, 1 << shift);
        let found = route(Op::Allreduce, &case.query(), &case.model());
        let best = found.best().expect("there is a kernel");
        let may_send_at_once = case.bytes <= if world <= 4 { MIB } else { 128 * KIB };
        assert!(best.is_staggered || may_send_at_once, "{}: {best:?}", case.name());
        assert!(case.bytes < 8 * MIB || found.selected().is_none(), "{}", case.name());
        let gather = route(Op::AllGather, &case.query(), &case.model());
        assert!(may_send_at_once || gather.selected().is_none(), "{}", case.name());
    }
}

/// In KiB.
fn where_a_one_shot_loses_on_four_pcie_cards() -> u64 {
    let loses = |&kib: &u64| {
        let case = on_pcie(4, kib * KIB);
        case.modelled(&ALLREDUCE_FLAG) > case.modelled_fallback()
    };
    (1..1 << 16).find(loses).expect("it loses at some size")
}

#[test]
fn a_one_shot_loses_on_four_pcie_cards_above_about_700_kib() {
    assert!((650..=750).contains(&where_a_one_shot_loses_on_four_pcie_cards()));
}

#[test]
fn the_docs_have_the_models_present_figures() {
    let pair = |modelled: f64, published: f64| {
        format!("{modelled:.*} ({published})", usize::from(modelled < 100.0))
    };
    let mut table = String::from(
        "| all-reduce | comparable kernels | fallback | published winner | modelled choice |\n\
         |---|---|---|---|---|\n",
    );
    for case in cases() {
        let kernels = case.kernels.iter().map(|&(ours, time)| {
            let name = ours.name.trim_start_matches("allreduce_");
            format!("{name} {}", pair(case.modelled(ours), time))
        });
        table += &format!(
            "| {} | {} | {} | {} | {} |\n",
            case.name(),
            Vec::from_iter(kernels).join(", "),
            pair(case.modelled_fallback(), case.fallback_us),
            case.winner().unwrap_or("none clear"),
            case.choice()
        );
    }
    table += &format!(
        "\nOn four PCIe cards `allreduce_flag` is modelled to lose to RCCL from {} KiB",
        where_a_one_shot_loses_on_four_pcie_cards()
    );
    assert!(include_str!("../../docs/tuning.md").contains(&table), "it should be:\n{table}");
}
