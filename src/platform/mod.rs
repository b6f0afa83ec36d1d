//! What r4d needs of a machine: to allocate, share, map, load and launch.

pub mod abi;
mod cuda;
mod host;

use std::fmt;

use crate::error::Result;
use abi::Launch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    Host = 1,
    Cuda = 2,
}

impl Platform {
    /// Why kernels cannot run here, if they cannot. It starts the driver but creates no context.
    pub fn usable(self) -> Result<()> {
        match self {
            Self::Host => Ok(()),
            Self::Cuda => cuda::usable(),
        }
    }

    /// The device that the calling thread has chosen.
    pub fn current_device(self) -> Result<&'static dyn Device> {
        match self {
            Self::Host => Ok(&host::Cpu),
            Self::Cuda => Ok(cuda::Gpu::current()?),
        }
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Host => "host",
            Self::Cuda => "cuda",
        })
    }
}

/// What another process needs to map an allocation.
pub type Ticket = [u8; 64];

/// An allocation or a mapping, released on drop.
pub trait Memory: Send + Sync {
    fn address(&self) -> u64;
}

/// A loaded kernel. Only the device that loaded it can read these fields.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    function: usize,
    /// Whether it waits for its predecessor itself, and so may be started early.
    starts_early: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub blocks: u32,
    pub threads: u32,
}

/// A queue of work on a device, as its runtime names it. The CPU has none, and ignores it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(pub u64);

/// One GPU context, or the CPU. Devices live as long as the process. Every method works from any
/// thread, and leaves that thread's current device as it was.
pub trait Device: Send + Sync {
    fn platform(&self) -> Platform;

    /// Tells this device from every other in the process.
    fn id(&self) -> u64;

    /// How many blocks of any kernel run at once.
    fn resident_blocks(&self) -> u32;

    /// Zeroed memory that stays coherent with peers while kernels run.
    fn allocate(&self, bytes: u64) -> Result<(Box<dyn Memory>, Ticket)>;

    /// Zeroed host memory that kernels reach at the same address.
    fn allocate_pinned(&self, bytes: u64) -> Result<Box<dyn Memory>>;

    /// Maps an allocation of another process.
    fn import(&self, ticket: &Ticket, bytes: u64) -> Result<Box<dyn Memory>>;

    /// Lets this device's kernels reach the memory of the device with this ordinal.
    fn enable_peer(&self, ordinal: i64) -> Result<()>;

    /// Its number among the visible devices of its platform.
    fn ordinal(&self) -> i64;

    /// Refuses, as far as the platform can tell, `bytes` that kernels here cannot use.
    fn check_array(&self, name: &str, address: u64, bytes: u64) -> Result<()>;

    /// `symbol` from `kernels/<file>.cu`, ready to start without delay.
    fn load(&self, file: &str, symbol: &str) -> Result<Kernel>;

    /// Enqueues a kernel; on the CPU, runs it.
    ///
    /// # Safety
    /// This device loaded `kernel`, and all that `launch` points to stays valid until it has ended.
    unsafe fn launch(
        &self,
        kernel: Kernel,
        grid: Grid,
        launch: &Launch,
        stream: Stream,
    ) -> Result<()>;

    /// Waits for all work on the device.
    fn synchronize(&self) -> Result<()>;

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
    unsafe fn zero(&self, address: u64, bytes: u64) -> Result<()>;
    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()>;
    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()>;
}
