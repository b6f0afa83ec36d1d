//! Whether a communicator works, and telling the peers when it stops. Any thread may use this, even
//! while another is closing the communicator.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use crate::abi::{Control, FAULT_ABORTED, Fault};
use crate::bootstrap::{Departure, Liveness, Stops};
use crate::error::Result;
use crate::fork::Process;
use crate::launch::{Inbox, Status};
use crate::platform::SideStream;

pub struct Health {
    pub process: Process,
    pub status: Arc<Status>,
    pub side: Arc<dyn SideStream>,
    /// Empty if the ranks cannot reach each other's sockets.
    pub liveness: OnceCell<Liveness>,
    rank: usize,
    has_left: AtomicBool,
    /// The address of each rank's `Control::abort_flag`, for as long as the workspaces are mapped.
    abort_flags: Mutex<Vec<u64>>,
}

impl Health {
    pub fn new(rank: u32, status: Status, side: Box<dyn SideStream>) -> Self {
        Self {
            process: Process::current(),
            status: status.into(),
            side: side.into(),
            liveness: OnceCell::new(),
            rank: rank as usize,
            has_left: false.into(),
            abort_flags: Mutex::default(),
        }
    }

    /// From now on `abort` may write to these workspaces, and to no others.
    pub fn set_workspaces(&self, inboxes: &[Inbox]) {
        let flag = |inbox: &Inbox| inbox.control + offset_of!(Control, abort_flag) as u64;
        *self.abort_flags.lock() = inboxes.iter().map(flag).collect();
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.process.check_is_current()?;
        self.status.check()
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
        let is_first_fault = self.status.abort(FAULT_ABORTED);
        self.announce(Departure::Aborted);
        // This rank's abort flag stops the kernels that it has queued. A peer's flag is set only if
        // that peer has no socket to hear from, since the peer may have closed and freed its workspace.
        let tells = |rank| is_first_fault && (rank == self.rank || self.liveness.get().is_none());
        let abort_flags = self.abort_flags.lock();
        for (rank, &address) in abort_flags.iter().enumerate().filter(|(rank, _)| tells(*rank)) {
            let relayed_from = if rank == self.rank { 0 } else { self.rank as u8 + 1 };
            let flag = Fault { relayed_from, ..Fault::between_calls(FAULT_ABORTED) };
            // SAFETY: the flag lies in a workspace, which stays mapped while we hold the lock. A peer that
            // we cannot tell has its deadline.
            let _ = unsafe { self.side.write(address, bytemuck::bytes_of(&flag)) };
        }
        Ok(())
    }
}

impl Stops for Health {
    /// The sticky error, if this rank has aborted or has announced that it failed.
    fn check_own(&self) -> Result<()> {
        let has_left = self.has_left.load(Relaxed) || self.status.is_aborted();
        if has_left { self.status.check() } else { Ok(()) }
    }

    /// `PeerFailed` if a peer is known to have left.
    fn check_peers(&self) -> Result<()> {
        if self.liveness.get().is_some() {
            return self.status.check_all_present();
        }
        let abort_flags = self.abort_flags.lock();
        let Some(&address) = abort_flags.get(self.rank) else { return Ok(()) };
        let mut flag = Fault::between_calls(0);
        // SAFETY: the flag lies in this rank's workspace, which stays mapped while we hold the lock.
        unsafe { self.side.read(address, bytemuck::bytes_of_mut(&mut flag)) }?;
        match flag.relayed_from.checked_sub(1) {
            Some(rank) if flag.kind == FAULT_ABORTED => Err(Departure::Aborted.error(rank.into())),
            _ => Ok(()),
        }
    }
}
