//! The memory that only one rank and its own host touch: its status words in pinned host memory, and
//! its `LocalState` and `Counters` on its device. No peer maps any of it.
//!
//! This memory is reused and never freed. Freeing it would wait for the whole device, and a signal
//! handler may be about to write to the status words.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::{iter, ptr};

use crate::abi::{Counters, LocalState, StatusWords};
use crate::error::Result;
use crate::fork::Process;
use crate::platform::{Device, Memory};

/// A `LocalState`, and then `Counters`.
pub const DEVICE_BYTES: u64 = (size_of::<LocalState>() + size_of::<Counters>()) as u64;

pub struct RankMemory {
    pub pinned: Box<dyn Memory>,
    pub on_device: Box<dyn Memory>,
    device_id: u64,
    process: Process,
    is_taken: AtomicBool,
    next: AtomicPtr<RankMemory>,
}

/// A list without a lock, so that a signal handler can walk it.
static POOL: AtomicPtr<RankMemory> = AtomicPtr::new(ptr::null_mut());

impl RankMemory {
    fn all() -> impl Iterator<Item = &'static Self> {
        // SAFETY: the list holds only entries that were leaked.
        let follow = |link: &AtomicPtr<Self>| unsafe { link.load(Acquire).as_ref() };
        iter::successors(follow(&POOL), move |entry| follow(&entry.next))
            .filter(|entry| entry.process.is_current())
    }

    /// A signal handler may call it.
    pub fn in_use() -> impl Iterator<Item = &'static Self> {
        Self::all().filter(|entry| entry.is_taken.load(Relaxed))
    }

    /// The result holds whatever its last user left.
    pub fn take(device: &dyn Device) -> Result<&'static Self> {
        let device_id = device.id();
        let takes =
            |entry: &&Self| entry.device_id == device_id && !entry.is_taken.swap(true, Acquire);
        if let Some(entry) = Self::all().find(takes) {
            return Ok(entry);
        }
        let entry: &'static Self = Box::leak(Box::new(Self {
            pinned: device.allocate_pinned(size_of::<StatusWords>() as u64)?,
            on_device: device.allocate_local(DEVICE_BYTES)?,
            device_id,
            process: Process::current(),
            is_taken: true.into(),
            next: AtomicPtr::default(),
        }));
        let _ = POOL.fetch_update(AcqRel, Acquire, |first| {
            entry.next.store(first, Relaxed);
            Some(ptr::from_ref(entry).cast_mut())
        });
        Ok(entry)
    }

    pub fn give_back(&self) {
        self.is_taken.store(false, Release);
    }
}
