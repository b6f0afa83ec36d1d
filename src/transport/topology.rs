//! Where the ranks run, and what joins them.

use serde::{Deserialize, Serialize};

use crate::bootstrap::Bootstrap;
use crate::error::{Error, Result, ensure, error};
use crate::identity;
use crate::platform::{Device, Link, Uuid};

/// What a rank tells its peers about itself.
#[derive(Serialize, Deserialize)]
pub struct PeerInfo {
    pub process: [u64; 2],
    pub device_id: u64,
    pub uuid: Uuid,
    pub shares_by_descriptor: bool,
    pub multicast: Result<()>,
}

impl PeerInfo {
    pub fn of_this_rank(device: &dyn Device, multicast: Result<()>) -> Result<Self> {
        Ok(Self {
            process: identity::this_process()?,
            device_id: device.id(),
            uuid: device.uuid()?,
            shares_by_descriptor: device.shares_by_descriptor(),
            multicast: device.multicast_usable().and(multicast).map_err(Error::clipped),
        })
    }
}

/// It is the same on all ranks.
pub struct Topology {
    /// By rank.
    pub ranks: Vec<PeerInfo>,
    /// The worst link between any two ranks.
    pub link: Link,
}

impl Topology {
    pub fn discover(
        bootstrap: &mut Bootstrap,
        device: &dyn Device,
        own: Result<PeerInfo>,
    ) -> Result<Self> {
        let ranks = bootstrap.share("describe its device", own)?;
        let worst_here = ranks
            .iter()
            .try_fold(Link::Shared, |worst, peer| Ok(worst.max(device.link_to(peer.uuid)?)));
        let links = bootstrap.share("reach its peers", worst_here)?;
        Ok(Self { ranks, link: links.into_iter().max().expect("there is a rank") })
    }

    /// The most ranks on any one device.
    pub fn ranks_per_gpu(&self) -> u32 {
        let count = |one: &PeerInfo| self.ranks.iter().filter(|peer| peer.uuid == one.uuid).count();
        self.ranks.iter().map(count).max().expect("there is a rank") as u32
    }
}

/// Refuses a list of mapped buffers that cannot be one for each rank of one machine.
pub fn check_mapped<'a>(
    device: &dyn Device,
    buffers: &'a [u64],
    world: u32,
    bytes: u64,
) -> Result<&'a [u64]> {
    ensure!(
        buffers.len() == world as usize,
        InvalidArgument,
        "there are {} buffers for {world} ranks",
        buffers.len()
    );
    for (rank, &address) in buffers.iter().enumerate() {
        ensure!(address != 0 || bytes == 0, InvalidArgument, "the buffer of rank {rank} is null");
        ensure!(
            address.checked_add(bytes).is_some(),
            InvalidArgument,
            "the buffer of rank {rank} ({address:#x}) is no address"
        );
        if let Some(other_rank) =
            buffers[..rank].iter().position(|other| other.abs_diff(address) < bytes.max(1))
        {
            return Err(error!(
                Unsupported,
                "the buffers of ranks {other_rank} and {rank} overlap, as in a group that spans machines"
            ));
        }
        ensure!(
            device.can_address(address),
            InvalidArgument,
            "the buffer of rank {rank} ({address:#x}) is not GPU memory"
        );
    }
    Ok(buffers)
}
