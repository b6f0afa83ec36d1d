//! The one-shot all-reduce on a host's buffers.

use std::sync::Arc;

use super::buffers::{Buffer, Lookup, Origin};
use super::{AR_MAX_BLOCKS, FLAG_BYTES_PER_PEER, STAGE_BYTES, world_of_flags};
use crate::algorithm::Algorithm;
use crate::dtype::Dtype;
use crate::error::{Result, ensure, error};
use crate::launch::{Array, Call, Group};
use crate::platform::abi::{Inbox, PACK_BYTES};
use crate::platform::{Platform, Stream};

/// A pointer, with the name that the entry point gives it.
pub type Named = (&'static str, u64);

/// One rank's buffers in a group of `W`: its own first, then its peers' in rank order.
pub struct Buffers<const W: usize> {
    pub scratch: [Named; W],
    pub flags: [Named; W],
    pub seq: u64,
    pub slot16: i64,
    pub rank: i64,
}

pub struct Message {
    pub input: u64,
    pub output: u64,
    pub numel: i64,
    pub dtype: i64,
}

/// # Safety
/// As far as the platform cannot check them, the arrays and `seq` are valid until the kernel ends.
pub unsafe fn oneshot<const W: usize>(
    buffers: &Buffers<W>,
    message: &Message,
    stream: Stream,
) -> Result<()> {
    let &Buffers { rank, slot16, .. } = buffers;
    ensure!(
        (0..W as i64).contains(&rank),
        InvalidArgument,
        "rank is {rank}; it must be from 0 to {}",
        W - 1
    );
    ensure!(slot16 > 0, InvalidArgument, "slot16 is {slot16}; it must be max_bytes / 16");
    let slot_bytes = (slot16 as u64).saturating_mul(PACK_BYTES);
    let [scratch, flags] = buffers.find(slot_bytes)?;
    let Origin::Allocated { program, watcher: Some(watcher), .. } = &flags[0].origin else {
        unreachable!("own flags have a watcher")
    };
    let (program, device) = (program.clone()?, flags[0].device);

    let dtype = Dtype::try_from(message.dtype).ok().filter(|dtype| Dtype::TUNED.contains(dtype));
    let Some(dtype) = dtype else {
        return Err(error!(
            InvalidArgument,
            "dtype is {}; it must be 0 (bf16), 1 (fp16) or 2 (fp32)", message.dtype
        ));
    };
    ensure!(message.numel >= 0, InvalidArgument, "numel is {}", message.numel);
    let numel = message.numel as u64;
    ensure!(
        numel <= slot_bytes / dtype.size(),
        Unsupported,
        "{numel} elements of {} do not fit a slot of {slot_bytes} bytes; use a larger max_bytes, or fall back",
        dtype.name()
    );
    let input = Array::checked(device, "inp", message.input, numel, dtype, stream)?;
    let output = Array::checked(device, "out", message.output, numel, dtype, stream)?;
    let seq = Array::checked(device, "seq", buffers.seq, AR_MAX_BLOCKS, Dtype::I32, stream)?;
    input.check_in_place_or_apart(&output, 0)?;
    let own = [(&scratch[0], "my_scratch"), (&flags[0], "my_flags")].map(|(buffer, name)| Array {
        name,
        address: buffer.address,
        bytes: buffer.bytes,
    });
    for array in [&input, &output] {
        array.check_apart(&seq)?;
    }
    for array in [&input, &output, &seq] {
        own.iter().try_for_each(|ours| array.check_apart(ours))?;
    }

    let mut inboxes: [Inbox; W] = std::array::from_fn(|i| Inbox {
        control: flags[i].address + flags[i].bytes,
        scratch: scratch[i].address,
    });
    inboxes[..=rank as usize].rotate_left(1);
    let (rank, seq) = (rank as u32, seq.address);
    let group = Group {
        program,
        watcher,
        rank,
        inboxes: &inboxes,
        multicast: 0,
        seq,
        stage_bytes: STAGE_BYTES,
        slot_bytes,
    };
    let algorithm = algorithm_for(device.platform(), W, input.bytes);
    let call = Call::new(algorithm, dtype, input.address, output.address, input.bytes);
    // SAFETY: the buffers were checked, and freeing one waits for the device.
    unsafe { group.launch(&call, stream) }
}

/// Bare ranks agree on nothing beforehand, so this may depend on nothing else.
fn algorithm_for(platform: Platform, world: usize, bytes: u64) -> Algorithm {
    let lamport_limit = match platform {
        Platform::Host => 4 << 10,
        _ => STAGE_BYTES,
    };
    match world {
        _ if bytes <= lamport_limit => Algorithm::AllreduceLamport,
        // Two-shot saves a third of the bytes on the wire, but needs ranks that know their numbers.
        3 => Algorithm::AllreduceTwoshot,
        _ => Algorithm::AllreduceFlag,
    }
}

impl<const W: usize> Buffers<W> {
    /// The scratch and the flags, once their sizes prove right.
    fn find(&self, slot_bytes: u64) -> Result<[[Arc<Buffer>; W]; 2]> {
        let lookup = Lookup::new();
        let find = |pointers: &[Named; W]| {
            array_util::try_from_fn(|i| match pointers[i] {
                (name, address) if i == 0 => lookup.own(name, address),
                (name, address) => lookup.peer(name, address),
            })
        };
        let (scratch, flags): ([_; W], [_; W]) = (find(&self.scratch)?, find(&self.flags)?);
        drop(lookup);

        let peers = W as u64 - 1;
        for ((name, _), buffer) in self.flags.iter().zip(&flags) {
            ensure!(
                world_of_flags(buffer.bytes) == Some(W as u64),
                InvalidArgument,
                "{name} has {} bytes{}, but the {W}-rank entry needs flags of {}",
                buffer.bytes,
                world_of_flags(buffer.bytes)
                    .map(|world| format!(", the size for {world} ranks"))
                    .unwrap_or_default(),
                peers * FLAG_BYTES_PER_PEER
            );
        }
        let needed = slot_bytes.saturating_mul(2 * peers);
        for ((name, _), buffer) in self.scratch.iter().zip(&scratch) {
            ensure!(
                buffer.bytes >= needed,
                InvalidArgument,
                "{name} has {} bytes, but {W} ranks with slot16 = {} need {needed}",
                buffer.bytes,
                self.slot16
            );
        }
        let all = || self.scratch.iter().chain(&self.flags);
        for (i, (name, address)) in all().enumerate() {
            if let Some((twin, _)) = all().take(i).find(|(_, other)| other == address) {
                return Err(error!(InvalidArgument, "{twin} and {name} are the same buffer"));
            }
        }
        Ok([scratch, flags])
    }
}
