//! Keeps a forked child from harming its parent.
//!
//! A child inherits copies of r4d's objects, which still lead to the parent's shared memory and
//! sockets. It may neither use nor tear down those copies. It also closes its copies of the sockets,
//! so that the peers still notice when the parent dies.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use crate::error::{Result, ensure};

/// How many forks lie between the process that loaded the library and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);
/// It is locked across a fork. Unlike parking_lot's, this mutex can be unlocked in the child.
static PRIVATE_DESCRIPTORS: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    static LOCKED_FOR_FORK: RefCell<Option<MutexGuard<'static, Vec<RawFd>>>> =
        const { RefCell::new(None) };
}

fn private_descriptors() -> MutexGuard<'static, Vec<RawFd>> {
    PRIVATE_DESCRIPTORS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    LOCKED_FOR_FORK.set(Some(private_descriptors()));
}

extern "C" fn in_parent() {
    LOCKED_FOR_FORK.take();
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    for descriptor in LOCKED_FOR_FORK.take().iter_mut().flat_map(|list| list.drain(..)) {
        // SAFETY: its owner is a `PrivateFd`, which in this process never closes it again.
        unsafe { libc::close(descriptor) };
    }
}

/// Tells a process from the ancestors whose memory it has inherited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    pub fn current() -> Self {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers do only what is allowed around a fork.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        Self(FORKS.load(Relaxed))
    }

    /// A signal handler may call it.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }

    /// Refuses to use what an ancestor made.
    #[inline]
    pub fn check_is_current(self) -> Result<()> {
        ensure!(
            self.is_current(),
            InvalidArgument,
            "this process is a fork of the one that created the communicator, and only that one \
             can use it; create another communicator here"
        );
        Ok(())
    }
}

/// A value that only the process which made it drops.
pub struct Owned<T> {
    value: ManuallyDrop<T>,
    owner: Process,
}

impl<T> Owned<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), owner: Process::current() }
    }

    pub fn owner(&self) -> Process {
        self.owner
    }
}

impl<T> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Owned<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.owner.is_current() {
            // SAFETY: nothing uses the value after this.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

/// A descriptor that a forked child does not keep.
pub struct PrivateFd(Owned<OwnedFd>);

impl PrivateFd {
    /// No fork can come between `open` and the listing of its descriptor.
    pub fn open<E>(
        open: impl FnOnce() -> std::result::Result<OwnedFd, E>,
    ) -> std::result::Result<Self, E> {
        // A fork holds the C library's lock on its handlers while it waits for the list. So the
        // handlers must be in place before this thread locks the list.
        Process::current();
        let mut list = private_descriptors();
        let descriptor = open()?;
        list.push(descriptor.as_raw_fd());
        Ok(Self(Owned::new(descriptor)))
    }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        if self.0.owner.is_current() {
            private_descriptors().retain(|&listed| listed != self.0.as_raw_fd());
        }
    }
}
