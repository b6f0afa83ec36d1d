//! Arrays that the peers can reach, so that collectives on them skip the staging copy.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::MutexGuard;

use super::Communicator;
use super::release::{self, UsedBy};
use super::sharing::{Allocation, Peers, Region};
use crate::dtype::Dtype;
use crate::error::{Result, ensure, error};
use crate::interrupt::{Interrupts, POLL_INTERVAL};
use crate::launch::{Array, Departure};
use crate::platform::abi::{MAX_RANKS, Offer, PACK_BYTES};

#[derive(Default)]
pub struct Regions {
    /// By start, then by the number of its registration, which is alike on all ranks.
    pub by_start: BTreeMap<(u64, u64), Region>,
    registrations: u64,
}

impl Regions {
    fn add(&mut self, region: Region) {
        self.registrations += 1;
        self.by_start.insert((region.start, self.registrations), region);
    }

    /// The array at each rank's addresses. Where regions overlap, only the last to start is tried.
    /// It must be aligned, since a peer whose own arrays are may run an instance that takes no others.
    fn locate(&self, array: &Array) -> Option<impl Iterator<Item = u64> + use<'_>> {
        let (_, region) = self.by_start.range(..=(array.address, u64::MAX)).next_back()?;
        // If the registered memory was freed, the peers still map it, and not what took its address.
        if region.registered_allocation.is_some_and(|number| number != array.allocation) {
            return None;
        }
        let offset = array.address - region.start;
        let at_peers = region.at_peers.as_ref().filter(|_| offset + array.bytes <= region.bytes)?;
        let addresses = at_peers.iter().map(move |start| start + offset);
        addresses.clone().all(|address| address.is_multiple_of(PACK_BYTES)).then_some(addresses)
    }

    pub fn offers(&self, input: Option<&Array>, output: Option<&Array>) -> [Offer; MAX_RANKS] {
        let mut offers = [Offer::default(); MAX_RANKS];
        let located = |array: Option<&Array>| {
            array.and_then(|array| self.locate(array)).into_iter().flatten()
        };
        offers.iter_mut().zip(located(input)).for_each(|(offer, address)| offer.input = address);
        offers.iter_mut().zip(located(output)).for_each(|(offer, address)| offer.output = address);
        offers
    }
}

impl Communicator {
    /// Another thread may be in a step. So may this one, if a signal handler has called r4d.
    fn lock_peers(&self) -> Result<MutexGuard<'_, Peers>> {
        self.health.process.check_is_current()?;
        let interrupts = Interrupts::from_now();
        loop {
            if let Some(peers) = self.peers.try_lock_for(POLL_INTERVAL) {
                return Ok(peers);
            }
            ensure!(
                !crate::interrupt::is_in_callback(),
                InvalidArgument,
                "this call comes from within another on the same communicator"
            );
            interrupts.check()?;
        }
    }

    fn add_region(
        &self,
        share: impl FnOnce(&mut Peers, Result<()>) -> Result<Region>,
    ) -> Result<Option<Arc<Allocation>>> {
        let mut peers = self.lock_peers()?;
        let sound = self.check().inspect_err(|_| self.health.announce(Departure::Failed));
        release::flush(self.device());
        let region = share(&mut peers, sound).inspect_err(|_| release::flush(self.device()))?;
        let allocation = region.allocation.clone();
        self.regions.write().add(region);
        Ok(allocation)
    }

    pub(crate) fn allocate(&self, bytes: u64) -> Result<Arc<Allocation>> {
        let checked = || {
            ensure!(
                bytes <= crate::algorithm::MAX_MESSAGE_BYTES,
                InvalidArgument,
                "{bytes} bytes are over the limit of 256 GiB"
            );
            Ok(bytes.max(1))
        };
        let made = self.add_region(|peers, sound| {
            Ok(peers.allocate("allocate a buffer", sound.and(checked()), UsedBy::Application)?.0)
        })?;
        Ok(made.expect("it was allocated"))
    }

    /// Lets the peers reach `bytes` at `address`. All ranks call it together.
    ///
    /// # Safety
    /// The memory stays valid until it is unregistered or the communicator is dropped.
    pub unsafe fn register(&self, address: u64, bytes: u64) -> Result<()> {
        self.add_region(|peers, sound| {
            let array = sound.and(self.registrable(address, bytes));
            let region = peers.register(array.clone().map(|array| (array.address, array.bytes)))?;
            Ok(Region { registered_allocation: Some(array?.allocation), ..region })
        })
        .map(drop)
    }

    fn registrable(&self, address: u64, bytes: u64) -> Result<Array> {
        Array::checked(
            self.device(),
            "the array",
            address,
            bytes,
            Dtype::U8,
            self.health.side.stream(),
        )
    }

    /// Like [`register`](Self::register), for one array from each rank that the host has mapped here.
    ///
    /// # Safety
    /// As there, and for every one of `addresses`.
    pub unsafe fn register_mapped(&self, addresses: &[u64], bytes: u64) -> Result<()> {
        self.add_region(|peers, sound| {
            let checked =
                super::create::check_mapped(self.device(), addresses, self.world_size(), bytes);
            let region = peers.adopt(sound.and(checked), bytes)?;
            let number = self.registrable(region.start, 1).map_or(0, |array| array.allocation);
            Ok(Region { registered_allocation: Some(number), ..region })
        })
        .map(drop)
    }

    /// Ends the sharing of the array or buffer that starts at `address`, once this rank's collectives
    /// have finished. All ranks call it together, on what they shared together. Graphs that use the
    /// array must not be replayed afterwards.
    pub fn unregister(&self, address: u64) -> Result<()> {
        let mut peers = self.lock_peers()?;
        let found = self
            .regions
            .read()
            .by_start
            .range((address, 0)..=(address, u64::MAX))
            .next_back()
            .map(|(key, _)| key.1);
        let number =
            found.ok_or_else(|| error!(InvalidArgument, "nothing is registered at {address:#x}"));
        let number = peers.meeting.agree(
            "unregister the same array, by the order of registration",
            self.wait_for_own_work().and(number),
        )?;
        let mut region =
            self.regions.write().by_start.remove(&(address, number)).expect("it was just found");
        region.imports.clear();
        release::flush(self.device());
        let unmapped = peers.meeting.vote("unmap the peers' memory", Ok(()));
        drop(region);
        release::flush(self.device());
        unmapped
    }
}
