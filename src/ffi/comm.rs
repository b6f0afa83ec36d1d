//! Creating and asking a communicator, and sharing memory through it.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use super::arguments::{fill, narrow, out, sized, slice, text};
use super::handles::Handles;
use super::queries::{answer, lend_verdicts, r4d_keyword, r4d_verdict, read_keywords};
use super::status::{R4D_OK, guard, r4d_status};
use crate::abi::MAX_RANKS;
use crate::comm::{Adopted, Communicator, Config, Place};
use crate::error::{Result, ensure, error};
use crate::platform::{Memory, Platform};
use crate::select;
use crate::settings::TransportKind;
use crate::transport::Allocation;

/// One rank of a group of 1 to 16 on one machine. All ranks make the same calls in the same order.
pub struct r4d_comm;

/// Memory from `r4d_comm_alloc`.
pub struct r4d_buffer;

pub static COMMUNICATORS: Handles<r4d_comm, Communicator> = Handles::new("communicator");
static BUFFERS: Handles<r4d_buffer, Allocation> = Handles::new("buffer");

/// Zero or null in any field after `world_size` means its default. All ranks give the same values,
/// except for `rank`, the GPU and `timeout_ms`.
#[repr(C)]
pub struct r4d_config {
    /// `sizeof(r4d_config)`.
    pub struct_size: u64,
    pub rank: i64,
    pub world_size: i64,
    /// "cpu", "cuda:N", or by default "cuda": the thread's current GPU. As in PyTorch, "cuda" also
    /// means AMD's GPUs where the application uses those; "hip" and "hip:N" always do.
    pub device: *const c_char,
    /// Sizes the workspace, by default for 8 MiB. Longer messages run in pieces.
    pub max_bytes: u64,
    /// The deadline of every wait; by default `R4D_TIMEOUT_MS`, or ten minutes. A language binding
    /// that cannot convert one of its user's settings passes `UINT64_MAX`, so that all ranks fail at once.
    pub timeout_ms: u64,
    /// 1 also allows sums in the switch's own order.
    pub inexact: i64,
    /// Changes to the cost model, or crossovers, such as "link=pcie; allreduce@4: lamport <64K, twoshot";
    /// by default `R4D_TUNING`.
    pub tuning: *const c_char,
    /// "p2p"; "host", for pinned host memory; or "auto", which takes P2P unless two ranks lack peer
    /// access or fail the link probe. By default `R4D_TRANSPORT`, or "auto". Since ABI 3.
    pub transport: *const c_char,
}

/// Facts about a communicator. Set `struct_size`, and r4d fills in the rest.
#[repr(C)]
pub struct r4d_info {
    pub struct_size: u64,
    pub rank: i64,
    pub world_size: i64,
    /// The GPU's ordinal, or -1 on the CPU.
    pub device: i64,
    pub workspace_bytes: u64,
    /// The link that the cost model assumes: "shared", "nvlink", "pcie" or "cpu"; or "host", if the ranks
    /// talk through host memory. It is static.
    pub link: *const c_char,
    /// 1 if the multimem kernels passed their self-test.
    pub multimem: i64,
}

/// The application's all-gather: it puts every rank's `bytes` at `mine` into `all`, in rank order, and
/// returns `R4D_OK`. r4d calls it once, and cannot put a deadline on it.
pub type r4d_exchange = Option<
    unsafe extern "C" fn(
        user: *mut c_void,
        mine: *const c_void,
        bytes: u64,
        all: *mut c_void,
    ) -> r4d_status,
>;

/// # Safety
/// The header's contract.
unsafe fn read_config(config: *const r4d_config) -> Result<Config> {
    // SAFETY: the caller vouches for the struct and its strings.
    let (given, optional) =
        unsafe { (sized("config", config)?, |pointer: *const c_char| text("", pointer).ok()) };
    let device = optional(given.device).map_or(Ok(Place::Gpu(None)), |name| name.parse());
    let (rank, world_size) = (narrow("rank", given.rank)?, narrow("world_size", given.world_size)?);
    let mut config = Config::new(rank, world_size, device.clone().unwrap_or(Place::Cpu));
    let unread = (given.timeout_ms == u64::MAX).then(|| {
        error!(InvalidArgument, "one of its settings is invalid; its own error says which")
    });
    let transport = optional(given.transport).map(|text| TransportKind::parse("transport", &text));
    let transport = transport.transpose();
    config.transport = transport.clone().unwrap_or(None);
    config.refusal = device.err().or(transport.err()).or(unread);
    if given.max_bytes != 0 {
        config.max_bytes = given.max_bytes;
    }
    config.timeout = (given.timeout_ms != 0).then(|| Duration::from_millis(given.timeout_ms));
    config.exact = given.inexact == 0;
    config.tuning = optional(given.tuning).map(String::from);
    Ok(config)
}

/// # Safety
/// The header's contract.
unsafe fn create(
    config: *const r4d_config,
    comm: *mut *mut r4d_comm,
    make: impl FnOnce(&Config) -> Result<Communicator>,
) -> r4d_status {
    guard(|| {
        // SAFETY: the caller vouches for both.
        let (comm, config) =
            unsafe { (out("comm", comm)?.write(ptr::null_mut()), read_config(config)?) };
        *comm = COMMUNICATORS.add(Arc::new(make(&config)?));
        Ok(())
    })
}

/// # Safety
/// The header's contract.
unsafe fn addresses(pointers: *const *mut c_void, count: u32) -> Result<Vec<u64>> {
    // SAFETY: the caller vouches for the array.
    let pointers =
        unsafe { slice("the list of buffers", pointers, count.into(), MAX_RANKS as u64) }?;
    Ok(pointers.iter().map(|&pointer| pointer as u64).collect())
}

/// Creates a communicator, for `r4d_comm_close` to close. All ranks call together, with the same
/// `rendezvous`: any text, which holds for this user on this machine.
///
/// The ranks agree on their settings, choose a transport and probe it, and run each kernel's self-test.
/// Either all succeed, or all get the same error by the deadline.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_comm_create(
    config: *const r4d_config,
    rendezvous: *const c_char,
    comm: *mut *mut r4d_comm,
) -> r4d_status {
    // SAFETY: the header's contract.
    unsafe {
        create(config, comm, |config| {
            Communicator::rendezvous(config, &text("rendezvous", rendezvous)?)
        })
    }
}

/// Like `r4d_comm_create`, but the ranks find each other through the application's all-gather. Ranks on
/// different machines all get `R4D_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_comm_create_by_exchange(
    config: *const r4d_config,
    exchange: r4d_exchange,
    user: *mut c_void,
    comm: *mut *mut r4d_comm,
) -> r4d_status {
    let make = |config: &Config| {
        let exchange = exchange.ok_or_else(|| error!(InvalidArgument, "exchange is null"))?;
        Communicator::exchange(config, &mut |mine| {
            let mut all = vec![0u8; mine.len() * config.world_size as usize];
            // SAFETY: the header's contract; `all` has room for every rank's bytes.
            let status = unsafe {
                exchange(user, mine.as_ptr().cast(), mine.len() as u64, all.as_mut_ptr().cast())
            };
            ensure!(
                status == R4D_OK,
                PeerFailed,
                "the application's exchange failed with status {status}"
            );
            Ok(all)
        })
    };
    // SAFETY: the header's contract.
    unsafe { create(config, comm, make) }
}

/// Like `r4d_comm_create`, but the ranks connect through buffers that the application has mapped, which then
/// serve as the workspace until the communicator is closed. After a fault, that means closed on all ranks.
///
/// `buffers` lists every rank's, at this rank's addresses. Each has `bytes`, at least what
/// `r4d_workspace_bytes` gives, is aligned to 16, and is zeroed before any rank calls. `multicast` is
/// their multicast address, or null. Buffers that overlap give `R4D_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_comm_create_on_buffers(
    config: *const r4d_config,
    buffers: *const *mut c_void,
    bytes: u64,
    multicast: *mut c_void,
    comm: *mut *mut r4d_comm,
) -> r4d_status {
    // SAFETY: the header's contract.
    unsafe {
        create(config, comm, |config| {
            config.workspace_bytes()?;
            let buffers = &addresses(buffers, config.world_size)?;
            Communicator::adopt(config, Adopted { buffers, bytes, multicast: multicast as u64 })
        })
    }
}

/// The size of each rank's workspace under `config`. Touches no driver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_workspace_bytes(
    config: *const r4d_config,
    bytes: *mut u64,
) -> r4d_status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        out("bytes", bytes)?.write(read_config(config)?.workspace_bytes()?);
        Ok(())
    })
}

/// Fills in `info`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_comm_info(comm: *mut r4d_comm, info: *mut r4d_info) -> r4d_status {
    guard(|| {
        let comm = COMMUNICATORS.get(comm)?;
        let device = comm.device();
        let facts = r4d_info {
            struct_size: 0,
            rank: comm.rank().into(),
            world_size: comm.world_size().into(),
            device: if device.platform() == Platform::Cpu { -1 } else { device.ordinal() },
            workspace_bytes: comm.workspace_bytes(),
            link: comm.model().costs.link.c_name().as_ptr(),
            multimem: comm.model().abilities.multicast.into(),
        };
        // SAFETY: the header's contract.
        unsafe { fill("info", info, &facts) }
    })
}

/// `r4d_select` for this group, with the same answer on all ranks. `world_size` and `exact` default
/// to the group's. It declines where the fallback should be faster, but a direct call still runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_comm_select(
    comm: *mut r4d_comm,
    op: *const c_char,
    keywords: *const r4d_keyword,
    keyword_count: u64,
    name: *mut *const c_char,
) -> r4d_status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        let comm = COMMUNICATORS.get(comm)?;
        answer(op, keywords, keyword_count, name, |op, keywords| {
            select::select(op, &comm.query(keywords), &Ok(comm.model()), |query, _| {
                comm.route(op, query)
            })
        })
    })
}

/// `r4d_explain` for this group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_comm_explain(
    comm: *mut r4d_comm,
    op: *const c_char,
    keywords: *const r4d_keyword,
    keyword_count: u64,
    rows: *mut *const *const r4d_verdict,
    count: *mut u64,
) -> r4d_status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        let comm = COMMUNICATORS.get(comm)?;
        let (op, query) = (text("op", op)?, comm.query(&read_keywords(keywords, keyword_count)?));
        let verdicts = op.parse().map(|op| select::explain(op, &query, &Ok(comm.model())));
        lend_verdicts(&verdicts.unwrap_or_default(), rows, count)
    })
}

/// Allocates zeroed memory on which collectives skip the staging copy. All ranks call together.
/// `*pointer` is valid until `r4d_buffer_free(*buffer)`, even after the communicator has closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_comm_alloc(
    comm: *mut r4d_comm,
    bytes: u64,
    pointer: *mut *mut c_void,
    buffer: *mut *mut r4d_buffer,
) -> r4d_status {
    guard(|| {
        // SAFETY: the header's contract.
        let (pointer, buffer) = unsafe { (out("pointer", pointer)?, out("buffer", buffer)?) };
        let allocation = COMMUNICATORS.get(comm)?.allocate(bytes)?;
        pointer.write(allocation.address() as *mut c_void);
        buffer.write(BUFFERS.add(allocation));
        Ok(())
    })
}

/// Gives up a buffer; null does nothing. Ranks need not call together. Its memory is released once it
/// has also been unregistered, or its communicator closed, and the work that the device had by then
/// has finished. Like `cudaFree`, this call must not be made while a graph is being captured.
#[unsafe(no_mangle)]
pub extern "C" fn r4d_buffer_free(buffer: *mut r4d_buffer) -> r4d_status {
    guard(|| {
        BUFFERS.remove(buffer).map(|removed| removed.into_iter().for_each(Allocation::give_up))
    })
}

/// Lets the peers reach an array of the application's, which must stay valid until it is unregistered or the
/// communicator closed. All ranks call together. Collectives within such arrays skip the staging
/// copy. Memory that cannot be shared, such as torch's expandable segments, is accepted, and keeps it.
/// So does GPU memory that has taken the address of a registered array which was freed too soon.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_comm_register(
    comm: *mut r4d_comm,
    pointer: *mut c_void,
    bytes: u64,
) -> r4d_status {
    // SAFETY: the header's contract.
    guard(|| unsafe { COMMUNICATORS.get(comm)?.register(pointer as u64, bytes) })
}

/// Like `r4d_comm_register`, for arrays that the application has mapped already: `pointers` lists every
/// rank's, at this rank's addresses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_comm_register_mapped(
    comm: *mut r4d_comm,
    pointers: *const *mut c_void,
    bytes: u64,
) -> r4d_status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        let comm = COMMUNICATORS.get(comm)?;
        comm.register_mapped(&addresses(pointers, comm.world_size())?, bytes)
    })
}

/// Ends the sharing of the array or buffer that starts at `pointer`, once this rank's collectives
/// have finished. All ranks call together, on what they shared together. Graphs that use the array must
/// not be replayed afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn r4d_comm_unregister(comm: *mut r4d_comm, pointer: *mut c_void) -> r4d_status {
    guard(|| COMMUNICATORS.get(comm)?.unregister(pointer as u64))
}

/// Opens a capture scope: `r4d_comm_end_capture` will register the arrays of the calls that are
/// captured in graphs until then. Eager calls are not affected. All ranks call both functions together,
/// while none of them is capturing a stream or launching the communicator's kernels. Scopes do not nest.
///
/// `sample` points into any array from the allocator that the graphs' arrays will come from. Null
/// stands for `cudaMalloc` or `hipMalloc`. If every rank's sample can be shared, captured calls take the
/// kernel that is best for registered arrays. Where one rank replays such a graph, all must: a peer's
/// eager call could give `R4D_MISMATCH`. If any sample cannot be shared, as host memory never can,
/// captured calls take the same kernels as eager ones. Since ABI 3.
#[unsafe(no_mangle)]
pub extern "C" fn r4d_comm_begin_capture(comm: *mut r4d_comm, sample: *const c_void) -> r4d_status {
    guard(|| COMMUNICATORS.get(comm)?.begin_capture((!sample.is_null()).then_some(sample as u64)))
}

/// Closes the capture scope, whatever the status. The peers map each allocation that holds an array of
/// the scope's graphs, whose replays then skip the staging copy. Memory that cannot be shared keeps it.
///
/// Once such an allocation has been freed, its graphs must not be replayed, and its memory stays in
/// use until the peers unmap it: when a scope next begins or ends, or when they close. Both functions
/// first wait for this rank's collectives, and for the whole device if they unmap memory. Since ABI 3.
#[unsafe(no_mangle)]
pub extern "C" fn r4d_comm_end_capture(comm: *mut r4d_comm) -> r4d_status {
    guard(|| COMMUNICATORS.get(comm)?.end_capture())
}
