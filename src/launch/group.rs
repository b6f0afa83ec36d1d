//! One rank's view of its group, and the kernel argument that describes it.

use std::mem::offset_of;

use bytemuck::Pod;

use super::instances::Program;
use super::plan::Limits;
use super::status::Status;
use crate::abi::{
    BYTES_PER_ESCAPE, Control, HOST_SCRATCH_COPIES, HOST_SEGMENT_COPIES, HOST_SEGMENT_PACKS,
    HostSegment, HostSignals, LAMPORT_LINE_BYTES, Launch, MAX_PEERS, MAX_RANKS, Mappings,
    NEAR_OUTBOXES, Outbox, PACK_BYTES, PeerScratch, Tail,
};
use crate::platform::Platform;
use crate::transport::Abilities;

/// The most bytes of its own arguments that an op may put in `Launch::tail`.
pub const MAX_ARGUMENT_BYTES: usize =
    size_of::<Tail>() - MAX_PEERS * (size_of::<Outbox>() + size_of::<PeerScratch>());

/// The size of a `Control` and of the Lamport buffers that follow it, two for each rank.
pub const fn control_bytes(world: u64, lamport_bytes: u64) -> u64 {
    size_of::<Control>() as u64 + world * 2 * (lamport_bytes + lamport_bytes / BYTES_PER_ESCAPE)
}

/// The size of a send buffer, which `kernels/sync/host_buffers.h` lays out. Its segments hold a
/// Lamport buffer's payload for each rank.
pub const fn send_buffer_bytes(world: u64, lamport_bytes: u64, scratch_bytes: u64) -> u64 {
    let segments = world * lamport_bytes.div_ceil(HOST_SEGMENT_PACKS as u64 * PACK_BYTES);
    HOST_SCRATCH_COPIES as u64 * world * scratch_bytes
        + size_of::<HostSignals>() as u64
        + HOST_SEGMENT_COPIES as u64 * segments * size_of::<HostSegment>() as u64
}

/// The memory in which one rank receives, at this rank's addresses.
#[derive(Clone, Copy, Debug)]
pub struct Inbox {
    /// A `Control`, and then the Lamport buffers.
    pub control: u64,
    /// Two scratch buffers for each sender.
    pub scratch: u64,
}

#[derive(Clone, Copy)]
pub struct Group<'a> {
    pub program: &'static Program,
    pub status: &'a Status,
    pub rank: u32,
    /// By rank.
    pub inboxes: &'a [Inbox],
    /// The most ranks that may be on one device. It is the same on all ranks.
    pub ranks_per_gpu: u32,
    /// See `Limits`.
    pub group_max_blocks: u32,
    /// See `EarlyTrigger`.
    pub triggers_early: bool,
    pub abilities: Abilities,
    /// This rank's `Inbox::control` as a multicast address, or 0.
    pub multicast: u64,
    /// This rank's `Counters`.
    pub counters: u64,
    pub lamport_bytes: u64,
    pub scratch_bytes: u64,
    /// Whether the driver may be given only the part of the `Launch` that the kernel reads. A graph
    /// keeps its copy of the argument, so a captured launch gives all of it.
    pub trims_argument: bool,
}

impl Group<'_> {
    pub fn world(&self) -> u32 {
        self.inboxes.len() as u32
    }

    #[inline]
    pub(super) fn limits(&self) -> Limits {
        let device = self.program.device();
        Limits {
            is_cpu: device.platform() == Platform::Cpu,
            world: self.world(),
            ranks_per_gpu: self.ranks_per_gpu,
            scratch_bytes: self.scratch_bytes,
            group_max_blocks: self.group_max_blocks,
            resident_blocks: device.resident_blocks(),
            max_blocks: self.program.max_blocks,
            resident_clusters: self.program.resident_clusters,
        }
    }

    /// Fills in the group's fields of `launch`. The arrays for the peers go into the tail, after the
    /// op's `argument_bytes`. `registered` is by rank, and `None` for a Lamport kernel. The result is
    /// how many bytes of `launch` are then in use.
    #[inline(always)]
    pub(super) fn describe(
        &self,
        launch: &mut Launch,
        argument_bytes: usize,
        registered: Option<&[Mappings; MAX_RANKS]>,
    ) -> usize {
        let (own, peers) = (self.rank as usize, self.inboxes.len() - 1);
        (launch.rank, launch.world) = (self.rank as u8, self.world() as u8);
        launch.ranks_per_gpu = self.ranks_per_gpu as u8;
        (launch.control, launch.scratch) = (self.inboxes[own].control, self.inboxes[own].scratch);
        launch.lamport_kib = (self.lamport_bytes >> 10) as u16;
        (launch.scratch_bytes, launch.multicast) = (self.scratch_bytes, self.multicast);
        (launch.counters, launch.local_state) = (self.counters, self.status.local_state());
        launch.status = self.status.words_address();

        let scratch_at = offset_of!(Launch, tail) + argument_bytes;
        let mut used = scratch_at + registered.map_or(0, |_| peers * size_of::<PeerScratch>());
        let mut outboxes_at = offset_of!(Launch, outboxes);
        if peers > NEAR_OUTBOXES {
            (outboxes_at, used) = (used, used + peers * size_of::<Outbox>());
        }
        (launch.peer_scratch_at, launch.outboxes_at) = (scratch_at as u16, outboxes_at as u16);

        let sender_bytes = 2 * u64::from(LAMPORT_LINE_BYTES);
        for index in 0..peers {
            let rank = index + usize::from(index >= own);
            let (inbox, own_index) = (self.inboxes[rank], (own - usize::from(rank < own)) as u64);
            let outbox = Outbox {
                lamport_buffer: inbox.control
                    + size_of::<Control>() as u64
                    + own_index * sender_bytes,
                header: inbox.control + offset_of!(Control, headers) as u64 + 8 * own_index,
            };
            match peers > NEAR_OUTBOXES {
                true => put_in_tail(launch, outboxes_at, index, outbox),
                false => launch.outboxes[index] = outbox,
            }
            if let Some(registered) = registered {
                let scratch = inbox.scratch + 2 * own_index * self.scratch_bytes;
                let entry = PeerScratch { scratch, registered: registered[rank] };
                put_in_tail(launch, scratch_at, index, entry);
            }
        }
        used
    }
}

/// Sets element `index` of the array that begins `offset` bytes into `launch`.
#[inline(always)]
fn put_in_tail<T: Pod>(launch: &mut Launch, offset: usize, index: usize, value: T) {
    let start = offset - offset_of!(Launch, tail) + index * size_of::<T>();
    // SAFETY: a `Launch` starts as zeros, and no field of `Tail` has padding.
    let tail: &mut [u8] = bytemuck::cast_slice_mut(unsafe { &mut launch.tail.words });
    tail[start..start + size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
}
