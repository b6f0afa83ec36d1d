//! Creation: meet, agree, share the workspace, and prove that it works.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::channel::introduction::{self, Exchange};
use super::channel::liveness::Liveness;
use super::channel::{Channel, Wait, mapped::Mapped, socket::Socket, star::Star};
use super::health::Health;
use super::meeting::Meeting;
use super::order::Order;
use super::release::{self, UsedBy};
use super::sharing::{Peers, Region, Seat};
use super::{Communicator, Config, Layout};
use crate::dtype::Dtype;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::fork::Owned;
use crate::launch::{Array, Program, Watcher};
use crate::platform::{Device, Link, Memory, Platform, SideStream, Uuid};
use crate::select::{Setting, Tuning};
use crate::{identity, settings};

/// Buffers that the host has allocated and mapped.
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
    /// Meets the other ranks under a name, which holds for this user on this machine.
    pub fn rendezvous(config: &Config, name: &str) -> Result<Self> {
        let timeout = config.check_seat()?;
        ensure!(!name.is_empty(), InvalidArgument, "the rendezvous name is empty");
        let star = join(config, name, timeout).map_err(|cause| match config.check() {
            // It could not tell the others of its bad setting, but that is still what to mend.
            Err(own) if cause.kind() != ErrorKind::Aborted => own,
            _ => cause,
        })?;
        create(config, star, timeout, None)
    }

    /// Meets the other ranks through one call of the host's own all-gather, which gets this rank's
    /// bytes and gives every rank's, joined in rank order.
    pub fn exchange(config: &Config, exchange: &mut Exchange) -> Result<Self> {
        config.check_seat()?;
        Self::rendezvous(
            config,
            &introduction::rendezvous(exchange, config.rank, config.world_size)?,
        )
    }

    /// Meets the other ranks through the host's buffers, and uses those as its workspace.
    ///
    /// # Safety
    /// The buffers are as described, are used for nothing else, and outlive the communicator.
    pub unsafe fn adopt(config: &Config, adopted: Adopted) -> Result<Self> {
        let (timeout, needed, device) =
            (config.check_seat()?, config.workspace_bytes()?, config.device.device()?);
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
        // SAFETY: the caller vouches for the buffers, and a workspace begins with the mailbox.
        let channel = unsafe { Mapped::new(device, buffers, config.rank as usize) }?;
        create(config, Box::new(channel), timeout, Some(adopted))
    }
}

fn join(config: &Config, name: &str, timeout: Duration) -> Result<Box<dyn Channel>> {
    let star = Star::join(name, config.rank, config.world_size, &Wait::new(timeout, None));
    Ok(Box::new(star.map_err(|cause| cause.within("the ranks could not meet"))?))
}

/// Ranks that met through adopted buffers go on over sockets, if they can all reach each other's.
/// Only a socket shows that a peer has died.
fn move_to_sockets(config: &Config, meeting: &mut Meeting) -> Result<()> {
    let secret = || Ok([identity::random()?, identity::random()?]);
    let mine = secret().map(|secret| (identity::this_machine().ok(), secret));
    let all = meeting.share("identify its machine", mine)?;
    let (machine, secret) = &all[0];
    if machine.is_some() && all.iter().all(|(theirs, _)| theirs == machine) {
        let star = join(config, &format!("{secret:x?}"), meeting.timeout)?;
        *meeting = Meeting::new(star, meeting.timeout);
    }
    Ok(())
}

/// From here on, each rank hears when another leaves.
fn watch_peers(meeting: &mut Meeting, health: &Health, rank: u32) -> Result<()> {
    let step = "share a socket with its peers";
    let pair = Socket::pair();
    let shared = pair.as_ref().ok().map(|(_, shared)| shared.as_fd());
    let all = meeting.pass(step, pair.as_ref().map(drop).map_err(Error::clone), shared)?;
    let ends = all.into_iter().map(|((), end)| end);
    let liveness = Liveness::start(pair?.0, ends, rank as usize, health.watcher.clone());
    let liveness = meeting.vote("watch its peers", liveness)?;
    health.liveness.get_or_init(|| liveness);
    Ok(())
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
        Array::of("a rank's buffer", address, bytes, Dtype::U8)?;
        if let Some(twin) =
            buffers[..rank].iter().position(|other| other.abs_diff(address) < bytes.max(1))
        {
            return Err(error!(
                Unsupported,
                "the buffers of ranks {twin} and {rank} overlap, as in a group that spans machines"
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

/// What must be alike on all ranks.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Settings {
    platform: Platform,
    world_size: u32,
    max_bytes: u64,
    exact: bool,
}

#[derive(Serialize, Deserialize)]
struct Abilities {
    seat: Seat,
    uuid: Uuid,
    by_descriptor: bool,
    multicast: Result<()>,
}

/// All that may wait for the device, and so must be done before any rank launches a kernel.
struct Equipment {
    program: &'static Program,
    order: Option<Order>,
    health: Arc<Health>,
}

fn equip(config: &Config, timeout: Duration) -> Result<Equipment> {
    let device = config.device.device()?;
    release::flush(device);
    let (program, watcher) = (Program::on(device)?, Watcher::new(device, timeout, false)?);
    Ok(Equipment {
        program,
        order: (device.platform() != Platform::Host).then(|| Order::new(device)).transpose()?,
        health: Arc::new(Health::new(config.rank, watcher, device.side_stream()?)),
    })
}

fn abilities(device: &dyn Device, rank: u32, adopted: Option<Adopted>) -> Result<Abilities> {
    ensure!(
        adopted.is_none_or(|adopted| device.is_coherent(adopted.buffers[rank as usize])),
        Unsupported,
        "its buffer is not coherent while kernels run; allocate it uncached or fine-grained"
    );
    let multicast = device.multicast_usable().and_then(|()| match adopted {
        Some(Adopted { multicast: 0, .. }) => {
            Err(error!(Unsupported, "the host gave no multicast address"))
        }
        _ => Ok(()),
    });
    Ok(Abilities {
        seat: Seat { process: identity::this_process()?, device_id: device.id() },
        uuid: device.uuid()?,
        by_descriptor: device.shares_by_descriptor(),
        multicast: multicast.map_err(Error::clipped),
    })
}

fn create(
    config: &Config,
    channel: Box<dyn Channel>,
    timeout: Duration,
    adopted: Option<Adopted>,
) -> Result<Communicator> {
    let mut meeting = Meeting::new(channel, timeout);
    let &Config { world_size, max_bytes, exact, .. } = config;
    let chosen = config
        .check()
        .and(settings::enabled())
        .and_then(|_| config.device.platform())
        .map(|platform| Settings { platform, world_size, max_bytes, exact });
    meeting.agree("agree on their settings", chosen)?;
    if adopted.is_some() {
        move_to_sockets(config, &mut meeting)?;
    }
    let equipment = meeting.vote("prepare its device", equip(config, timeout))?;
    let device = equipment.program.device();
    connect(config, meeting, equipment, adopted).inspect_err(|_| release::flush(device))
}

fn connect(
    config: &Config,
    mut meeting: Meeting,
    Equipment { program, order, health }: Equipment,
    adopted: Option<Adopted>,
) -> Result<Communicator> {
    let (&Config { rank, world_size, max_bytes, exact, .. }, timeout) = (config, meeting.timeout);
    if meeting.passes_descriptors() {
        watch_peers(&mut meeting, &health, rank)?;
    }
    meeting.health = Some(health.clone());
    let side = &*health.side;
    let (device, platform) = (program.device(), program.device().platform());
    let everyone = meeting.share("describe its device", abilities(device, rank, adopted))?;

    let worst_link = everyone
        .iter()
        .try_fold(Link::Shared, |worst, peer| Ok(worst.max(device.link_to(peer.uuid)?)));
    let link =
        meeting.share("reach its peers", worst_link)?.into_iter().max().expect("there is a rank");
    let tuning = config.tuning.clone().unwrap_or_else(settings::tuning);
    let tuning = Tuning::new(link, world_size.into(), &tuning);
    let summary = tuning.as_ref().map(Tuning::summary).map_err(Error::clone);
    let (costs, _) = meeting.agree("agree on the cost model", summary)?;
    let tuning = tuning?;

    let by_descriptor =
        meeting.passes_descriptors() && everyone.iter().all(|peer| peer.by_descriptor);
    let seats = everyone.iter().map(|peer| peer.seat).collect();
    let mut peers = Peers::new(meeting, device, rank as usize, seats, by_descriptor);
    let layout = Layout::new(platform, world_size.into(), max_bytes);
    let (workspace, descriptor) = match adopted {
        Some(adopted) => {
            // SAFETY: it lies in this rank's buffer, where no peer writes before the next step.
            let cleared = unsafe {
                side.zero(
                    adopted.buffers[peers.rank] + Layout::PROBE,
                    layout.scratch - Layout::PROBE,
                )
            };
            (peers.adopt(cleared.map(|()| adopted.buffers), layout.bytes)?, None)
        }
        None => peers.allocate("allocate its workspace", Ok(layout.bytes), UsedBy::R4d)?,
    };
    probe(&mut peers, side, &workspace)?;

    let multicast = multicast_possible(&everyone).and_then(|()| match adopted {
        Some(adopted) => Ok((adopted.multicast, None)),
        None => map_multicast(&mut peers, descriptor, layout.bytes)
            .map(|mapping| (mapping.address(), Some(mapping))),
    });
    let multimem = multicast.as_ref().map(drop).map_err(ToString::to_string);
    let (multicast, multicast_mapping) = multicast.unwrap_or((0, None));
    let sharers =
        |one: &Abilities| everyone.iter().filter(|peer| peer.uuid == one.uuid).count() as u32;
    let inboxes: Vec<_> = workspace.pieces.iter().map(|&piece| layout.inbox(piece)).collect();
    health.set_workspaces(&inboxes);
    let mut communicator = Communicator {
        rank,
        exact,
        max_bytes,
        layout,
        program,
        inboxes,
        sharers: everyone.iter().map(sharers).max().expect("there is a rank"),
        multicast,
        setting: Setting::new(tuning, layout.stage_bytes, multimem),
        choices: Default::default(),
        is_closed: false,
        regions: Owned::new(RwLock::default()),
        multicast_mapping: Owned::new(multicast_mapping),
        workspace: Owned::new(workspace),
        order: Owned::new(order),
        health: Owned::new(health),
        peers: Owned::new(Mutex::new(peers)),
    };
    communicator.check_known_answers(timeout)?;
    let multimem = communicator.setting.multimem.as_ref().err().map_or("yes", String::as_str);
    log::info!(
        "rank {rank} of {world_size} is ready on {platform}: link {}, workspace {} bytes, multimem: {multimem}",
        costs.link.name(),
        layout.bytes
    );
    Ok(communicator)
}

/// Some systems claim peer access and then lose the writes. So each rank writes a word to every
/// rank, and then reads every rank's words.
fn probe(peers: &mut Peers, side: &dyn SideStream, workspace: &Region) -> Result<()> {
    let word = |from: usize, to: usize| 0x5eed_0000_5eed_0000 | (from as u64) << 32 | to as u64;
    let places = || workspace.pieces.iter().map(|piece| piece + Layout::PROBE).enumerate();
    let me = peers.rank;
    // SAFETY: the words lie in the workspaces.
    let write =
        |(to, place)| unsafe { side.write(place + 8 * me as u64, &word(me, to).to_ne_bytes()) };
    peers.meeting.vote(
        "write to its peers",
        places().try_for_each(write).map_err(Error::into_unsupported),
    )?;

    let read = |(to, place)| {
        let mut words = vec![0u64; workspace.pieces.len()];
        // SAFETY: likewise.
        unsafe { side.read(place, bytemuck::cast_slice_mut(&mut words)) }?;
        match (0..words.len()).find(|&from| words[from] != word(from, to)) {
            None => Ok(()),
            Some(from) => Err(error!(
                Unsupported,
                "it does not see what rank {from} wrote to rank {to}; on PCIe, check the IOMMU and ACS"
            )),
        }
    };
    peers
        .meeting
        .vote("confirm peer access", places().try_for_each(read).map_err(Error::into_unsupported))
}

fn multicast_possible(everyone: &[Abilities]) -> Result<()> {
    everyone.iter().try_for_each(|peer| peer.multicast.clone())?;
    ensure!(everyone.len() > 1, Unsupported, "one rank has no use for multicast");
    for (rank, peer) in everyone.iter().enumerate() {
        let shares = everyone[..rank].iter().any(|other| other.uuid == peer.uuid);
        ensure!(!shares, Unsupported, "multicast needs a GPU for each rank");
    }
    Ok(())
}

/// Binding blocks until every device has joined, so no rank binds before all have said that they did.
fn map_multicast(
    peers: &mut Peers,
    workspace: Option<OwnedFd>,
    bytes: u64,
) -> Result<Box<dyn Memory>> {
    let workspace = workspace
        .ok_or_else(|| error!(Unsupported, "multicast needs the driver's virtual-memory calls"))?;
    let (device, world) = (peers.device, peers.seats.len() as u32);
    let made = (peers.rank == 0).then(|| device.create_multicast(world, bytes)).transpose();
    let descriptor = made.as_ref().ok().and_then(Option::as_ref).map(AsFd::as_fd);
    let mut passed = peers.meeting.pass(
        "create a multicast object",
        made.as_ref().map(drop).map_err(Error::clone),
        descriptor,
    )?;
    let object =
        passed.swap_remove(0).1.ok_or_else(|| error!(System, "its descriptor did not arrive"));
    let team = peers.meeting.vote(
        "join the multicast object",
        object.and_then(|object| device.join_multicast(object.as_fd())),
    )?;
    peers.meeting.vote("bind its workspace for multicast", team.bind(workspace.as_fd(), bytes))
}
