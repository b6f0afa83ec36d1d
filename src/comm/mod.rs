//! The communicator: it owns or adopts a workspace, and runs every collective on it.

mod broadcast;
mod channel;
mod choices;
mod close;
mod collectives;
mod config;
mod create;
mod health;
mod known_answers;
mod layout;
mod meeting;
mod order;
mod regions;
pub mod release;
mod sharing;
mod typed;

use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

pub use broadcast::{Broadcast, Progress};
pub use collectives::Request;
pub use config::{Config, Place};
pub use create::Adopted;
pub(crate) use health::Health;
pub(crate) use sharing::Allocation;
pub use typed::{Buffer, Data, Element};

use crate::algorithm::Op;
use crate::dtype::{Dtype, Reduce};
use crate::error::{Result, ensure};
use crate::fork::Owned;
use crate::launch::{Group, Program};
use crate::platform::abi::{Inbox, MAX_RANKS};
use crate::platform::{Device, Memory, Stream};
use crate::select::{self, Keyword, Query, Setting, Tuning, Value};
use crate::settings;
use layout::Layout;
use order::Order;
use regions::Regions;
use sharing::{Peers, Region};

/// One rank of a group of 1 to 16 on one machine. All ranks make the same calls in the same order.
///
/// Closing or dropping it waits for its kernels, which may be waiting for a peer. Call
/// [`abort`](Self::abort) first if the peers may never come. In a forked child, a copy of it refuses
/// every collective, and dropping that copy does nothing.
pub struct Communicator {
    rank: u32,
    exact: bool,
    max_bytes: u64,
    layout: Layout,
    program: &'static Program,
    inboxes: Vec<Inbox>,
    /// The most ranks on one device.
    sharers: u32,
    /// The workspace as a multicast address, or 0.
    multicast: u64,
    setting: Setting,
    choices: choices::Choices,
    is_closed: bool,
    regions: Owned<RwLock<Regions>>,
    multicast_mapping: Owned<Option<Box<dyn Memory>>>,
    workspace: Owned<Region>,
    /// `None` on the CPU, where a call has run when it returns.
    order: Owned<Option<Order>>,
    health: Owned<Arc<Health>>,
    peers: Owned<Mutex<Peers>>,
}

impl Communicator {
    /// From 0.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// The number of ranks.
    pub fn world_size(&self) -> u32 {
        self.inboxes.len() as u32
    }

    /// The sticky error, if a kernel that has run has failed. It does not wait for any.
    pub fn check(&self) -> Result<()> {
        self.health.check()
    }

    /// Ends this rank's waits and the peers', for good. Any thread may call it.
    pub fn abort(&self) {
        // A forked child has nothing of its own to abort.
        let _ = self.health.abort();
    }

    pub(crate) fn health(&self) -> &Arc<Health> {
        &self.health
    }

    /// The kernel that would serve an input of `numel` elements, or `None` where NCCL or RCCL should
    /// be faster. The answer is alike on all ranks.
    pub fn select(&self, op: Op, dtype: Dtype, numel: u64, reduce: Reduce) -> Option<&'static str> {
        let query = Ok(self.query_for(dtype, numel, reduce));
        select::select(op.name(), &query, |_| Ok(self.setting.clone())).ok().map(select::Row::name)
    }

    fn query_for(&self, dtype: Dtype, numel: u64, reduce: Reduce) -> Query {
        let (world, exact) = (self.world_size().into(), self.exact);
        Query { world, exact, dtype, numel: Some(numel), cols: None, reduce, comm: true }
    }

    /// A host's question, with this group's own facts in place of those that it leaves out.
    pub(crate) fn query(&self, keywords: &[Keyword]) -> Result<Query> {
        let world = self.world_size();
        let defaults = [("world_size", world.into()), ("exact", self.exact.into())];
        let defaults = defaults.map(|(key, number)| Keyword { key, value: Value::Number(number) });
        let query = Query::parse(&[&defaults, keywords].concat())?;
        ensure!(
            query.world == u64::from(world),
            Unsupported,
            "world_size is {}, but this group has {world} ranks",
            query.world
        );
        Ok(Query { exact: query.exact || self.exact, comm: true, ..query })
    }

    pub(crate) fn setting(&self) -> &Setting {
        &self.setting
    }

    pub(crate) fn workspace_bytes(&self) -> u64 {
        self.layout.bytes
    }

    pub(crate) fn device(&self) -> &'static dyn Device {
        self.program.device()
    }

    /// Runs `launch`, whose kernels on `stream` then follow this communicator's earlier ones.
    #[inline]
    fn in_order(&self, stream: Stream, launch: impl FnOnce(&Group) -> Result<()>) -> Result<()> {
        self.health.check()?;
        match &*self.order {
            Some(order) => order.enqueue(stream, |is_capturing| {
                launch(&Group { trims_argument: !is_capturing, ..self.group() })
            }),
            None => launch(&self.group()),
        }
    }

    #[inline]
    fn group(&self) -> Group<'_> {
        Group {
            program: self.program,
            watcher: &self.health.watcher,
            rank: self.rank,
            inboxes: &self.inboxes,
            sharers: self.sharers,
            multicast: if self.multicast == 0 { 0 } else { self.multicast + Layout::CONTROL },
            seq: self.workspace.start + Layout::SEQ,
            stage_bytes: self.layout.stage_bytes,
            slot_bytes: self.layout.slot_bytes,
            trims_argument: true,
        }
    }
}

/// What `select` assumes when it is asked without a communicator.
pub(crate) fn presumed_setting(query: &Query) -> Result<Setting> {
    settings::enabled()?;
    let platform = settings::platform()?;
    platform.usable()?;
    Ok(Setting::new(
        Tuning::new(platform.usual_link(), query.world, &settings::tuning())?,
        Layout::new(platform, query.world.clamp(1, MAX_RANKS as u64), config::DEFAULT_MAX_BYTES)
            .stage_bytes,
        Err(platform.why_no_multimem().into()),
    ))
}
