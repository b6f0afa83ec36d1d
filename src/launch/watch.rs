//! The host's side of the words that it shares with running kernels.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU64};
use std::time::Duration;
use std::{iter, ptr};

use super::faults::{Departure, describe};
use crate::error::{Error, Result};
use crate::fork::Process;
use crate::platform::abi::{FAULT_INTERRUPTED, Fault, MAX_RANKS, ONE_INTERRUPT, Outcome, Watch};
use crate::platform::{Device, Memory};

/// The pinned memory of one `Watch`. It is reused and never freed: freeing pinned memory waits for
/// the whole device, and a signal handler may be about to write to it.
struct Slot {
    memory: Box<dyn Memory>,
    device_id: u64,
    process: Process,
    is_taken: AtomicBool,
    next: AtomicPtr<Slot>,
}

static SLOTS: AtomicPtr<Slot> = AtomicPtr::new(ptr::null_mut());

impl Slot {
    /// A signal handler may call it.
    fn all() -> impl Iterator<Item = &'static Self> {
        // SAFETY: the list holds only slots that were leaked.
        let follow = |link: &AtomicPtr<Self>| unsafe { link.load(Acquire).as_ref() };
        iter::successors(follow(&SLOTS), move |slot| follow(&slot.next))
            .filter(|slot| slot.process.is_current())
    }

    fn take(device: &dyn Device) -> Result<&'static Self> {
        let device_id = device.id();
        let takes =
            |slot: &&Self| slot.device_id == device_id && !slot.is_taken.swap(true, Acquire);
        if let Some(slot) = Self::all().find(takes) {
            return Ok(slot);
        }
        let slot: &'static Self = Box::leak(Box::new(Self {
            memory: device.allocate_pinned(size_of::<Watch>() as u64)?,
            device_id,
            process: Process::current(),
            is_taken: true.into(),
            next: AtomicPtr::default(),
        }));
        let _ = SLOTS.fetch_update(AcqRel, Acquire, |first| {
            slot.next.store(first, Relaxed);
            Some(ptr::from_ref(slot).cast_mut())
        });
        Ok(slot)
    }
}

/// The address of a `Watch`, whose fields are `u64`s that all sides access atomically.
#[derive(Clone, Copy)]
struct Words(u64);

impl Words {
    fn at(self, offset: usize) -> &'static AtomicU64 {
        // SAFETY: a `Watch` lies in a `Slot`, which is never freed.
        unsafe { AtomicU64::from_ptr((self.0 as usize + offset) as *mut u64) }
    }

    /// Ends every wait, and makes `kind` the sticky error. False if there was one already.
    fn abort(self, kind: u8) -> bool {
        let fault = bytemuck::cast(Fault::between_calls(kind));
        let first = self.at(offset_of!(Watch, fault)).compare_exchange(0, fault, Relaxed, Relaxed);
        self.at(offset_of!(Watch, abort)).store(1, Relaxed);
        first.is_ok()
    }
}

/// Ends the waits that are under way in all kernels of the process. A signal handler may call it.
pub fn interrupt_all() {
    for slot in Slot::all().filter(|slot| slot.is_taken.load(Relaxed)) {
        let events = Words(slot.memory.address()).at(offset_of!(Watch, events));
        events.fetch_add(ONE_INTERRUPT.into(), Relaxed);
    }
}

/// Fails the group of one kernel.
///
/// # Safety
/// `watch` is a `Launch::watch`.
pub unsafe fn interrupt_one(watch: *const Watch) {
    Words(watch as u64).abort(FAULT_INTERRUPTED);
}

pub struct Watcher {
    words: Words,
    /// Two bare ranks do not know their numbers, so their messages speak of "the peer".
    anonymous: bool,
    /// Whether a call has returned the sticky error.
    is_reported: AtomicBool,
    /// By rank, a `Departure` or 0.
    departures: [AtomicU8; MAX_RANKS],
    slot: &'static Slot,
}

impl Watcher {
    pub fn new(device: &dyn Device, timeout: Duration, anonymous: bool) -> Result<Self> {
        let slot = Slot::take(device)?;
        let words = Words(slot.memory.address());
        (0..size_of::<Watch>()).step_by(8).for_each(|offset| words.at(offset).store(0, Relaxed));
        let (is_reported, departures) = Default::default();
        let watcher = Self { words, anonymous, is_reported, departures, slot };
        watcher.set_timeout(timeout);
        Ok(watcher)
    }

    pub fn address(&self) -> u64 {
        self.words.0
    }

    /// Reaches kernels that are already waiting, or captured in a graph.
    pub fn set_timeout(&self, timeout: Duration) {
        self.words.at(offset_of!(Watch, timeout_ns)).store(timeout.as_nanos() as u64, Relaxed);
    }

    pub fn forget_fault(&self) {
        self.words.at(offset_of!(Watch, fault)).store(0, Relaxed);
        self.words.at(offset_of!(Watch, abort)).store(0, Relaxed);
        self.is_reported.store(false, Relaxed);
    }

    /// Ends every wait, and makes `kind` the sticky error. False if there was one already.
    pub fn abort(&self, kind: u8) -> bool {
        self.words.abort(kind)
    }

    pub fn is_aborted(&self) -> bool {
        self.words.at(offset_of!(Watch, abort)).load(Relaxed) != 0
    }

    /// Ends the waits that `rank` can no longer satisfy. It is no fault until there is such a wait.
    pub fn note_departure(&self, rank: usize, why: Departure) {
        self.departures[rank].store(why as u8, Relaxed);
        let closed = u64::from(matches!(why, Departure::Closed)) << rank;
        self.words.at(offset_of!(Watch, closed)).fetch_or(closed, Relaxed);
        self.words.at(offset_of!(Watch, events)).fetch_or(1 << rank, Release);
    }

    fn departure_of(&self, rank: usize) -> Option<Departure> {
        Departure::from_byte(self.departures.get(rank)?.load(Relaxed))
    }

    /// `PeerFailed` if any rank has left.
    pub fn check_all_present(&self) -> Result<()> {
        let left = (0..MAX_RANKS).find_map(|rank| Some(self.departure_of(rank)?.error(rank)));
        left.map_or(Ok(()), Err)
    }

    /// Of the latest `agree` kernel to have run.
    pub fn outcome(&self) -> Outcome {
        bytemuck::cast(self.words.at(offset_of!(Watch, outcome)).load(Relaxed))
    }

    /// The sticky error, if there is one.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.words.at(offset_of!(Watch, fault)).load(Relaxed) {
            0 => Ok(()),
            word => Err(self.report(bytemuck::cast(word))),
        }
    }

    /// The sticky error, unless the application knows of it: from a call, or because it aborted.
    pub fn check_unreported(&self) -> Result<()> {
        if self.is_reported.load(Relaxed) || self.is_aborted() { Ok(()) } else { self.check() }
    }

    #[cold]
    fn report(&self, fault: Fault) -> Error {
        self.is_reported.store(true, Relaxed);
        describe(fault, self.anonymous, self.departure_of(fault.awaited.into()))
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.slot.is_taken.store(false, Release);
    }
}
