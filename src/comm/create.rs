//! Creation: bootstrap, agree on the settings, share the workspace, and prove that it works.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::capture::Captures;
use super::health::Health;
use super::order::Order;
use super::workspace::{SetUp, Workspace};
use super::{Communicator, Config};
use crate::bootstrap::Bootstrap;
use crate::bootstrap::introduction::{self, Exchange};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::fork::Owned;
use crate::launch::{EarlyTrigger, Program, Status, Wording, Words};
use crate::platform::{Device, Platform};
use crate::select::Router;
use crate::settings::TransportKind;
use crate::transport::release;
use crate::transport::{Transport, check_mapped};
use crate::{ops, settings};

/// Buffers that the application has allocated and mapped.
#[derive(Clone, Copy, Debug)]
pub struct Adopted<'a> {
    /// Every rank's, at this rank's addresses, zeroed before any rank adopts them.
    pub buffers: &'a [u64],
    /// In each; at least [`Config::workspace_bytes`].
    pub bytes: u64,
    /// The multicast address of the same buffers, or 0.
    pub multicast: u64,
}

impl Communicator {
    /// Connects to the other ranks under a name, which holds for this user on this machine.
    pub fn rendezvous(config: &Config, name: &str) -> Result<Self> {
        let timeout = config.check_rank()?;
        ensure!(!name.is_empty(), InvalidArgument, "the rendezvous name is empty");
        let bootstrap =
            Bootstrap::by_name(name, config.rank, config.world_size, timeout).map_err(|cause| {
                match config.check() {
                    // This rank could not tell the others of its bad setting, but that is still the cause.
                    Err(own) if cause.kind() != ErrorKind::Aborted => own,
                    _ => cause,
                }
            })?;
        create(config, bootstrap, None)
    }

    /// Connects to the other ranks through one call of the application's own all-gather, which gets this rank's
    /// bytes and gives every rank's, joined in rank order.
    pub fn exchange(config: &Config, exchange: &mut Exchange) -> Result<Self> {
        config.check_rank()?;
        Self::rendezvous(
            config,
            &introduction::rendezvous(exchange, config.rank, config.world_size)?,
        )
    }

    /// Connects to the other ranks through the application's buffers, and uses those as its workspace.
    ///
    /// # Safety
    /// The buffers are as described, are used for nothing else, and outlive the communicator. After a
    /// fault, that holds until every rank has closed or died.
    pub unsafe fn adopt(config: &Config, adopted: Adopted) -> Result<Self> {
        let (timeout, needed, device) =
            (config.check_rank()?, config.workspace_bytes()?, config.device.device()?);
        ensure!(
            adopted.bytes >= needed,
            InvalidArgument,
            "the buffers have {} bytes, but this configuration needs {needed}",
            adopted.bytes
        );
        let buffers = check_mapped(device, adopted.buffers, config.world_size, needed)?;
        for address in buffers.iter().chain([&adopted.multicast]) {
            ensure!(
                address.is_multiple_of(16),
                InvalidArgument,
                "the buffer at {address:#x} is not aligned to 16 bytes"
            );
        }
        // SAFETY: the caller vouches for the buffers, and a workspace begins with the mailboxes.
        let bootstrap = unsafe { Bootstrap::by_buffers(device, buffers, config.rank, timeout) }?;
        create(config, bootstrap, Some(adopted))
    }
}

/// What must be the same on all ranks.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Settings {
    platform: Platform,
    world_size: u32,
    max_bytes: u64,
    exact: bool,
    transport: TransportKind,
}

/// Making these may wait for the device, so it must be done before any rank launches a kernel.
struct DeviceResources {
    program: &'static Program,
    order: Option<Order>,
    health: Arc<Health>,
}

fn prepare_device(config: &Config, timeout: Duration) -> Result<DeviceResources> {
    let device = config.device.device()?;
    release::flush(device);
    let (program, side) = (Program::on(device)?, device.side_stream()?);
    let wording = Wording { is_anonymous: false, must_match: ops::must_match };
    let status = Status::new(device, &*side, timeout, wording)?;
    Ok(DeviceResources {
        program,
        order: (device.platform() != Platform::Cpu).then(|| Order::new(device)).transpose()?,
        health: Arc::new(Health::new(config.rank, program, status, side)),
    })
}

fn create(
    config: &Config,
    mut bootstrap: Bootstrap,
    adopted: Option<Adopted>,
) -> Result<Communicator> {
    let (&Config { rank, world_size, max_bytes, exact, .. }, timeout) = (config, bootstrap.timeout);
    let chosen = config
        .check()
        .and(settings::enabled())
        .and(settings::multicast())
        .and_then(|_| Ok((config.device.platform()?, config.transport()?)))
        .map(|(platform, transport)| Settings {
            platform,
            world_size,
            max_bytes,
            exact,
            transport,
        });
    bootstrap.agree("agree on their settings", chosen)?;
    if adopted.is_some() {
        bootstrap.move_to_sockets(rank)?;
    }
    let resources = bootstrap.vote("prepare its device", prepare_device(config, timeout))?;
    let device = resources.program.device();
    connect(config, bootstrap, resources, adopted).inspect_err(|_| release::flush(device))
}

fn open_transport(
    bootstrap: Bootstrap,
    device: &'static dyn Device,
    rank: usize,
    adopted: Option<Adopted>,
) -> Result<Transport> {
    let multicast = match adopted {
        Some(Adopted { multicast: 0, .. }) => {
            Err(error!(Unsupported, "the application gave no multicast address"))
        }
        _ => Ok(()),
    };
    let workspace = adopted.map(|adopted| adopted.buffers[rank]);
    Transport::connect(bootstrap, device, rank, workspace, multicast)
}

fn connect(
    config: &Config,
    mut bootstrap: Bootstrap,
    DeviceResources { program, order, health }: DeviceResources,
    adopted: Option<Adopted>,
) -> Result<Communicator> {
    let (&Config { rank, world_size, max_bytes, exact, .. }, timeout) = (config, bootstrap.timeout);
    if bootstrap.passes_descriptors() {
        let liveness = bootstrap.watch_peers(rank, health.on_departure())?;
        health.liveness.get_or_init(|| liveness);
    }
    bootstrap.stops = Some(health.clone());
    let (side, platform) = (&*health.side, program.device().platform());
    let mut transport = open_transport(bootstrap, program.device(), rank as usize, adopted)?;

    // Threads that pretend to have a GPU each share one `Program`.
    let claim = EarlyTrigger::claim(program);
    let has_right = settings::pretends_own_gpu().map(|pretends| pretends || claim.is_some());
    let rights = transport.bootstrap.share("choose when to give the PDL trigger", has_right)?;
    let triggers_early = transport.topology.ranks_per_gpu() == 1 && !rights.contains(&false);

    let words = Words { program, side };
    let set_up = SetUp { config, transport: &mut transport, words, status: &health.status };
    let Workspace { region: workspace, layout, mut model, multicast_unit } = set_up.run(adopted)?;

    let multicast = multicast_unit.and_then(|unit| match adopted {
        Some(adopted) => Ok((adopted.multicast, None)),
        None => transport
            .map_multicast(&workspace, unit)
            .map(|mapping| (mapping.address(), Some(mapping))),
    });
    let (multicast, multicast_mapping) = multicast.unwrap_or_else(|cause| {
        model.do_without_multicast(&cause);
        (0, None)
    });
    let inboxes: Vec<_> = workspace.pieces.iter().map(|&piece| layout.inbox(piece)).collect();
    health.set_workspaces(&inboxes);
    health.has_multicast.store(multicast != 0, Relaxed);
    let mut communicator = Communicator {
        rank,
        exact,
        max_bytes,
        layout,
        program,
        inboxes,
        ranks_per_gpu: transport.topology.ranks_per_gpu(),
        triggers_early,
        _early_trigger: claim.filter(|_| triggers_early),
        group_max_blocks: transport.topology.max_blocks(),
        multicast,
        router: Router::new(model),
        is_closed: false,
        regions: Owned::new(RwLock::default()),
        captures: Owned::new(Captures::default()),
        multicast_mapping: Owned::new(multicast_mapping),
        workspace: Owned::new(workspace),
        order: Owned::new(order),
        health: Owned::new(health),
        transport: Owned::new(Mutex::new(transport)),
    };
    communicator.self_test(timeout)?;
    let model = communicator.model();
    log::info!(
        "rank {rank} of {world_size} is ready on {platform}: link {}, workspace {} bytes, multimem: {}",
        model.costs.link.name(),
        layout.bytes,
        if model.abilities.multicast { "yes" } else { &model.why_no_multicast }
    );
    Ok(communicator)
}
