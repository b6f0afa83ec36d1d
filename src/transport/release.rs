//! Releases GPU memory without making the caller wait for work that is not r4d's.
//!
//! Two kinds of memory can go only once the whole device has caught up: buffers that the
//! application's own kernels may still be using, and memory for which the driver itself waits for the
//! device, such as IPC mappings. Dropping either only puts it on a list, and makes no driver call.
//! [`flush`] then has a thread wait for the device.

use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use crate::platform::{Device, Memory, Platform};

/// A device that takes longer than this to catch up counts as busy.
const IDLE_WITHIN: Duration = Duration::from_millis(100);
/// One release is quick on an idle device, but another thread may have given it new work.
const RELEASED_WITHIN: Duration = Duration::from_millis(500);

/// With its device's id.
static DROPPED: Mutex<Vec<(u64, Box<dyn Memory>)>> = Mutex::new(Vec::new());

struct Deferred {
    device_id: u64,
    address: u64,
    memory: Option<Box<dyn Memory>>,
}

impl Memory for Deferred {
    fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        DROPPED.lock().extend(self.memory.take().map(|memory| (self.device_id, memory)));
    }
}

/// Whose kernels use a piece of memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UsedBy {
    R4d,
    Application,
}

/// `memory`, in a form that can be dropped as soon as r4d's own kernels have finished with it.
pub fn droppable(device: &dyn Device, memory: Box<dyn Memory>, user: UsedBy) -> Box<dyn Memory> {
    if device.platform() == Platform::Cpu || (user == UsedBy::R4d && !memory.release_waits()) {
        return memory;
    }
    Box::new(Deferred { device_id: device.id(), address: memory.address(), memory: Some(memory) })
}

/// Releases what has been dropped on `device`. If the device is busy, this returns first.
pub fn flush(device: &'static dyn Device) {
    if !DROPPED.lock().iter().any(|(device_id, _)| *device_id == device.id()) {
        return;
    }
    let (announce, next_release) = mpsc::sync_channel(0);
    let thread = thread::Builder::new().name("r4d-release".into());
    if thread.spawn(move || release_when_idle(device, announce)).is_ok()
        && next_release.recv_timeout(IDLE_WITHIN).is_ok()
    {
        // The channel closes when the thread has finished.
        while next_release.recv_timeout(RELEASED_WITHIN).is_ok() {}
    }
}

/// Like [`flush`], but it waits for a busy device.
pub fn flush_and_wait(device: &dyn Device) {
    let due = take_dropped(device);
    if !due.is_empty() && device.synchronize().is_err() {
        DROPPED.lock().extend(due);
    }
}

fn take_dropped(device: &dyn Device) -> Vec<(u64, Box<dyn Memory>)> {
    DROPPED.lock().extract_if(.., |(device_id, _)| *device_id == device.id()).collect()
}

/// Sending to `announce` succeeds only while [`flush`] is waiting.
fn release_when_idle(device: &dyn Device, announce: SyncSender<()>) {
    let mut due = take_dropped(device);
    if device.synchronize().is_ok() {
        // While the driver waits for the device, it holds up every launch in the process. So once the
        // application has moved on, memory of that kind stays for a later flush.
        due.retain(|(_, memory)| announce.send(()).is_err() && memory.release_waits());
    }
    DROPPED.lock().extend(due);
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, Sender};

    use super::*;

    /// Its release reports its number, and then lasts until the test lets it end.
    struct Slow {
        number: u64,
        began: Sender<u64>,
        may_end: Mutex<Receiver<()>>,
    }

    impl Memory for Slow {
        fn address(&self) -> u64 {
            self.number
        }

        fn release_waits(&self) -> bool {
            true
        }
    }

    impl Drop for Slow {
        fn drop(&mut self) {
            self.began.send(self.number).unwrap();
            let _ = self.may_end.lock().recv();
        }
    }

    #[test]
    fn no_release_that_holds_up_launches_begins_after_flush_has_returned() {
        let (device, (began, begun)) = (Platform::Cpu.device(None).unwrap(), mpsc::channel());
        let drop_slow = |number| {
            let (end, may_end) = mpsc::channel();
            let memory = Slow { number, began: began.clone(), may_end: may_end.into() };
            DROPPED.lock().push((device.id(), Box::new(memory)));
            end
        };
        let ends = [0, 1, 2].map(drop_slow);
        while begun.recv_timeout(IDLE_WITHIN).is_err() {
            flush(device);
        }
        drop(ends);
        while DROPPED.lock().len() < 2 {
            assert_eq!(begun.try_recv().ok(), None);
            thread::yield_now();
        }
        flush_and_wait(device);
        assert_eq!(Vec::from_iter(begun.try_iter()), [1, 2]);
    }
}
