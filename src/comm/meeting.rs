//! Steps that all ranks take together. Each brings its result, so that all go on or all stop, with
//! the same error.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::channel::{Channel, Stops, Wait, check_release, decode, encode};
use super::health::Health;
use crate::error::{Error, Result, ensure, error};
use crate::identity::this_build;

pub struct Meeting {
    /// Or why it broke.
    channel: Result<Box<dyn Channel>>,
    pub timeout: Duration,
    /// Once it is set, an abort or a departure ends a step.
    pub health: Option<Arc<Health>>,
}

impl Stops for Health {
    fn check_own(&self) -> Result<()> {
        self.check_still_member()
    }

    fn check_peers(&self) -> Result<()> {
        self.check_all_present()
    }
}

impl Meeting {
    pub fn new(channel: Box<dyn Channel>, timeout: Duration) -> Self {
        Self { channel: Ok(channel), timeout, health: None }
    }

    pub fn passes_descriptors(&self) -> bool {
        self.channel.as_ref().is_ok_and(|channel| channel.passes_descriptors())
    }

    /// Every rank's value and descriptor, or the lowest rank's failure. `step` completes "could not".
    pub fn pass<T: Serialize + DeserializeOwned>(
        &mut self,
        step: &str,
        mine: Result<T>,
        descriptor: Option<BorrowedFd>,
    ) -> Result<Vec<(T, Option<OwnedFd>)>> {
        let channel = self.channel.as_mut().map_err(|broken| broken.clone())?;
        let message = encode(&(this_build(), step, mine.map_err(Error::clipped)));
        let stops = self.health.as_deref().map(|health| health as _);
        let parcels = channel.all_gather(&message, descriptor, &Wait::new(self.timeout, stops));
        let parcels = parcels.map_err(|cause| cause.within(&format!("the ranks could not {step}")));
        let parcels = parcels.inspect_err(|failure| self.channel = Err(failure.clone()))?;

        let (mut first_step, mut results) = (None, Vec::new());
        for (rank, parcel) in (0..).zip(parcels) {
            let ((release, theirs), rest) = decode::<(String, String)>(&parcel.bytes)?;
            check_release(rank, &release)?;
            let first = first_step.get_or_insert(theirs.clone());
            ensure!(
                *first == theirs,
                Mismatch,
                "rank 0 is trying to {first}, but rank {rank} to {theirs}"
            );
            results.push((rank, rest.to_vec(), parcel.descriptor));
        }
        let open =
            |(rank, bytes, descriptor): (u32, Vec<u8>, _)| match decode::<Result<T>>(&bytes)?.0 {
                Ok(value) => Ok((value, descriptor)),
                Err(cause) => Err(cause.within(&format!("rank {rank} could not {step}"))),
            };
        results.into_iter().map(open).collect()
    }

    pub fn share<T: Serialize + DeserializeOwned>(
        &mut self,
        step: &str,
        mine: Result<T>,
    ) -> Result<Vec<T>> {
        Ok(self.pass(step, mine, None)?.into_iter().map(|(value, _)| value).collect())
    }

    /// This rank's own value, if every rank has one.
    pub fn vote<T>(&mut self, step: &str, mine: Result<T>) -> Result<T> {
        self.share(step, mine.as_ref().map(drop).map_err(Error::clone))?;
        mine
    }

    /// Refuses a value that is not alike on all ranks.
    pub fn agree<T: Serialize + DeserializeOwned + PartialEq + std::fmt::Debug>(
        &mut self,
        step: &str,
        mine: Result<T>,
    ) -> Result<T> {
        let mut all = self.share(step, mine)?;
        if let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) {
            let (first, theirs) = (&all[0], &all[rank]);
            return Err(error!(
                Mismatch,
                "the ranks could not {step}: rank 0 has {first:?}, and rank {rank} has {theirs:?}"
            ));
        }
        Ok(all.swap_remove(0))
    }
}
