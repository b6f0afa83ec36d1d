//! A connection through buffers that the application has already mapped, for applications that
//! give r4d nothing else.
//!
//! A rank writes its message into every rank's mailbox. A checksum proves that a slot has arrived
//! whole. Rounds alternate between two slots, and no rank gets two rounds ahead of another.

use std::os::fd::BorrowedFd;
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use super::connection::{Connection, MESSAGE_BYTES, Message, Wait, timed_out};
use crate::abi::MAX_RANKS;
use crate::error::{Result, ensure};
use crate::platform::{Device, SideStream};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Slot {
    checksum: u32,
    length: u32,
    round: u64,
    bytes: [u8; MESSAGE_BYTES],
    padding: [u8; 8],
}

impl Slot {
    fn expected_checksum(&self) -> u32 {
        crc32fast::hash(&bytemuck::bytes_of(self)[4..])
    }
}

const SLOT_BYTES: u64 = size_of::<Slot>() as u64;
/// At the start of each buffer: by parity, then sender.
pub const MAILBOX_BYTES: u64 = 2 * MAX_RANKS as u64 * SLOT_BYTES;

pub struct Mailboxes {
    side: Box<dyn SideStream>,
    buffers: Vec<u64>,
    rank: usize,
    round: u64,
}

impl Mailboxes {
    /// # Safety
    /// Each buffer has `MAILBOX_BYTES` that `device` can reach, for as long as this lives.
    pub unsafe fn new(device: &dyn Device, buffers: &[u64], rank: usize) -> Result<Self> {
        let connection =
            Self { side: device.side_stream()?, buffers: buffers.into(), rank, round: 0 };
        // Peers may have written already, but only this rank writes its own slots.
        let is_fresh =
            bytemuck::bytes_of(&connection.slots(1)?[rank]).iter().all(|&byte| byte == 0);
        ensure!(
            is_fresh,
            InvalidArgument,
            "this rank's buffer is not zeroed; zero all buffers before any rank adopts them"
        );
        Ok(connection)
    }

    fn place(&self, owner: usize, round: u64, sender: usize) -> u64 {
        self.buffers[owner] + (round % 2 * MAX_RANKS as u64 + sender as u64) * SLOT_BYTES
    }

    fn slots(&self, round: u64) -> Result<Vec<Slot>> {
        let mut slots = vec![Slot::zeroed(); self.buffers.len()];
        // SAFETY: the slots lie in the mailbox.
        unsafe {
            self.side.read(self.place(self.rank, round, 0), bytemuck::cast_slice_mut(&mut slots))
        }?;
        Ok(slots)
    }
}

impl Connection for Mailboxes {
    fn passes_descriptors(&self) -> bool {
        false
    }

    fn all_gather(
        &mut self,
        bytes: &[u8],
        _: Option<BorrowedFd>,
        wait: &Wait,
    ) -> Result<Vec<Message>> {
        self.round += 1;
        let mut mine = Slot { length: bytes.len() as u32, round: self.round, ..Slot::zeroed() };
        mine.bytes[..bytes.len()].copy_from_slice(bytes);
        mine.checksum = mine.expected_checksum();
        for owner in 0..self.buffers.len() {
            // SAFETY: the slot lies in the mailbox.
            unsafe {
                self.side.write(self.place(owner, self.round, self.rank), bytemuck::bytes_of(&mine))
            }?;
        }
        let is_missing =
            |slot: &Slot| slot.round != self.round || slot.checksum != slot.expected_checksum();
        loop {
            wait.check_own()?;
            let (all_present, slots) = (wait.check_peers(), self.slots(self.round)?);
            if !slots.iter().any(is_missing) {
                let open = |slot: &Slot| Message {
                    bytes: slot.bytes.iter().take(slot.length as usize).copied().collect(),
                    descriptor: None,
                };
                return Ok(slots.iter().map(open).collect());
            }
            all_present?;
            ensure!(
                Instant::now() < wait.deadline,
                Timeout,
                "{}",
                timed_out((0..slots.len()).filter(|&rank| is_missing(&slots[rank])))
            );
            thread::sleep(Duration::from_micros(200));
        }
    }
}
