//! One round of the application's own all-gather, which gives the ranks a private rendezvous.

use serde::{Deserialize, Serialize};

use super::connection::{check_peer_build, decode, encode};
use crate::error::{Result, ensure};
use crate::identity;

/// This is the same in every release, since the application's all-gather needs equal lengths.
pub const INTRODUCTION_BYTES: usize = 256;

/// The application's all-gather: from this rank's bytes to every rank's, joined in rank order.
pub type Exchange<'a> = dyn FnMut(&[u8]) -> Result<Vec<u8>> + 'a;

/// A message holds the name of the build, and then this.
#[derive(Serialize, Deserialize)]
struct Introduction {
    rank: u32,
    world: u32,
    machine: String,
    secret: [u64; 2],
}

pub fn rendezvous(exchange: &mut Exchange, rank: u32, world: u32) -> Result<String> {
    let (machine, secret) = (identity::this_machine()?, [identity::random()?, identity::random()?]);
    let mut mine = encode(&(identity::this_build(), Introduction { rank, world, machine, secret }));
    mine.resize(INTRODUCTION_BYTES, 0);
    let (all, expected) = (exchange(&mine)?, world as usize * INTRODUCTION_BYTES);
    ensure!(
        all.len() == expected,
        InvalidArgument,
        "the exchange gave {} bytes, but {world} ranks make {expected}",
        all.len()
    );

    let mut everyone = Vec::<Introduction>::new();
    for (place, bytes) in (0..).zip(all.chunks(INTRODUCTION_BYTES)) {
        let (build, rest) = decode::<String>(bytes)?;
        check_peer_build(place, &build)?;
        everyone.push(decode(rest)?.0);
        let (first, theirs) = (&everyone[0], &everyone[place as usize]);
        ensure!(
            (theirs.rank, theirs.world) == (place, world),
            Mismatch,
            "place {place} of {world} in the exchange holds rank {} of {}",
            theirs.rank,
            theirs.world
        );
        ensure!(
            theirs.machine == first.machine,
            Unsupported,
            "ranks 0 and {place} are on different machines, or differ in user, network namespace or R4D_HOST_ID"
        );
    }
    Ok(format!("{:x?}", everyone[0].secret))
}
