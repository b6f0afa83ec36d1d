//! A communicator's questions to `select`.

use super::config::DEFAULT_MAX_BYTES;
use super::{Communicator, Layout};
use crate::abi::MAX_RANKS;
use crate::dtype::{Dtype, Reduce};
use crate::error::{Result, ensure, error};
use crate::ops::{Entry, Kernel, Op, Query};
use crate::platform::{Link, Stream};
use crate::select::{self, Keyword, Model, Route, Tuning, Value};
use crate::settings::{self, TransportKind};
use crate::transport::Abilities;

impl Communicator {
    /// The kernel that would serve an input of `numel` elements, or `None` where NCCL or RCCL should
    /// be faster. The answer is the same on all ranks.
    #[inline]
    pub fn select(&self, op: Op, dtype: Dtype, numel: u64, reduce: Reduce) -> Option<&'static str> {
        self.route(op, &self.query_for(op, dtype, numel, reduce)).selected().map(Kernel::name)
    }

    #[inline(always)]
    pub(crate) fn route(&self, op: Op, query: &Query) -> Route {
        self.router.route(op, query)
    }

    pub(crate) fn model(&self) -> &Model {
        self.router.model()
    }

    #[inline]
    pub(crate) fn query_for(&self, op: Op, dtype: Dtype, numel: u64, reduce: Reduce) -> Query {
        let reduce = if op.spec().reduces { reduce } else { Reduce::Sum };
        Query { exact: self.exact, reduce, ..Query::new(self.world_size().into(), dtype, numel) }
    }

    #[inline]
    pub(crate) fn query_for_rows(&self, op: Op, dtype: Dtype, rows: u64, cols: u64) -> Query {
        Query {
            cols: Some(cols),
            ..self.query_for(op, dtype, rows.saturating_mul(cols), Reduce::Sum)
        }
    }

    /// The application's keywords, with this group's own facts in place of those that it leaves out.
    pub(crate) fn query(&self, keywords: &[Keyword]) -> Result<Query> {
        let world = self.world_size();
        let defaults = [("world_size", world.into()), ("exact", self.exact.into())];
        let defaults = defaults.map(|(key, number)| Keyword { key, value: Value::Number(number) });
        let query = select::parse_query(&[&defaults, keywords].concat())?;
        ensure!(
            query.world == u64::from(world),
            Unsupported,
            "world_size is {}, but this group has {world} ranks",
            query.world
        );
        Ok(Query { exact: query.exact || self.exact, comm: true, ..query })
    }

    /// The kernel that runs a call: the one that is `forced`, or else the best, even where the
    /// fallback should be faster.
    #[inline]
    pub(super) fn kernel(&self, op: Op, query: &Query, forced: Option<&str>) -> Result<Kernel> {
        match forced {
            Some(name) => self.forced_kernel(op, query, name),
            None => self
                .route(op, query)
                .best()
                .ok_or_else(|| select::why_not(op, query, &Ok(self.model()))),
        }
    }

    /// Like `kernel`, for a call on `stream`, which a capture scope may route as registered.
    #[inline]
    pub(super) fn kernel_on(
        &self,
        stream: Stream,
        op: Op,
        query: &Query,
        forced: Option<&str>,
    ) -> Result<Kernel> {
        self.kernel(op, &Query { registered: self.expects_registration(stream), ..*query }, forced)
    }

    fn forced_kernel(&self, op: Op, query: &Query, name: &str) -> Result<Kernel> {
        let kernel = op.kernel_named(name)?;
        let name = kernel.name();
        if let Some((_, constraint)) =
            Entry::Kernel(kernel).first_failure(&Query { registered: true, ..*query })
        {
            return Err(error!(Unsupported, "{name} {}", constraint.complaint(query)));
        }
        // Without multicast, a multimem kernel runs a loop over the peers.
        match (Abilities { multicast: true, ..self.model().abilities }).lacks(kernel.needs) {
            Some(ability) => {
                Err(error!(Unsupported, "{name} needs {ability}, which the transport lacks"))
            }
            None => Ok(kernel),
        }
    }
}

/// What `select` assumes when it is asked without a communicator.
pub(crate) fn presumed_model(query: &Query) -> Result<Model> {
    settings::enabled()?;
    let platform = settings::platform()?;
    platform.usable()?;
    let world = query.world.clamp(1, MAX_RANKS as u64);
    let usual = platform.usual_link();
    let (link, layout, abilities) = match settings::transport()? {
        TransportKind::Host if query.comm => {
            (Link::Host, Layout::in_host_memory(world, DEFAULT_MAX_BYTES), Abilities::HOST)
        }
        _ => (usual, Layout::new(platform, world, DEFAULT_MAX_BYTES), Abilities::of(usual, false)),
    };
    let tuning = Tuning::new(link, query.world, 1, &settings::tuning())?;
    Ok(Model::new(tuning, layout.buffer_bytes(), abilities, Err(platform.why_no_multimem().into())))
}
