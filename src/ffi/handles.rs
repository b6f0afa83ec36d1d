//! Opaque handles. They are numbers that are never reused, so a stale one is an error, not a crash.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use once_cell::sync::Lazy;
use parking_lot::RwLock;

use crate::error::{Error, Result, error};
use crate::fork::Owned;

/// Each copy of the library in a process starts at a random place, and so refuses the others' handles.
/// They look like aligned addresses, for languages that keep fewer than 64 bits of a pointer.
static NEXT: Lazy<AtomicUsize> = Lazy::new(|| {
    let random = RandomState::new().hash_one(()) as usize;
    AtomicUsize::new(((1 << 45) + random % (1 << 45)) & !15)
});

/// Consecutive handles lie in different shards, so that threads on different communicators share no
/// lock and no cache line.
const SHARDS: usize = 64;
const HANDLE_STEP: usize = 16;

#[repr(align(128))]
struct Shard<T>(RwLock<BTreeMap<usize, Owned<Arc<T>>>>);

/// The live `T`s, which C knows as pointers to `Opaque`.
pub struct Handles<Opaque, T> {
    noun: &'static str,
    shards: [Shard<T>; SHARDS],
    opaque: PhantomData<Opaque>,
}

impl<Opaque, T> Handles<Opaque, T> {
    pub const fn new(noun: &'static str) -> Self {
        Self {
            noun,
            shards: [const { Shard(RwLock::new(BTreeMap::new())) }; SHARDS],
            opaque: PhantomData,
        }
    }

    pub fn add(&self, value: Arc<T>) -> *mut Opaque {
        let number = NEXT.fetch_add(HANDLE_STEP, Relaxed);
        self.shard(number).write().insert(number, Owned::new(value));
        std::ptr::without_provenance_mut(number)
    }

    /// A call that is under way keeps its value alive, even if another thread removes it.
    #[inline]
    pub fn get(&self, handle: *mut Opaque) -> Result<Arc<T>> {
        self.with(handle, |value| Ok(Arc::clone(value)))
    }

    /// This is quicker than `get`. But `remove` waits for `visit`, which must therefore be brief.
    #[inline]
    pub fn with<R>(
        &self,
        handle: *mut Opaque,
        visit: impl FnOnce(&Arc<T>) -> Result<R>,
    ) -> Result<R> {
        let live = self.shard(handle.addr()).read();
        let value = live.get(&handle.addr()).ok_or_else(|| self.stale())?;
        value.owner().check_is_current()?;
        visit(value)
    }

    #[inline]
    fn shard(&self, number: usize) -> &RwLock<BTreeMap<usize, Owned<Arc<T>>>> {
        &self.shards[number / HANDLE_STEP % SHARDS].0
    }

    /// `None` for a null handle, and for one that a forked child has inherited.
    pub fn remove(&self, handle: *mut Opaque) -> Result<Option<Arc<T>>> {
        // The child leaves the table alone, since another thread may have been reading it at the fork.
        let is_inherited = |value: &Owned<Arc<T>>| !value.owner().is_current();
        if handle.is_null()
            || self.shard(handle.addr()).read().get(&handle.addr()).is_some_and(is_inherited)
        {
            return Ok(None);
        }
        let value =
            self.shard(handle.addr()).write().remove(&handle.addr()).ok_or_else(|| self.stale())?;
        Ok(Some(Arc::clone(&value)))
    }

    #[cold]
    fn stale(&self) -> Error {
        error!(
            InvalidArgument,
            "the {} is closed, or the handle is not from this r4d.so", self.noun
        )
    }
}
