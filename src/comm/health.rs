//! Whether a communicator works, and telling the peers when it stops. Any thread may use this, even
//! while another is closing the communicator.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::channel::liveness::Liveness;
use crate::error::Result;
use crate::fork::Process;
use crate::launch::{Departure, Watcher};
use crate::platform::SideStream;
use crate::platform::abi::{Control, FAULT_ABORTED, Fault, Inbox};

pub struct Health {
    pub process: Process,
    pub watcher: Arc<Watcher>,
    pub side: Arc<dyn SideStream>,
    /// Empty if the ranks cannot reach each other's sockets.
    pub liveness: OnceCell<Liveness>,
    rank: usize,
    has_left: AtomicBool,
    /// The address of each rank's `Control::notice`, for as long as the workspaces are mapped.
    notices: Mutex<Vec<u64>>,
}

impl Health {
    pub fn new(rank: u32, watcher: Watcher, side: Box<dyn SideStream>) -> Self {
        Self {
            process: Process::current(),
            watcher: watcher.into(),
            side: side.into(),
            liveness: OnceCell::new(),
            rank: rank as usize,
            has_left: false.into(),
            notices: Mutex::default(),
        }
    }

    /// From now on `abort` may write to these workspaces, and to no others.
    pub fn set_workspaces(&self, inboxes: &[Inbox]) {
        let notice = |inbox: &Inbox| inbox.control + offset_of!(Control, notice) as u64;
        *self.notices.lock() = inboxes.iter().map(notice).collect();
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.process.check_is_current()?;
        self.watcher.check()
    }

    pub fn announce(&self, why: Departure) {
        self.has_left.store(true, Relaxed);
        if let Some(liveness) = self.liveness.get() {
            liveness.announce(why);
        }
    }

    /// Ends this rank's waits, and the peers' waits for it.
    pub fn abort(&self) -> Result<()> {
        self.process.check_is_current()?;
        let is_first_fault = self.watcher.abort(FAULT_ABORTED);
        self.announce(Departure::Aborted);
        // This rank's notice stops the kernels that it has queued. A peer gets one only if it has no
        // socket to hear from, since it may have closed and freed its workspace.
        let tells = |rank| is_first_fault && (rank == self.rank || self.liveness.get().is_none());
        let notices = self.notices.lock();
        for (rank, &address) in notices.iter().enumerate().filter(|(rank, _)| tells(*rank)) {
            let relayed_from = if rank == self.rank { 0 } else { self.rank as u8 + 1 };
            let notice = Fault { relayed_from, ..Fault::between_calls(FAULT_ABORTED) };
            // SAFETY: it lies in a workspace, which stays mapped while we hold the lock. A peer that
            // we cannot tell has its deadline.
            let _ = unsafe { self.side.write(address, bytemuck::bytes_of(&notice)) };
        }
        Ok(())
    }

    /// The sticky error, if this rank has aborted or has announced that it failed.
    pub fn check_still_member(&self) -> Result<()> {
        let has_left = self.has_left.load(Relaxed) || self.watcher.is_aborted();
        if has_left { self.watcher.check() } else { Ok(()) }
    }

    /// `PeerFailed` if a peer is known to have left.
    pub fn check_all_present(&self) -> Result<()> {
        if self.liveness.get().is_some() {
            return self.watcher.check_all_present();
        }
        let notices = self.notices.lock();
        let Some(&address) = notices.get(self.rank) else { return Ok(()) };
        let mut notice = Fault::between_calls(0);
        // SAFETY: it lies in this rank's workspace, which stays mapped while we hold the lock.
        unsafe { self.side.read(address, bytemuck::bytes_of_mut(&mut notice)) }?;
        match notice.relayed_from.checked_sub(1) {
            Some(rank) if notice.kind == FAULT_ABORTED => {
                Err(Departure::Aborted.error(rank.into()))
            }
            _ => Ok(()),
        }
    }
}
