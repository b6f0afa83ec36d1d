//! A channel over local sockets, with rank 0 as the hub. The hub alone decides that a round has
//! failed, and tells everyone, so all ranks get the same error.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use serde::{Deserialize, Serialize};

use super::socket::{self, Socket};
use super::{Channel, Parcel, Wait, check_release, decode, encode, timed_out};
use crate::error::{Attempt, Error, ErrorKind, Result, ensure, error};
use crate::identity::this_build;
use crate::interrupt::POLL_INTERVAL;

/// How long a spoke waits for the hub's verdict, and the hub for ranks that should hear of a failure.
const GRACE: Duration = Duration::from_secs(1);

/// The first two stay as they are in every release, so that any two can tell that they differ.
#[derive(Serialize, Deserialize)]
enum Packet {
    Join {
        release: String,
        rank: u32,
        world: u32,
    },
    Failed(Error),
    Parcel(Vec<u8>),
    /// A spoke's deadline has come.
    Expired,
}

fn receive(socket: &Socket, rank: usize) -> Result<(Packet, Option<OwnedFd>)> {
    let parcel =
        socket.receive()?.ok_or_else(|| error!(PeerFailed, "rank {rank} has left the group"))?;
    Ok((decode(&parcel.bytes)?.0, parcel.descriptor))
}

fn tell_all<'a>(sockets: impl IntoIterator<Item = &'a Socket>, failure: &Error) {
    let failure = match failure.kind() {
        ErrorKind::Aborted => error!(PeerFailed, "rank 0 aborted, or was interrupted"),
        _ => failure.clone(),
    };
    for socket in sockets {
        let _ = socket.send(&encode(&Packet::Failed(failure.clone())), None);
    }
}

/// The index of a socket that has something to receive or accept; `None` at `deadline`. If
/// `needs_all`, the departure of any rank is an error.
fn ready<'a>(
    sockets: impl IntoIterator<Item = &'a Socket> + Clone,
    deadline: Instant,
    wait: &Wait,
    needs_all: bool,
) -> Result<Option<usize>> {
    loop {
        wait.check_own()?;
        let all_present = if needs_all { wait.check_peers() } else { Ok(()) };
        let until = deadline.min(Instant::now() + POLL_INTERVAL);
        let polled = sockets.clone().into_iter().map(|socket| (socket, PollFlags::IN));
        if let Some(index) = socket::poll(polled, Some(until))? {
            return Ok(Some(index));
        }
        all_present?;
        if until == deadline {
            return Ok(None);
        }
    }
}

pub enum Star {
    /// The sockets of ranks 1 and up.
    Hub(Vec<Socket>),
    Spoke {
        hub: Socket,
        world: usize,
    },
}

impl Star {
    pub fn join(name: &str, rank: u32, world: u32, wait: &Wait) -> Result<Self> {
        let address = socket::address(name);
        let hub = loop {
            if rank == 0
                && let Some(listener) = Socket::listen(&address)?
            {
                return Ok(Self::Hub(gather_spokes(&listener, world, wait)?));
            }
            // A second rank 0 comes here too, so that all hear of it.
            if let Some(hub) = Socket::connect(&address)? {
                break hub;
            }
            wait.check_own()?;
            ensure!(Instant::now() < wait.deadline, Timeout, "{}", timed_out(0..1));
            thread::sleep(Duration::from_millis(2));
        };
        hub.send(&encode(&Packet::Join { release: this_build().into(), rank, world }), None)?;
        let welcome = hear(&hub, wait, true);
        // A live hub refuses a second rank 0 and says why. This one is stuck, or no rank at all.
        let is_refused = welcome.as_ref().is_err_and(|cause| cause.kind() != ErrorKind::Timeout);
        ensure!(
            rank > 0 || is_refused,
            Timeout,
            "another process already holds this rendezvous; end it, or choose another name"
        );
        welcome?;
        Ok(Self::Spoke { hub, world: world as usize })
    }
}

fn gather_spokes(listener: &Socket, world: u32, wait: &Wait) -> Result<Vec<Socket>> {
    let mut deadline = wait.deadline;
    // Each caller, with its rank once it has given one.
    let mut callers: Vec<(Socket, Option<u32>)> = Vec::new();
    let mut failure = None;
    while callers.iter().filter(|caller| caller.1.is_some()).count() < world as usize - 1 {
        let found =
            ready(callers.iter().map(|caller| &caller.0).chain([listener]), deadline, wait, true)?;
        let has_come = |rank: &usize| callers.iter().any(|caller| caller.1 == Some(*rank as u32));
        let expired = timed_out((1..world as usize).filter(|rank| !has_come(rank)));
        let problem = match found {
            Some(index) if index == callers.len() => {
                let caller = listener.accept().inspect_err(|failure| {
                    tell_all(callers.iter().map(|caller| &caller.0), failure)
                })?;
                callers.extend(caller.map(|socket| (socket, None)));
                continue;
            }
            Some(index) => match (
                callers[index].1,
                receive(&callers[index].0, callers[index].1.unwrap_or(0) as usize),
            ) {
                (None, Ok((Packet::Join { release, rank, world: theirs }, _))) => {
                    let is_twin = rank == 0 || has_come(&(rank as usize));
                    callers[index].1 = Some(rank);
                    match check_join(&release, rank, theirs, world, is_twin) {
                        Ok(()) => continue,
                        Err(problem) => problem,
                    }
                }
                // It is no rank, so it is no reason to fail.
                (None, _) => {
                    callers.remove(index);
                    continue;
                }
                (Some(_), heard) => {
                    failure.get_or_insert(heard.err().unwrap_or(expired));
                    break;
                }
            },
            None => {
                failure.get_or_insert(expired);
                break;
            }
        };
        failure.get_or_insert(problem);
        deadline = deadline.min(Instant::now() + GRACE);
    }
    if let Some(failure) = failure {
        tell_all(callers.iter().map(|caller| &caller.0), &failure);
        return Err(failure);
    }
    callers.retain(|caller| caller.1.is_some());
    callers.sort_by_key(|caller| caller.1);
    callers
        .into_iter()
        .map(|(socket, _)| socket.send(&encode(&Packet::Parcel(Vec::new())), None).map(|()| socket))
        .collect()
}

fn check_join(release: &str, rank: u32, their_world: u32, world: u32, is_twin: bool) -> Result<()> {
    check_release(rank, release)?;
    ensure!(
        their_world == world && rank < world,
        Mismatch,
        "rank {rank} has world_size {their_world}, and rank 0 has {world}"
    );
    ensure!(
        !is_twin,
        Mismatch,
        "two callers are rank {rank}; give each its own rank, and each group its own rendezvous"
    );
    Ok(())
}

/// A spoke's next parcel. The hub sends the first of a round to every spoke before it sends the next
/// to any. So only until the first has come does a departure show that the round has failed.
fn hear(hub: &Socket, wait: &Wait, is_first: bool) -> Result<Parcel> {
    if ready([hub], wait.deadline, wait, is_first)?.is_none() {
        hub.send(&encode(&Packet::Expired), None)?;
        ready([hub], Instant::now() + GRACE, wait, is_first)?.ok_or_else(|| timed_out(0..1))?;
    }
    match receive(hub, 0)? {
        (Packet::Parcel(bytes), descriptor) => Ok(Parcel { bytes, descriptor }),
        (Packet::Failed(failure), _) => Err(failure),
        _ => Err(error!(Mismatch, "rank 0 does not follow this release's protocol")),
    }
}

fn collect(spokes: &[Socket], own: Parcel, wait: &Wait) -> Result<Vec<Parcel>> {
    let mut parcels: Vec<_> = [Some(own)].into_iter().chain(spokes.iter().map(|_| None)).collect();
    while parcels.iter().any(Option::is_none) {
        let expired = timed_out((0..parcels.len()).filter(|&rank| parcels[rank].is_none()));
        let rank = 1 + ready(spokes, wait.deadline, wait, true)?.ok_or_else(|| expired.clone())?;
        match receive(&spokes[rank - 1], rank)? {
            (Packet::Parcel(bytes), descriptor) => {
                parcels[rank] = Some(Parcel { bytes, descriptor })
            }
            // It came just as its last round succeeded.
            _ if parcels[rank].is_none() => {}
            _ => return Err(expired),
        }
    }
    Ok(parcels.into_iter().flatten().collect())
}

/// The hub's part in a round.
fn relay(
    spokes: &[Socket],
    bytes: &[u8],
    descriptor: Option<BorrowedFd>,
    wait: &Wait,
) -> Result<Vec<Parcel>> {
    let copy = descriptor.map(|fd| fd.try_clone_to_owned()).transpose();
    let descriptor = copy.attempting("copy a descriptor on rank 0")?;
    let parcels = collect(spokes, Parcel { bytes: bytes.into(), descriptor }, wait)?;
    for parcel in &parcels {
        let (packet, descriptor) = (
            encode(&Packet::Parcel(parcel.bytes.clone())),
            parcel.descriptor.as_ref().map(AsFd::as_fd),
        );
        spokes.iter().try_for_each(|spoke| spoke.send(&packet, descriptor))?;
    }
    Ok(parcels)
}

impl Channel for Star {
    fn passes_descriptors(&self) -> bool {
        true
    }

    fn all_gather(
        &mut self,
        bytes: &[u8],
        descriptor: Option<BorrowedFd>,
        wait: &Wait,
    ) -> Result<Vec<Parcel>> {
        match self {
            Self::Spoke { hub, world } => {
                hub.send(&encode(&Packet::Parcel(bytes.into())), descriptor)?;
                (0..*world).map(|index| hear(hub, wait, index == 0)).collect()
            }
            Self::Hub(spokes) => relay(spokes, bytes, descriptor, wait)
                .inspect_err(|failure| tell_all(&*spokes, failure)),
        }
    }
}
