//! Making one piece of memory from each rank reachable by all. Every method is a step for all ranks.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::meeting::Meeting;
use super::release::{self, UsedBy};
use crate::error::{Error, Result, error};
use crate::platform::{Device, Export, Memory};

/// Where a rank runs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Seat {
    pub process: [u64; 2],
    pub device_id: u64,
}

/// Memory that r4d allocated, and which may outlive its communicator.
pub struct Allocation {
    pub device: &'static dyn Device,
    memory: Box<dyn Memory>,
}

impl Memory for Arc<Allocation> {
    fn address(&self) -> u64 {
        self.memory.address()
    }
}

/// Allocations that are not shared by descriptor. Ranks in this process use those without mapping
/// them, and hold a reference instead.
static IN_THIS_PROCESS: Mutex<Vec<Weak<Allocation>>> = Mutex::new(Vec::new());

fn reference_to(address: u64) -> Option<Box<dyn Memory>> {
    let listed = IN_THIS_PROCESS.lock();
    let found = listed.iter().filter_map(Weak::upgrade).find(|held| held.address() == address);
    found.map(|allocation| Box::new(allocation) as _)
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
    /// For an array of the application's, its `Array::allocation` when it was registered.
    pub registered_allocation: Option<u64>,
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
        Self { meeting, device, rank, seats, by_descriptor }
    }

    /// Gives this rank's descriptor too, if there is one.
    pub fn allocate(
        &mut self,
        step: &str,
        bytes: Result<u64>,
        user: UsedBy,
    ) -> Result<(Region, Option<OwnedFd>)> {
        let device = self.device;
        let hold = |memory| {
            Arc::new(Allocation { device, memory: release::droppable(device, memory, user) })
        };
        let made = bytes.and_then(|bytes| {
            if self.by_descriptor {
                let (memory, descriptor) = device.allocate_by_descriptor(bytes)?;
                return Ok((hold(memory), bytes, None, Some(descriptor)));
            }
            let (memory, ticket) = device.allocate(bytes)?;
            let (memory, mut listed) = (hold(memory), IN_THIS_PROCESS.lock());
            listed.retain(|other| other.strong_count() > 0);
            listed.push(Arc::downgrade(&memory));
            Ok((memory, bytes, Some(Export { ticket, offset: 0 }), None))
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
                    _ => self.reach(rank, address, bytes, export).map(|(address, mapping)| {
                        let is_unmapped = mapping.is_none() && rank != self.rank;
                        (address, if is_unmapped { reference_to(address) } else { mapping })
                    }),
                }
            };
        let reached = offers.into_iter().enumerate().map(reach).collect::<Result<_>>();
        let mut region = self.finish(bytes, reached.map_err(Error::into_unsupported))?;
        region.allocation = Some(memory);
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
        let mapping = release::droppable(self.device, mapping, UsedBy::R4d);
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
            registered_allocation: None,
            is_borrowed: true,
        })
    }
}
