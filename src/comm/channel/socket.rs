//! Local sockets that carry whole packets and descriptors, between processes of one user.
//!
//! Their names are abstract: no file is made, none is left by a killed job, and no network is involved.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::{PARCEL_BYTES, Parcel};
use crate::error::{Attempt, Result, ensure};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub struct Socket(OwnedFd);

/// Any text makes a name, since only its digest is used.
pub fn address(name: &str) -> SocketAddrUnix {
    let (user, digest) =
        (rustix::process::geteuid().as_raw(), sha1_smol::Sha1::from(name).digest());
    SocketAddrUnix::new_abstract_name(format!("r4d/{user}/{digest}").as_bytes())
        .expect("it is short")
}

impl Socket {
    fn new() -> Result<Self> {
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
            .map(Self)
            .attempting("make a local socket")
    }

    /// `None` if the name is taken.
    pub fn listen(address: &SocketAddrUnix) -> Result<Option<Self>> {
        let socket = Self::new()?;
        match net::bind(&socket.0, address).and_then(|()| net::listen(&socket.0, 64)) {
            Err(Errno::ADDRINUSE) => Ok(None),
            done => done.map(|()| Some(socket)).attempting("listen on a local socket"),
        }
    }

    /// `None` if nobody listens yet.
    pub fn connect(address: &SocketAddrUnix) -> Result<Option<Self>> {
        let socket = Self::new()?;
        match net::connect(&socket.0, address) {
            Err(Errno::CONNREFUSED | Errno::AGAIN) => return Ok(None),
            done => done.attempting("connect to a local socket")?,
        }
        ensure!(
            socket.is_same_user()?,
            System,
            "another user's process holds this rendezvous; choose another name"
        );
        Ok(Some(socket))
    }

    /// `None` if nobody of this user is calling.
    pub fn accept(&self) -> Result<Option<Self>> {
        let socket = match net::accept_with(&self.0, FLAGS) {
            Err(Errno::AGAIN | Errno::CONNABORTED) => return Ok(None),
            accepted => Self(accepted.attempting("accept a rank")?),
        };
        Ok(socket.is_same_user()?.then_some(socket))
    }

    fn is_same_user(&self) -> Result<bool> {
        let peer = net::sockopt::socket_peercred(&self.0).attempting("identify a peer")?;
        Ok(peer.uid == rustix::process::geteuid())
    }

    /// A peer that has left is no error here. It shows when we next receive.
    pub fn send(&self, bytes: &[u8], descriptor: Option<BorrowedFd>) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut extras = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            extras.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        match net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut extras, SendFlags::NOSIGNAL) {
            Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
            sent => sent.map(drop).attempting("send to a rank"),
        }
    }

    /// Follows `ready`. `None` if the peer has left.
    pub fn receive(&self) -> Result<Option<Parcel>> {
        let (mut bytes, mut space) =
            (vec![0; 2 * PARCEL_BYTES], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut extras = RecvAncillaryBuffer::new(&mut space);
        let length = loop {
            match net::recvmsg(
                &self.0,
                &mut [IoSliceMut::new(&mut bytes)],
                &mut extras,
                RecvFlags::CMSG_CLOEXEC,
            ) {
                // The peer left a packet of ours unread. That is said once, ahead of its last words.
                Err(Errno::CONNRESET) => {}
                received => break received.attempting("receive from a rank")?.bytes,
            }
        };
        bytes.truncate(length);
        let descriptor = extras.drain().find_map(|extra| match extra {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Ok((length > 0).then_some(Parcel { bytes, descriptor }))
    }
}

/// The index of a socket that has something to receive or accept; `None` at the deadline.
pub fn ready<'a>(
    sockets: impl IntoIterator<Item = &'a Socket>,
    deadline: Instant,
) -> Result<Option<usize>> {
    let mut polled: Vec<_> = sockets
        .into_iter()
        .map(|socket| PollFd::from_borrowed_fd(socket.0.as_fd(), PollFlags::IN))
        .collect();
    let poll = || {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
        rustix::event::poll(&mut polled, left.as_ref())
    };
    rustix::io::retry_on_intr(poll).attempting("wait for the other ranks")?;
    Ok(polled.iter().position(|socket| !socket.revents().is_empty()))
}
