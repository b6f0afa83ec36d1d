//! Chooses a group's transport, shares the workspace over it, and probes it.

use super::probe::probe;
use super::{Adopted, Config, Layout};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::launch::{Status, Words};
use crate::platform::Link;
use crate::select::{Model, Tuning};
use crate::settings::{self, TransportKind};
use crate::transport::release::{self, UsedBy};
use crate::transport::{Region, Transport};

/// A group's workspaces, and what depends on its transport.
pub struct Workspace {
    pub region: Region,
    pub layout: Layout,
    pub model: Model,
    /// The size of which the region is a multiple, or why the group will have no multicast.
    pub multicast_unit: Result<u64>,
}

/// All ranks call each method together, and all get the same error.
pub struct SetUp<'a> {
    pub config: &'a Config,
    pub transport: &'a mut Transport,
    pub words: Words<'a>,
    pub status: &'a Status,
}

impl SetUp<'_> {
    pub fn run(mut self, adopted: Option<Adopted>) -> Result<Workspace> {
        let kind = if adopted.is_some() { TransportKind::P2p } else { self.config.transport()? };
        if kind == TransportKind::Host {
            return self.in_host_memory();
        }
        let mapped = self.by_p2p(adopted);
        // If mapping fails on NVLink or xGMI, NCCL or RCCL may still use that link, and be far faster.
        let is_on_pcie = matches!(self.transport.link(), Link::Pcie | Link::Host);
        let may_move = kind == TransportKind::Auto && (mapped.is_ok() || is_on_pcie);
        match mapped.and_then(|workspace| self.probed(workspace)) {
            Err(cause) if may_move && cause.kind() == ErrorKind::Unsupported => {
                log::warn!("rank {} takes the host transport: {cause}", self.transport.rank);
                release::flush(self.transport.device);
                self.in_host_memory().map_err(|failure| {
                    Error::new(failure.kind(), format!("{failure}. P2P had failed: {cause}"))
                })
            }
            outcome => outcome,
        }
    }

    fn by_p2p(&mut self, adopted: Option<Adopted>) -> Result<Workspace> {
        // Buffers that the application has mapped from host memory need no peer access.
        if self.transport.has_p2p() {
            self.transport.topology.link.clone()?;
        }
        let Config { world_size, max_bytes, .. } = *self.config;
        let layout = Layout::new(self.transport.device.platform(), world_size.into(), max_bytes);
        let model = self.model(&layout)?;
        let multicast_unit = self.multicast_unit(&model, adopted.is_some());
        let region = match adopted {
            Some(Adopted { buffers, .. }) => {
                let start = buffers[self.transport.rank] + Layout::PROBE;
                // SAFETY: the range lies in this rank's buffer, where no peer writes before the next step.
                let cleared =
                    unsafe { self.words.side.zero(start, layout.scratch - Layout::PROBE) };
                self.transport.adopt(cleared.map(|()| buffers), layout.bytes)?
            }
            None => {
                let bytes = layout.bytes.next_multiple_of(multicast_unit.clone().unwrap_or(1));
                self.transport.allocate("allocate its workspace", Ok(bytes), UsedBy::R4d)?
            }
        };
        Ok(Workspace { region, layout, model, multicast_unit })
    }

    fn in_host_memory(&mut self) -> Result<Workspace> {
        let layout = Layout::in_host_memory(self.config.world_size.into(), self.config.max_bytes);
        let region = self.transport.move_to_host_memory(layout.bytes)?;
        let multicast_unit = Err(error!(Unsupported, "the host transport has no multicast"));
        let model = self.model(&layout)?;
        self.probed(Workspace { region, layout, model, multicast_unit })
    }

    fn model(&mut self, layout: &Layout) -> Result<Model> {
        let text = self.config.tuning.clone().unwrap_or_else(settings::tuning);
        let (world, ranks_per_gpu) =
            (self.config.world_size, self.transport.topology.ranks_per_gpu());
        let tuning = Tuning::new(self.transport.link(), world.into(), ranks_per_gpu, &text);
        let summary = tuning.as_ref().map(Tuning::summary).map_err(Error::clone);
        self.transport.bootstrap.agree("agree on the cost model", summary)?;
        Ok(Model::new(tuning?, layout.buffer_bytes(), self.transport.abilities(), Ok(())))
    }

    fn multicast_unit(&mut self, model: &Model, is_adopted: bool) -> Result<u64> {
        self.transport.multicast_possible()?;
        // An application that gives its own multicast address has already taken the switch's slot.
        let setting = settings::multicast()?.or(is_adopted.then_some(true));
        let wish = wish_for_multicast(self.config, model, setting);
        let wishes = self.transport.bootstrap.share("choose multicast", Ok(wish))?;
        wishes.into_iter().try_for_each(|wish| wish)?;
        if is_adopted { Ok(1) } else { self.transport.multicast_unit() }
    }

    fn probed(&mut self, mut workspace: Workspace) -> Result<Workspace> {
        let region = &mut workspace.region;
        // SAFETY: the layout keeps that place in every workspace for the probe.
        let probed =
            unsafe { probe(self.transport, &self.words, self.status, region, Layout::PROBE) };
        if probed.is_err() && region.allocation.is_some() {
            region.imports.clear();
            self.transport.wait_for_unmapping();
        }
        probed.map(|()| workspace)
    }
}

/// Why this rank would rather do without multicast, if it would.
fn wish_for_multicast(config: &Config, model: &Model, setting: Option<bool>) -> Result<()> {
    ensure!(setting != Some(false), Unsupported, "R4D_MULTICAST is 0");
    ensure!(
        setting.is_some() || model.has_use_for_multicast(config.world_size.into(), config.exact),
        Unsupported,
        "no call of this group would choose a multimem kernel; R4D_MULTICAST=1 sets it up anyway"
    );
    Ok(())
}
