//! Local sockets that carry whole packets and descriptors, between processes of one user.
//!
//! Their names are abstract: no file is made, none is left by a killed job, and no network is involved.

use std::convert::Infallible;
use std::fs;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType,
};

use super::connection::{MESSAGE_BYTES, Message};
use crate::error::{Attempt, Result, ensure};
use crate::fork::PrivateFd;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub struct Socket(PrivateFd);

/// Any text makes a name, since only its digest is used.
pub fn address(name: &str) -> SocketAddrUnix {
    let (user, digest) =
        (rustix::process::geteuid().as_raw(), sha1_smol::Sha1::from(name).digest());
    SocketAddrUnix::new_abstract_name(format!("r4d/{user}/{digest}").as_bytes())
        .expect("it is short")
}

impl Socket {
    fn new() -> Result<Self> {
        PrivateFd::open(|| {
            net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
        })
        .map(Self)
        .attempting("make a local socket")
    }

    /// Two connected ends: one to keep, and one to pass on.
    pub fn pair() -> Result<(Self, OwnedFd)> {
        let mut other = None;
        let kept = PrivateFd::open(|| {
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).map(|ends| {
                other = Some(ends.1);
                ends.0
            })
        });
        Ok((Self(kept.attempting("make a local socket")?), other.expect("the pair was made")))
    }

    /// An end that a peer has passed on.
    pub fn adopt(descriptor: OwnedFd) -> Self {
        let Ok(descriptor) = PrivateFd::open(|| Ok::<_, Infallible>(descriptor));
        Self(descriptor)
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
        let socket = match PrivateFd::open(|| net::accept_with(&self.0, FLAGS)) {
            Err(Errno::AGAIN | Errno::CONNABORTED) => return Ok(None),
            accepted => Self(accepted.attempting("accept a rank")?),
        };
        Ok(socket.is_same_user()?.then_some(socket))
    }

    /// rustix's call for this fails on the process id 0, which a peer in another PID namespace has.
    fn is_same_user(&self) -> Result<bool> {
        let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: 0 };
        let (socket, mut length) = (self.0.as_fd().as_raw_fd(), size_of::<libc::ucred>() as u32);
        let into = (&raw mut peer).cast();
        // SAFETY: it writes no more than `length` bytes to the local.
        if unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut length)
        } != 0
        {
            return Err(io::Error::last_os_error()).attempting("identify a peer");
        }
        Ok(peer.uid == rustix::process::geteuid().as_raw() && !stands_for_anyone(&peer))
    }

    /// The first byte of the next packet, which stays for other readers.
    pub fn peek_byte(&self) -> Option<u8> {
        let mut byte = [0u8];
        let (length, _) = net::recv(&self.0, &mut byte[..], RecvFlags::PEEK).ok()?;
        (length > 0).then_some(byte[0])
    }

    /// The other end sees a hang-up.
    pub fn shut_down(&self) {
        let _ = net::shutdown(&self.0, Shutdown::Both);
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
    pub fn receive(&self) -> Result<Option<Message>> {
        let (mut bytes, mut space) = (
            vec![0; 2 * MESSAGE_BYTES],
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
        );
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
        Ok((length > 0).then_some(Message { bytes, descriptor }))
    }
}

/// A user namespace shows every user that it does not map as `nobody`. There, a peer of that name is
/// this user only if we may signal it.
fn stands_for_anyone(peer: &libc::ucred) -> bool {
    const NOBODY: u32 = 65534;
    let maps_all =
        || fs::read_to_string("/proc/self/uid_map").map_or(true, |map| map.contains("4294967295"));
    // SAFETY: signal 0 is only a check of permission.
    let may_signal = || peer.pid > 0 && unsafe { libc::kill(peer.pid, 0) } == 0;
    peer.uid == NOBODY && !maps_all() && !may_signal()
}

/// The index of a socket that has one of its events, or has been hung up on; `None` at the deadline.
pub fn poll<'a>(
    sockets: impl IntoIterator<Item = (&'a Socket, PollFlags)>,
    deadline: Option<Instant>,
) -> Result<Option<usize>> {
    let mut polled: Vec<_> = sockets
        .into_iter()
        .map(|(socket, events)| PollFd::from_borrowed_fd(socket.0.as_fd(), events))
        .collect();
    let poll = || {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        rustix::event::poll(
            &mut polled,
            left.and_then(|left| Timespec::try_from(left).ok()).as_ref(),
        )
    };
    rustix::io::retry_on_intr(poll).attempting("wait for the other ranks")?;
    Ok(polled.iter().position(|socket| !socket.revents().is_empty()))
}
