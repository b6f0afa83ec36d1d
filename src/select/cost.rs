//! The cost model: a latency, plus bytes on the wire over a bandwidth. `docs/tuning.md` says where
//! its parameters come from.

use serde::{Deserialize, Serialize};

use crate::launch::plan::{Protocol, Shots, bytes_per_launch};
use crate::ops::{Kernel, Op, Query, Traffic};
use crate::platform::Link;

/// A pack for each of the 1,024 threads on each of 128 SMs.
const BYTES_IN_ONE_WAVE: u64 = 2 << 20;

/// In host memory, a kernel that was written for P2P takes this many times as long as a host kernel.
const P2P_KERNEL_ON_HOST: f64 = 2.0;
/// A Lamport kernel of that kind also reads one cache line from every warp.
const P2P_LAMPORT_ON_HOST_GBPS: f64 = 0.4;

/// The most bytes that a rank on PCIe is known to send well to all its peers at once: a one-shot of
/// 700 KiB among four cards, and of 32 KiB among eight.
const ONE_SHOT_ON_FOUR_CARDS: f64 = 3.0 * 700.0 * 1024.0;
const ON_EIGHT_CARDS: f64 = 7.0 * 32.0 * 1024.0;

/// The cost parameters: microseconds, and gigabytes a second for one rank. The fields' names are
/// those of `R4D_TUNING`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Costs {
    pub link: Link,
    /// A Lamport launch, and the bandwidth that is left beside its polling and clearing.
    lamport_us: f64,
    lamport_gbps: f64,
    /// A flag launch with one barrier, and each further barrier.
    flag_us: f64,
    meet_us: f64,
    flag_gbps: f64,
    /// A flag kernel that sends to one peer at a time.
    staggered_gbps: f64,
    /// A pull one-shot on registered arrays.
    pull_us: f64,
    pull_gbps: f64,
    /// Reading the operands of a reduction.
    local_gbps: f64,
    /// NCCL or RCCL at two ranks.
    fallback_us: f64,
    fallback_gbps: f64,
    /// The most that it loses by sending short messages at half that bandwidth.
    fallback_ramp_us: f64,
}

impl Costs {
    pub(super) fn of(link: Link, world: u64, ranks_per_gpu: u32) -> Self {
        // Ranks on one GPU, or one memory bus, divide its bandwidth.
        let w = world.max(1) as f64;
        let each = |gbps: f64| gbps / w;
        // Through host memory, only the ranks on one GPU share a link. Their polls of one flag also
        // wait for each other.
        let on_link = f64::from(ranks_per_gpu);
        // Each pair is a latency and a bandwidth.
        let (lamport, flag, meet_us, pull, local_gbps, fallback) = match link {
            Link::Shared => (
                (1.1 + 0.17 * w, each(1300.0)),
                (3.2 + 0.39 * w, each(2400.0)),
                1.3 + 0.32 * w,
                (2.2 + 0.13 * w, each(7800.0)),
                each(7800.0),
                (5.0, each(500.0)),
            ),
            Link::Fabric => ((2.7, 300.0), (4.5, 330.0), 2.0, (4.2, 330.0), 2000.0, (6.4, 350.0)),
            Link::Pcie => ((3.5, 32.0), (5.0, 43.0), 3.0, (8.0, 25.0), 600.0, (20.0, 38.0)),
            Link::Host => (
                (4.0, 24.0 / on_link),
                (7.0, 40.0 / on_link),
                4.5 * on_link,
                (8.0, 25.0 / on_link),
                600.0,
                (9.0, 30.0 / on_link),
            ),
            Link::Memory => ((0.2, 0.7), (0.32, 8.0), 0.2, (0.4, 2.0), 60.0, (f64::INFINITY, 1.0)),
        };
        Self {
            link,
            lamport_us: lamport.0,
            lamport_gbps: lamport.1,
            flag_us: flag.0,
            meet_us,
            flag_gbps: flag.1,
            staggered_gbps: if link == Link::Pcie { 27.0 } else { 0.8 * flag.1 },
            pull_us: pull.0,
            pull_gbps: pull.1,
            local_gbps,
            fallback_us: fallback.0,
            fallback_gbps: fallback.1,
            fallback_ramp_us: match link {
                Link::Fabric => 3.5,
                Link::Host => 25.0 * on_link,
                _ => 0.0,
            },
        }
    }

    fn of_local_work(&self, traffic: &Traffic) -> f64 {
        times(traffic.extra_launches, self.lamport_us)
            + times(traffic.extra_barriers, self.meet_us)
            + microseconds(traffic.local, self.local_gbps)
    }

    /// The parameter that has this name in a tuning.
    pub(super) fn parameter(&mut self, name: &str) -> Option<&mut f64> {
        Some(match name {
            "lamport_us" => &mut self.lamport_us,
            "lamport_gbps" => &mut self.lamport_gbps,
            "flag_us" => &mut self.flag_us,
            "meet_us" => &mut self.meet_us,
            "flag_gbps" => &mut self.flag_gbps,
            "staggered_gbps" => &mut self.staggered_gbps,
            "pull_us" => &mut self.pull_us,
            "pull_gbps" => &mut self.pull_gbps,
            "local_gbps" => &mut self.local_gbps,
            "fallback_us" => &mut self.fallback_us,
            "fallback_gbps" => &mut self.fallback_gbps,
            "fallback_ramp_us" => &mut self.fallback_ramp_us,
            _ => return None,
        })
    }
}

fn microseconds(bytes: f64, gbps: f64) -> f64 {
    bytes / (gbps * 1e3)
}

/// `buffer_bytes` are those of a Lamport buffer and of a scratch buffer.
pub fn of(kernel: Kernel, query: &Query, costs: &Costs, buffer_bytes: (u64, u64)) -> f64 {
    let traffic = kernel.traffic_for(query);
    let (protocol, shots) = (kernel.code.protocol, kernel.code.shots);
    let extra_trips = (shots.count() - Shots::One.count()) as f64;
    let piece = bytes_per_launch(protocol, shots, query.world, buffer_bytes);
    // An epilogue takes a thread for each pack. Ranks that share a GPU hold only so many at once.
    let takes_turns = costs.link == Link::Shared && kernel.op.unfused.is_some();
    let piece = if takes_turns { piece.min(BYTES_IN_ONE_WAVE / query.world.max(1)) } else { piece };
    let piece = piece as f64;
    let pieces = if traffic.message > piece { (traffic.message / piece).ceil() } else { 1.0 };
    // A trip takes about half as long as a whole launch.
    let launches = pieces * (1.0 + extra_trips / 2.0);
    let (latency, gbps) = match protocol {
        Protocol::Lamport => (launches * costs.lamport_us, costs.lamport_gbps),
        Protocol::Flag => (costs.flag_us + times(extra_trips, costs.meet_us), costs.flag_gbps),
        Protocol::Pull => (launches * costs.pull_us, costs.pull_gbps),
    };
    let gbps = if kernel.is_staggered { costs.staggered_gbps } else { gbps };
    let time = |gbps| latency + microseconds(traffic.wire, gbps) + costs.of_local_work(&traffic);
    match (costs.link == Link::Host && !kernel.needs.send_buffers, protocol) {
        (false, _) => time(gbps),
        (true, Protocol::Lamport) => P2P_KERNEL_ON_HOST * time(P2P_LAMPORT_ON_HOST_GBPS),
        (true, _) => P2P_KERNEL_ON_HOST * time(gbps),
    }
}

/// Whether a call on PCIe sends more to all its peers at once than any published result supports.
pub fn lacks_support(kernel: Kernel, query: &Query, costs: &Costs) -> bool {
    let is_one_shot = kernel.code.shots == Shots::One && kernel.code.protocol != Protocol::Pull;
    let most =
        if is_one_shot && query.world <= 4 { ONE_SHOT_ON_FOUR_CARDS } else { ON_EIGHT_CARDS };
    let wire = || kernel.traffic_for(query).wire;
    costs.link == Link::Pcie && query.world > 2 && !kernel.is_staggered && wire() > most
}

/// A norm kernel after a collective.
pub fn of_epilogue(query: &Query, costs: &Costs) -> f64 {
    costs.of_local_work(&Traffic::new(0.0, 0.0, 0.0).then_epilogue(query.bytes() as f64))
}

/// The fallback is a ring, whose latency grows by a quarter with each rank.
pub fn of_fallback(op: Op, query: &Query, costs: &Costs) -> f64 {
    let traffic = (op.spec().fallback)(query.bytes() as f64, query.world as f64);
    let sending = microseconds(traffic.wire, costs.fallback_gbps);
    costs.fallback_us * (query.world as f64 + 2.0) / 4.0
        + sending
        // NCCL's LL protocol, for short messages, sends as many bytes of flags as of data.
        + sending.min(costs.fallback_ramp_us)
        + costs.of_local_work(&traffic)
}

/// A tuning may make a cost infinite, and none of an infinite cost is still nothing.
fn times(count: f64, each: f64) -> f64 {
    if count == 0.0 { 0.0 } else { count * each }
}
