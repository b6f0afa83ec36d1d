//! What r4d needs of a machine: to allocate, share, map, load and launch.

pub mod abi;
mod cuda;
mod facts;
mod hip;
mod host;
mod loaded;
mod vendor;

use std::ffi::CStr;
use std::fmt;
use std::os::fd::{BorrowedFd, OwnedFd};

use serde::{Deserialize, Serialize};

use crate::error::Result;
use abi::Launch;
pub use host::set_wait_hook as set_cpu_wait_hook;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Platform {
    Host = 1,
    Cuda = 2,
    Hip = 3,
}

impl Platform {
    /// Why kernels cannot run here, if they cannot. It starts the driver but creates no context.
    pub fn usable(self) -> Result<()> {
        match self {
            Self::Host => Ok(()),
            Self::Cuda => cuda::usable(),
            Self::Hip => hip::usable(),
        }
    }

    /// That of the GPUs which the host uses, or else of those which the machine has.
    pub fn of_gpus() -> Result<Self> {
        vendor::detect()
    }

    /// What joins the ranks, as far as can be said before they have met.
    pub fn usual_link(self) -> Link {
        match self {
            Self::Host => Link::Memory,
            Self::Cuda => Link::Fabric,
            Self::Hip => Link::Pcie,
        }
    }

    /// Why multimem is not offered before the ranks have met.
    pub fn why_no_multimem(self) -> &'static str {
        match self {
            Self::Hip => hip::NO_MULTIMEM,
            _ => "multimem is offered only by a communicator that has checked it",
        }
    }

    /// The device that the calling thread has chosen.
    pub fn current_device(self) -> Result<&'static dyn Device> {
        self.device(None)
    }

    /// The device with this ordinal, or else the current one.
    pub fn device(self, ordinal: Option<i64>) -> Result<&'static dyn Device> {
        match self {
            Self::Host => Ok(&host::Cpu),
            Self::Cuda => Ok(cuda::Gpu::find(ordinal)?),
            Self::Hip => Ok(hip::Gpu::find(ordinal)?),
        }
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Host => "host",
            Self::Cuda => "cuda",
            Self::Hip => "hip",
        })
    }
}

/// What another process needs to map an allocation.
pub type Ticket = [u64; 8];

/// Names a physical device, alike in all processes.
pub type Uuid = [u8; 16];

/// What joins two ranks, from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Link {
    /// They share one GPU.
    Shared,
    /// NVLink or xGMI.
    Fabric,
    Pcie,
    /// They run on the CPU.
    Memory,
}

impl Link {
    pub fn c_name(self) -> &'static CStr {
        [c"shared", c"nvlink", c"pcie", c"cpu"][self as usize]
    }

    pub fn name(self) -> &'static str {
        self.c_name().to_str().expect("names are ASCII")
    }
}

/// What was compiled in, what this machine has, and which platform is `chosen` for GPUs. It creates
/// no context.
pub fn survey(chosen: Option<Platform>) -> serde_json::Value {
    let mut all = serde_json::json!({
        "cuda": cuda::survey(), "hip": hip::survey(), "host": { "usable": true }
    });
    for platform in [Platform::Cuda, Platform::Hip] {
        all[platform.to_string()]["chosen"] = (chosen == Some(platform)).into();
    }
    all
}

fn problem(outcome: Result<()>) -> Option<String> {
    outcome.err().map(|cause| cause.to_string())
}

/// Where an array of the host's lies, for a peer that wants to map it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Export {
    pub ticket: Ticket,
    /// From the start of the ticket's allocation.
    pub offset: u64,
}

/// An allocation or a mapping, released on drop.
pub trait Memory: Send + Sync {
    fn address(&self) -> u64;

    /// Whether the driver waits for all work on the device before it releases this memory.
    fn release_waits(&self) -> bool {
        false
    }
}

/// This device's membership of a multicast object.
pub trait Team {
    /// Binds all of the memory behind a descriptor, and maps the multicast address. It blocks until
    /// every device has joined.
    fn bind(self: Box<Self>, memory: BorrowedFd, bytes: u64) -> Result<Box<dyn Memory>>;
}

/// A loaded kernel. Only the device that loaded it can read these fields.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    function: usize,
    /// Whether it waits for its predecessor itself, and so may be started early.
    starts_early: bool,
}

/// The threads in a usual block.
pub const BLOCK_THREADS: u32 = abi::MAX_THREADS / 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub blocks: u32,
    pub threads: u32,
}

/// A `cudaStream_t` or `hipStream_t` as a number. 0 is the default stream. The CPU has none, and ignores it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(pub u64);

/// What becomes of work that is enqueued on a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamState {
    /// It runs. Two streams never have the same `id`, which is `None` if the driver has no such number.
    Running { id: Option<u64> },
    /// It goes into a graph. All streams of one capture have the same `capture`.
    Capturing { capture: u64 },
}

/// A point in a stream. It stays usable after that stream has been destroyed.
pub trait Event: Send + Sync {
    /// Moves the event to the present end of `stream`.
    fn record(&self, stream: Stream) -> Result<()>;

    /// Makes later work on `stream` wait for the event.
    fn hold_back(&self, stream: Stream) -> Result<()>;

    /// Whether the work before it has finished. Asking disturbs no capture.
    fn is_done(&self) -> Result<bool>;

    /// Makes each replay of the graph that `stream` is capturing record this event, after the kernel
    /// that was just captured. `earlier` is this method's last result for that graph, whose node it
    /// moves. `None` if the graph cannot hold such a node.
    fn record_in_replays(&self, _stream: Stream, _earlier: Option<EventNode>) -> Option<EventNode> {
        None
    }
}

/// A graph's node that records an event, and the kernel's node that it follows.
#[derive(Clone, Copy)]
pub struct EventNode {
    node: usize,
    after: usize,
}

/// One GPU context, or the CPU. Devices live as long as the process. Every method works from any
/// thread, and leaves that thread's current device as it was.
pub trait Device: Send + Sync {
    fn platform(&self) -> Platform;

    /// Tells this device from every other in the process.
    fn id(&self) -> u64;

    /// How many blocks of `BLOCK_THREADS` run at once, whatever the kernel.
    fn resident_blocks(&self) -> u32;

    /// Zeroed memory that stays coherent with peers while kernels run.
    fn allocate(&self, bytes: u64) -> Result<(Box<dyn Memory>, Ticket)>;

    /// Zeroed host memory that kernels reach at the same address.
    fn allocate_pinned(&self, bytes: u64) -> Result<Box<dyn Memory>>;

    /// Maps an allocation of another process.
    fn import(&self, ticket: &Ticket, bytes: u64) -> Result<Box<dyn Memory>>;

    /// Whether the two methods below work.
    fn shares_by_descriptor(&self) -> bool;

    /// Like `allocate`, but the memory lives until its last mapping and descriptor have gone.
    fn allocate_by_descriptor(&self, bytes: u64) -> Result<(Box<dyn Memory>, OwnedFd)>;
    fn import_descriptor(&self, descriptor: BorrowedFd, bytes: u64) -> Result<Box<dyn Memory>>;

    /// Whether peers may use this rank's memory at `address` while kernels run.
    fn is_coherent(&self, _address: u64) -> bool {
        true
    }

    /// `None` if another process cannot map these bytes.
    fn export(&self, address: u64, bytes: u64) -> Option<Export>;

    /// Why this device cannot run multimem instructions, if it cannot.
    fn multicast_usable(&self) -> Result<()>;

    /// A multicast object for `world` devices that each bind `bytes`. All, this one too, then join it.
    fn create_multicast(&self, world: u32, bytes: u64) -> Result<OwnedFd>;
    fn join_multicast(&self, object: BorrowedFd) -> Result<Box<dyn Team>>;

    fn uuid(&self) -> Result<Uuid>;

    /// What joins this device to another, which this process need not be able to see.
    fn link_to(&self, peer: Uuid) -> Result<Link>;

    /// Lets this device's kernels reach the memory of the device with this ordinal.
    fn enable_peer(&self, ordinal: i64) -> Result<()>;

    /// Likewise for the device of this process that has this `id`.
    fn enable_sibling(&self, id: u64) -> Result<()>;

    /// Its number among the visible devices of its platform.
    fn ordinal(&self) -> i64;

    /// Whether kernels here could reach `address` at all, as far as the platform can tell.
    fn can_address(&self, address: u64) -> bool;

    /// Refuses, as far as the platform can tell, `bytes` that kernels here cannot use. Gives the
    /// number of their allocation, if peers could map that, or else any number.
    fn check_array(&self, name: &str, address: u64, bytes: u64, stream: Stream) -> Result<u64>;

    /// `symbol` from `kernels/<file>.cu`, ready to start without delay.
    fn load(&self, file: &str, symbol: &str) -> Result<Kernel>;

    /// Enqueues a kernel, which reads the first `used` bytes of `launch`; on the CPU, runs it.
    ///
    /// # Safety
    /// This device loaded `kernel`, and all that `launch` points to stays valid until it has ended.
    unsafe fn launch(
        &self,
        kernel: Kernel,
        grid: Grid,
        launch: &Launch,
        used: usize,
        stream: Stream,
    ) -> Result<()>;

    /// Waits for all work on the device.
    fn synchronize(&self) -> Result<()>;

    fn stream_state(&self, stream: Stream) -> Result<StreamState>;

    /// Whether work on the stream goes into a graph instead of running.
    fn is_capturing(&self, stream: Stream) -> Result<bool> {
        Ok(matches!(self.stream_state(stream)?, StreamState::Capturing { .. }))
    }

    fn event(&self) -> Result<Box<dyn Event>>;

    /// A stream that waits for no other.
    fn side_stream(&self) -> Result<Box<dyn SideStream>>;
}

/// For r4d's own work, which must not queue behind a kernel that is waiting for a peer. Each method
/// returns once the stream is idle.
///
/// # Safety
/// Each `address` and the length that goes with it lie within memory that the device can reach.
pub trait SideStream: Send + Sync {
    fn stream(&self) -> Stream;
    fn drain(&self) -> Result<()>;
    unsafe fn zero(&self, address: u64, bytes: u64) -> Result<()>;
    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()>;
    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()>;
}
