//! Streams and events.

use crate::error::Result;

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
    fn make_wait(&self, stream: Stream) -> Result<()>;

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
    pub(super) node: usize,
    pub(super) after: usize,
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
