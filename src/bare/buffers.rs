//! The buffers that applications allocate and open, and what we remember of each.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use super::handle::Handle;
use super::{allocated_bytes, probe, self_test, used_bytes, wording, world_of_flags};
use crate::error::{Result, ensure, error};
use crate::launch::{Program, Status};
use crate::platform::{Device, Memory, Uuid};
use crate::{identity, settings};

const MAX_BYTES: u64 = 1 << 40;

pub struct Buffer {
    pub address: u64,
    /// As the application asked.
    pub bytes: u64,
    pub device: &'static dyn Device,
    /// Its owner's `identity::of_gpu`.
    pub gpu: Uuid,
    pub origin: Origin,
    _memory: Box<dyn Memory>,
}

pub enum Origin {
    Allocated {
        serial: u64,
        /// What the self-test said.
        program: Result<&'static Program>,
        /// Present if the buffer has the size of flags.
        status: Option<Status>,
    },
    Imported(Box<Handle>),
}

/// A buffer lives until its owner has freed it and every opener has closed it.
struct Entry {
    buffer: Arc<Buffer>,
    owned: bool,
    opens: u64,
}

/// By address. Launches only read it, and nothing slow happens under the write lock.
static ENTRIES: RwLock<BTreeMap<u64, Entry>> = RwLock::new(BTreeMap::new());
/// Allocation while a buffer is added, so that none misses a new timeout or is imported twice.
static TIMEOUT: Mutex<Option<Duration>> = Mutex::new(None);

pub fn timeout() -> Result<Duration> {
    TIMEOUT.lock().map_or_else(settings::timeout, Ok)
}

pub fn set_timeout(timeout: Duration) -> Result<()> {
    let mut setting = TIMEOUT.lock();
    *setting = Some(settings::checked_timeout(timeout)?);
    let entries = ENTRIES.read();
    entries.values().filter_map(|entry| entry.buffer.status()).for_each(|w| w.set_timeout(timeout));
    Ok(())
}

pub fn allocate(bytes: u64) -> Result<(u64, Handle)> {
    static SERIALS: AtomicU64 = AtomicU64::new(0);
    ensure!(
        (1..=MAX_BYTES).contains(&bytes),
        InvalidArgument,
        "size is {bytes}; it must be from 1 to {MAX_BYTES}"
    );
    let device = settings::platform()?.current_device()?;
    // A failure here must not stop the application before its exchange, where the peers would wait for it.
    let program = self_test::tested_program(device);
    let (memory, ipc_handle) = device.allocate(allocated_bytes(bytes))?;
    let (address, serial) = (memory.address(), SERIALS.fetch_add(1, Relaxed));
    let (gpu, outcome) = (identity::of_gpu(device)?, program.clone().map(drop));
    let handle = Handle::new(device.platform(), serial, bytes, ipc_handle, gpu, &outcome)?;
    // SAFETY: the allocation is new, and the handle is its own.
    unsafe { probe::leave_mark(device, address, &handle) }?;

    let setting = TIMEOUT.lock();
    let timeout = setting.map_or_else(settings::timeout, Ok)?;
    let new_status = |world| Status::new(device, &*device.side_stream()?, timeout, wording(world));
    let status = world_of_flags(bytes).map(new_status).transpose()?;
    let origin = Origin::Allocated { serial, program, status };
    let buffer = Arc::new(Buffer { address, bytes, device, gpu, origin, _memory: memory });
    ENTRIES.write().insert(address, Entry { buffer, owned: true, opens: 0 });
    Ok((address, handle))
}

pub fn open(handle: &[u8]) -> Result<u64> {
    let platform = settings::platform()?;
    let handle = Handle::parse(handle, platform)?;
    let device = platform.current_device()?;
    let program = self_test::tested_program(device)
        .map_err(|cause| error!(Unsupported, "this rank failed its self-test: {cause}"))?;

    let _adding = TIMEOUT.lock();
    let is_local = handle.is_from_this_process()?;
    let names = |entry: &Entry| match &entry.buffer.origin {
        Origin::Allocated { serial, .. } => is_local && entry.owned && *serial == handle.serial,
        Origin::Imported(known) => {
            bytemuck::bytes_of(&**known) == bytemuck::bytes_of(&handle)
                && entry.buffer.device.id() == device.id()
        }
    };
    let known =
        ENTRIES.read().values().find(|entry| names(entry)).map(|entry| entry.buffer.clone());
    let buffer = match known {
        Some(buffer) => {
            device.enable_peer_by_id(buffer.device.id())?;
            buffer
        }
        None => {
            ensure!(!is_local, InvalidArgument, "the handle's buffer has been freed");
            let (bytes, gpu) = (handle.bytes, handle.gpu);
            // A peer on this rank's own GPU needs no link, so its failure has another cause.
            let is_remote = gpu != identity::of_gpu(device)?;
            let memory = device.import(&handle.ipc_handle, allocated_bytes(bytes));
            let memory = memory.map_err(|e| if is_remote { e.into_unsupported() } else { e })?;
            let (address, origin) = (memory.address(), Origin::Imported(Box::new(handle)));
            Arc::new(Buffer { address, bytes, device, gpu, origin, _memory: memory })
        }
    };
    let address = buffer.address;
    if buffer.gpu != identity::of_gpu(device)? {
        // SAFETY: the buffer is the one that the handle describes, and we hold it.
        unsafe { probe::check_link(program, address, &handle) }?;
    }
    ENTRIES.write().entry(address).or_insert(Entry { buffer, owned: false, opens: 0 }).opens += 1;
    Ok(address)
}

pub fn close(address: u64) -> Result<()> {
    release(address, "ar_ipc_open, or is closed already", |entry| {
        entry.opens.checked_sub(1).map(|left| entry.opens = left).is_some()
    })
}

pub fn free(address: u64) -> Result<()> {
    release(address, "ar_ipc_alloc, or is freed already", |entry| std::mem::take(&mut entry.owned))
}

fn release(address: u64, source: &str, give_up: impl FnOnce(&mut Entry) -> bool) -> Result<()> {
    if address == 0 {
        return Ok(());
    }
    let mut entries = ENTRIES.write();
    let held = entries.get_mut(&address).is_some_and(give_up);
    ensure!(held, InvalidArgument, "{address:#x} did not come from {source}");
    if entries[&address].owned || entries[&address].opens > 0 {
        return Ok(());
    }
    let last = entries.remove(&address).expect("it was just found");
    drop(entries);
    // Queued kernels may still use it. Their waits are bounded, so this one is too.
    last.buffer.device.synchronize()
}

/// Zeroing all of a flags allocation also clears its extra part and its sticky error.
pub fn zero(address: u64, bytes: u64) -> Result<()> {
    if bytes == 0 {
        return Ok(());
    }
    let found = ENTRIES.read().range(..=address).next_back().map(|(_, entry)| entry.buffer.clone());
    let buffer = found.filter(|buffer| address - buffer.address < buffer.bytes);
    let buffer = buffer
        .ok_or_else(|| error!(InvalidArgument, "{address:#x} is in no buffer from ar_ipc_alloc"))?;
    let left = buffer.bytes - (address - buffer.address);
    ensure!(
        bytes <= left,
        InvalidArgument,
        "size is {bytes}, but the buffer ends after {left} bytes"
    );
    let is_whole = bytes == buffer.bytes;
    buffer.device.synchronize()?;
    let side = buffer.device.side_stream()?;
    // SAFETY: the range lies in the buffer, which we hold.
    unsafe { side.zero(address, if is_whole { used_bytes(bytes) } else { bytes }) }?;
    buffer.status().filter(|_| is_whole).map_or(Ok(()), |status| status.reset(&*side))
}

pub fn enable_peer(ordinal: i64) -> Result<()> {
    ensure!(ordinal >= 0, InvalidArgument, "there is no device {ordinal}");
    settings::platform()?.current_device()?.enable_peer(ordinal)
}

/// The sticky error of the calls that were given these flags as their own.
pub fn check(my_flags: u64) -> Result<()> {
    let flags = Lookup::new().own("my_flags", my_flags)?;
    let no_flags =
        || error!(InvalidArgument, "my_flags has {} bytes, which is no size of flags", flags.bytes);
    flags.status().ok_or_else(no_flags)?.check()
}

impl Buffer {
    pub fn status(&self) -> Option<&Status> {
        match &self.origin {
            Origin::Allocated { status, .. } => status.as_ref(),
            Origin::Imported(_) => None,
        }
    }
}

/// Finds several buffers under one lock.
pub struct Lookup(parking_lot::RwLockReadGuard<'static, BTreeMap<u64, Entry>>);

impl Lookup {
    pub fn new() -> Self {
        Self(ENTRIES.read())
    }

    pub fn own(&self, name: &str, address: u64) -> Result<Arc<Buffer>> {
        let entry = self.0.get(&address).filter(|entry| entry.owned);
        entry.map(|entry| entry.buffer.clone()).ok_or_else(|| {
            error!(InvalidArgument, "{name} ({address:#x}) is not a live pointer from ar_ipc_alloc")
        })
    }

    /// Ranks in one process may pass each other's pointers without opening them.
    pub fn peer(&self, name: &str, address: u64) -> Result<Arc<Buffer>> {
        self.0.get(&address).map(|entry| entry.buffer.clone()).ok_or_else(|| {
            error!(InvalidArgument, "{name} ({address:#x}) is not a live pointer from ar_ipc_open")
        })
    }
}
