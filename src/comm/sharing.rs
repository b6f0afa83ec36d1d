//! Making one piece of memory from each rank reachable by all. Every method is a step for all ranks.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::meeting::Meeting;
use crate::error::{Error, Result, error};
use crate::platform::{Device, Export, Memory, Platform};

/// Where a rank runs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Seat {
    pub process: [u64; 2],
    pub device_id: u64,
}

struct Held {
    device: &'static dyn Device,
    _memory: Box<dyn Memory>,
}

impl Drop for Held {
    fn drop(&mut self) {
        // Queued kernels may still use it.
        let _ = self.device.synchronize();
    }
}

/// Memory that a rank let go of while a rank in the same context might have been waiting for it, and
/// so could not wait for the device.
static DEFERRED: Mutex<Vec<Held>> = Mutex::new(Vec::new());

/// Memory that r4d allocated, and which may outlive its communicator.
pub struct Allocation {
    address: u64,
    defers: bool,
    held: Option<Held>,
}

impl Allocation {
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.defers {
            DEFERRED.lock().extend(self.held.take());
        }
    }
}

/// This rank's piece, and the pieces that the others shared at the same time.
pub struct Region {
    pub start: u64,
    pub bytes: u64,
    /// Each rank's piece at this rank's addresses, or 0.
    pub pieces: Vec<u64>,
    /// This rank's piece at each rank's addresses, if all could map it.
    pub at_peers: Option<Vec<u64>>,
    pub imports: Vec<Box<dyn Memory>>,
    pub allocation: Option<Arc<Allocation>>,
    /// Whether owners must keep their pieces until the peers have let go. Memory that travelled as a
    /// descriptor sees to that itself.
    pub is_borrowed: bool,
}

pub struct Peers {
    pub meeting: Meeting,
    pub device: &'static dyn Device,
    pub rank: usize,
    pub seats: Vec<Seat>,
    by_descriptor: bool,
    /// Once set, dropping this meets the peers one last time, and only then lets go of these.
    parting: Option<Vec<Arc<Allocation>>>,
}

impl Drop for Peers {
    fn drop(&mut self) {
        const PATIENCE: Duration = Duration::from_secs(2);
        if self.parting.is_some() {
            self.release_deferred();
            self.meeting.timeout = self.meeting.timeout.min(PATIENCE);
            let _ = self.meeting.vote("close", Ok(()));
        }
    }
}

/// A piece at this rank's address, with the mapping that we made for it, if any.
type Reached = (u64, Option<Box<dyn Memory>>);

impl Peers {
    pub fn new(
        meeting: Meeting,
        device: &'static dyn Device,
        rank: usize,
        seats: Vec<Seat>,
        by_descriptor: bool,
    ) -> Self {
        Self { meeting, device, rank, seats, by_descriptor, parting: None }
    }

    /// Whether another rank works in this very GPU context, so that waiting for the device means
    /// waiting for its kernels too.
    fn has_siblings(&self) -> bool {
        let ours = self.seats[self.rank];
        let here = self
            .seats
            .iter()
            .filter(|seat| (seat.process, seat.device_id) == (ours.process, ours.device_id));
        self.device.platform() != Platform::Host && here.count() > 1
    }

    /// Precedes a meeting, so no peer can have launched a kernel that waits for this rank.
    pub fn release_deferred(&self) {
        let due: Vec<_> =
            DEFERRED.lock().extract_if(.., |held| held.device.id() == self.device.id()).collect();
        drop(due);
    }

    /// Closes the imports of `regions`. If peers need time to close theirs, or would otherwise launch
    /// while this rank's teardown waits for the device, it arranges a last meeting.
    pub fn part<'a>(&mut self, regions: impl Iterator<Item = &'a mut Region>) {
        let (mut meets, mut lent) = (self.has_siblings(), Vec::new());
        for region in regions {
            region.imports.clear();
            meets |= region.is_borrowed;
            lent.extend(region.allocation.take_if(|_| region.is_borrowed));
        }
        self.parting = meets.then_some(lent);
    }

    /// Gives this rank's descriptor too, if there is one.
    pub fn allocate(
        &mut self,
        step: &str,
        bytes: Result<u64>,
    ) -> Result<(Region, Option<OwnedFd>)> {
        let device = self.device;
        let made = bytes.and_then(|bytes| match self.by_descriptor {
            true => device
                .allocate_by_descriptor(bytes)
                .map(|(memory, fd)| (memory, bytes, None, Some(fd))),
            false => device
                .allocate(bytes)
                .map(|(memory, ticket)| (memory, bytes, Some(Export { ticket, offset: 0 }), None)),
        });
        let offer =
            made.as_ref().map(|(memory, bytes, export, _)| (memory.address(), *bytes, *export));
        let descriptor = made.as_ref().ok().and_then(|made| made.3.as_ref()).map(AsFd::as_fd);
        let offers = self.meeting.pass(step, offer.map_err(Error::clone), descriptor)?;
        let (memory, bytes, _, descriptor) = made?;

        let reach =
            |(rank, ((address, bytes, export), descriptor)): (usize, (_, Option<OwnedFd>))| {
                match descriptor {
                    Some(descriptor) if rank != self.rank => device
                        .import_descriptor(descriptor.as_fd(), bytes)
                        .map(|mapping| (mapping.address(), Some(mapping))),
                    _ => self.reach(rank, address, bytes, export),
                }
            };
        let reached = offers.into_iter().enumerate().map(reach).collect::<Result<_>>();
        let mut region = self.finish(bytes, reached.map_err(Error::into_unsupported))?;
        region.allocation = Some(Arc::new(Allocation {
            address: memory.address(),
            defers: self.has_siblings(),
            held: Some(Held { device, _memory: memory }),
        }));
        region.is_borrowed = !self.by_descriptor;
        Ok((region, descriptor))
    }

    /// An array of the host's. If a peer cannot map it, calls on it simply keep their staging copy.
    pub fn register(&mut self, array: Result<(u64, u64)>) -> Result<Region> {
        let offer =
            array.map(|(address, bytes)| (address, bytes, self.device.export(address, bytes)));
        let offers = self.meeting.share("register an array", offer)?;
        let reach = |(rank, &(address, bytes, export))| {
            self.reach(rank, address, bytes, export).unwrap_or((0, None))
        };
        let reached = offers.iter().enumerate().map(reach).collect();
        self.finish(offers[self.rank].1, Ok(reached))
    }

    /// Pieces that the host has mapped already.
    pub fn adopt(&mut self, pieces: Result<&[u64]>, bytes: u64) -> Result<Region> {
        self.finish(
            bytes,
            pieces.map(|pieces| pieces.iter().map(|&address| (address, None)).collect()),
        )
    }

    fn reach(
        &self,
        rank: usize,
        address: u64,
        bytes: u64,
        export: Option<Export>,
    ) -> Result<Reached> {
        let (theirs, ours) = (self.seats[rank], self.seats[self.rank]);
        let is_here = theirs.process == ours.process;
        if is_here && theirs.device_id == ours.device_id {
            return Ok((address, None));
        }
        let export = export.ok_or_else(|| {
            error!(
                Unsupported,
                "the memory of rank {rank} did not arrive; is the limit on open files reached?"
            )
        })?;
        if is_here {
            return self.device.enable_sibling(theirs.device_id).map(|()| (address, None));
        }
        let mapping = self.device.import(&export.ticket, export.offset + bytes)?;
        Ok((mapping.address() + export.offset, Some(mapping)))
    }

    fn finish(&mut self, bytes: u64, reached: Result<Vec<Reached>>) -> Result<Region> {
        let addresses =
            reached.as_ref().map(|all| all.iter().map(|piece| piece.0).collect::<Vec<_>>());
        let tables =
            self.meeting.share("map the peers' memory", addresses.map_err(Error::clone))?;
        let (pieces, imports): (Vec<_>, Vec<_>) = reached?.into_iter().unzip();
        let is_usable = |&address: &u64| address != 0 && self.device.is_coherent(pieces[self.rank]);
        Ok(Region {
            start: pieces[self.rank],
            bytes,
            at_peers: tables
                .iter()
                .map(|table| table.get(self.rank).copied().filter(is_usable))
                .collect(),
            pieces,
            imports: imports.into_iter().flatten().collect(),
            allocation: None,
            is_borrowed: true,
        })
    }
}
