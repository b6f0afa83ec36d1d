//! Opaque handles. They are numbers that are never reused, so a stale one is an error, not a crash.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::RwLock;

use crate::error::{Error, Result, error};

/// The live `T`s, which C knows as pointers to `Opaque`.
pub struct Handles<Opaque, T> {
    noun: &'static str,
    live: RwLock<BTreeMap<usize, Arc<T>>>,
    opaque: PhantomData<Opaque>,
}

impl<Opaque, T> Handles<Opaque, T> {
    pub const fn new(noun: &'static str) -> Self {
        Self { noun, live: RwLock::new(BTreeMap::new()), opaque: PhantomData }
    }

    pub fn add(&self, value: Arc<T>) -> *mut Opaque {
        static NEXT: AtomicUsize = AtomicUsize::new(16);
        let number = NEXT.fetch_add(16, Relaxed);
        self.live.write().insert(number, value);
        std::ptr::without_provenance_mut(number)
    }

    /// A call that is under way keeps its value alive, even if another thread removes it.
    pub fn get(&self, handle: *mut Opaque) -> Result<Arc<T>> {
        self.live.read().get(&handle.addr()).cloned().ok_or_else(|| self.stale())
    }

    pub fn remove(&self, handle: *mut Opaque) -> Result<()> {
        // Dropping the value may take a while, so the lock goes first.
        let removed = self.live.write().remove(&handle.addr());
        if removed.is_some() || handle.is_null() { Ok(()) } else { Err(self.stale()) }
    }

    fn stale(&self) -> Error {
        error!(InvalidArgument, "the {} is closed, or never was one", self.noun)
    }
}
