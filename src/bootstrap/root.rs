//! A connection over local sockets, with rank 0 as the bootstrap root. Every other rank talks only to
//! the root. The root alone decides that a round has failed, and tells every peer, so all ranks get
//! the same error.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use serde::{Deserialize, Serialize};

use super::connection::{Connection, Message, Wait, check_peer_build, decode, encode, timed_out};
use super::socket::{self, Socket};
use crate::error::{Attempt, Error, ErrorKind, Result, ensure, error};
use crate::identity::this_build;
use crate::interrupt::POLL_INTERVAL;

/// How long a peer waits for the root's answer, and the root for ranks that should hear of a failure.
const GRACE: Duration = Duration::from_secs(1);

/// The first two variants stay as they are in every release, so that any two releases can tell that
/// they differ.
#[derive(Serialize, Deserialize)]
enum Packet {
    Join {
        build: String,
        rank: u32,
        world: u32,
    },
    Failed(Error),
    Message(Vec<u8>),
    /// A peer's deadline has come.
    DeadlineReached,
}

fn receive(socket: &Socket, rank: usize) -> Result<(Packet, Option<OwnedFd>)> {
    let message =
        socket.receive()?.ok_or_else(|| error!(PeerFailed, "rank {rank} has left the group"))?;
    Ok((decode(&message.bytes)?.0, message.descriptor))
}

fn send_failure<'a>(sockets: impl IntoIterator<Item = &'a Socket>, failure: &Error) {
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

pub enum Sockets {
    /// The sockets of ranks 1 and up.
    Root(Vec<Socket>),
    Peer {
        root: Socket,
        world: usize,
    },
}

impl Sockets {
    pub fn join(name: &str, rank: u32, world: u32, wait: &Wait) -> Result<Self> {
        let address = socket::address(name);
        let root = loop {
            if rank == 0
                && let Some(listener) = Socket::listen(&address)?
            {
                return Ok(Self::Root(accept_peers(&listener, world, wait)?));
            }
            // A second rank 0 comes here too, so that all hear of it.
            if let Some(root) = Socket::connect(&address)? {
                break root;
            }
            wait.check_own()?;
            ensure!(Instant::now() < wait.deadline, Timeout, "{}", timed_out(0..1));
            thread::sleep(Duration::from_millis(2));
        };
        root.send(&encode(&Packet::Join { build: this_build().into(), rank, world }), None)?;
        let welcome = receive_from_root(&root, wait, true);
        // A live root refuses a second rank 0 and says why. A root that gives no answer is stuck, or is
        // no rank at all.
        let is_refused = welcome.as_ref().is_err_and(|cause| cause.kind() != ErrorKind::Timeout);
        ensure!(
            rank > 0 || is_refused,
            Timeout,
            "another process already holds this rendezvous; end it, or choose another name"
        );
        welcome?;
        Ok(Self::Peer { root, world: world as usize })
    }
}

fn accept_peers(listener: &Socket, world: u32, wait: &Wait) -> Result<Vec<Socket>> {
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
                    send_failure(callers.iter().map(|caller| &caller.0), failure)
                })?;
                callers.extend(caller.map(|socket| (socket, None)));
                continue;
            }
            Some(index) => match (
                callers[index].1,
                receive(&callers[index].0, callers[index].1.unwrap_or(0) as usize),
            ) {
                (None, Ok((Packet::Join { build, rank, world: theirs }, _))) => {
                    let is_duplicate = rank == 0 || has_come(&(rank as usize));
                    callers[index].1 = Some(rank);
                    match check_join(&build, rank, theirs, world, is_duplicate) {
                        Ok(()) => continue,
                        Err(problem) => problem,
                    }
                }
                // A caller that is no rank is no reason to fail.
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
        send_failure(callers.iter().map(|caller| &caller.0), &failure);
        return Err(failure);
    }
    callers.retain(|caller| caller.1.is_some());
    callers.sort_by_key(|caller| caller.1);
    callers
        .into_iter()
        .map(|(socket, _)| {
            socket.send(&encode(&Packet::Message(Vec::new())), None).map(|()| socket)
        })
        .collect()
}

fn check_join(
    build: &str,
    rank: u32,
    their_world: u32,
    world: u32,
    is_duplicate: bool,
) -> Result<()> {
    check_peer_build(rank, build)?;
    ensure!(
        their_world == world && rank < world,
        Mismatch,
        "rank {rank} has world_size {their_world}, and rank 0 has {world}"
    );
    ensure!(
        !is_duplicate,
        Mismatch,
        "two callers are rank {rank}; give each its own rank, and each group its own rendezvous"
    );
    Ok(())
}

/// A peer's next message. The root sends the first of a round to every peer before it sends the next
/// to any. So only until the first has come does a departure show that the round has failed.
fn receive_from_root(root: &Socket, wait: &Wait, is_first: bool) -> Result<Message> {
    if ready([root], wait.deadline, wait, is_first)?.is_none() {
        root.send(&encode(&Packet::DeadlineReached), None)?;
        ready([root], Instant::now() + GRACE, wait, is_first)?.ok_or_else(|| timed_out(0..1))?;
    }
    match receive(root, 0)? {
        (Packet::Message(bytes), descriptor) => Ok(Message { bytes, descriptor }),
        (Packet::Failed(failure), _) => Err(failure),
        _ => Err(error!(Mismatch, "rank 0 does not follow this release's protocol")),
    }
}

fn collect(peers: &[Socket], own: Message, wait: &Wait) -> Result<Vec<Message>> {
    let mut messages: Vec<_> = [Some(own)].into_iter().chain(peers.iter().map(|_| None)).collect();
    while messages.iter().any(Option::is_none) {
        let expired = timed_out((0..messages.len()).filter(|&rank| messages[rank].is_none()));
        let rank = 1 + ready(peers, wait.deadline, wait, true)?.ok_or_else(|| expired.clone())?;
        match receive(&peers[rank - 1], rank)? {
            (Packet::Message(bytes), descriptor) => {
                messages[rank] = Some(Message { bytes, descriptor })
            }
            // The peer's deadline came just as its previous round succeeded.
            _ if messages[rank].is_none() => {}
            _ => return Err(expired),
        }
    }
    Ok(messages.into_iter().flatten().collect())
}

/// The root's part in a round.
fn relay(
    peers: &[Socket],
    bytes: &[u8],
    descriptor: Option<BorrowedFd>,
    wait: &Wait,
) -> Result<Vec<Message>> {
    let copy = descriptor.map(|fd| fd.try_clone_to_owned()).transpose();
    let descriptor = copy.attempting("copy a descriptor on rank 0")?;
    let messages = collect(peers, Message { bytes: bytes.into(), descriptor }, wait)?;
    for message in &messages {
        let (packet, descriptor) = (
            encode(&Packet::Message(message.bytes.clone())),
            message.descriptor.as_ref().map(AsFd::as_fd),
        );
        peers.iter().try_for_each(|peer| peer.send(&packet, descriptor))?;
    }
    Ok(messages)
}

impl Connection for Sockets {
    fn passes_descriptors(&self) -> bool {
        true
    }

    fn all_gather(
        &mut self,
        bytes: &[u8],
        descriptor: Option<BorrowedFd>,
        wait: &Wait,
    ) -> Result<Vec<Message>> {
        match self {
            Self::Peer { root, world } => {
                root.send(&encode(&Packet::Message(bytes.into())), descriptor)?;
                (0..*world).map(|index| receive_from_root(root, wait, index == 0)).collect()
            }
            Self::Root(peers) => relay(peers, bytes, descriptor, wait)
                .inspect_err(|failure| send_failure(&*peers, failure)),
        }
    }
}
