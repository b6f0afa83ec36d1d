//! Binds every rank's workspace to one multicast address (NVLS).

use std::os::fd::{AsFd, OwnedFd};

use super::p2p::Transport;
use crate::error::{Error, Result, ensure, error};
use crate::platform::Memory;

impl Transport {
    /// Why this group cannot use multicast, if it cannot. The answer is the same on all ranks.
    pub fn multicast_possible(&self) -> Result<()> {
        let ranks = &self.topology.ranks;
        ranks.iter().try_for_each(|peer| peer.multicast.clone())?;
        ensure!(ranks.len() > 1, Unsupported, "one rank has no use for multicast");
        let ranks_per_gpu = self.topology.ranks_per_gpu();
        ensure!(ranks_per_gpu == 1, Unsupported, "multicast needs a GPU for each rank");
        Ok(())
    }

    /// Binding blocks until every device has joined. So no rank binds before all ranks have said that
    /// they joined.
    pub fn map_multicast(
        &mut self,
        workspace: Option<OwnedFd>,
        bytes: u64,
    ) -> Result<Box<dyn Memory>> {
        let workspace = workspace.ok_or_else(|| {
            error!(Unsupported, "multicast needs the driver's virtual-memory calls")
        })?;
        let (device, world) = (self.device, self.topology.ranks.len() as u32);
        let made = (self.rank == 0).then(|| device.create_multicast(world, bytes)).transpose();
        let descriptor = made.as_ref().ok().and_then(Option::as_ref).map(AsFd::as_fd);
        let outcome = made.as_ref().map(drop).map_err(Error::clone);
        let mut passed = self.bootstrap.pass("create a multicast object", outcome, descriptor)?;
        let object =
            passed.swap_remove(0).1.ok_or_else(|| error!(System, "its descriptor did not arrive"));
        let joined = object.and_then(|object| device.join_multicast(object.as_fd()));
        let member = self.bootstrap.vote("join the multicast object", joined)?;
        let bound = member.bind(workspace.as_fd(), bytes);
        self.bootstrap.vote("bind its workspace for multicast", bound)
    }
}
