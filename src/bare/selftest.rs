//! Known answers, once for each device.
//!
//! Bare ranks never meet on the host, so a rank tests alone: with two ranks both lanes are lane 0,
//! and a rank that names itself as its peer sums its input with itself through the real protocol.

use std::collections::HashMap;
use std::time::Duration;

use once_cell::sync::Lazy;
use parking_lot::Mutex;

use crate::algorithm::Algorithm;
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::fused::trials::Trial;
use crate::launch::{Call, Group, Program, Watcher, control_bytes};
use crate::platform::Device;
use crate::platform::abi::{Inbox, MAX_BLOCKS};

const ROOM: u64 = 32 << 10;
/// Each is more than one step's worth. Only whole packs take the instances for two ranks.
const LENGTHS: [u64; 2] = [ROOM - 4, ROOM];

/// The device's kernels, if they load and give the right answers.
pub fn verdict(device: &'static dyn Device) -> Result<&'static Program> {
    static VERDICTS: Lazy<Mutex<HashMap<u64, Result<&Program>>>> = Lazy::new(Mutex::default);
    let mut verdicts = VERDICTS.lock();
    let verdict = verdicts.get(&device.id()).cloned().unwrap_or_else(|| run(device));
    // Memory may be free next time.
    if !verdict.as_ref().is_err_and(|cause| cause.kind() == crate::ErrorKind::OutOfMemory) {
        verdicts.insert(device.id(), verdict.clone());
    }
    verdict
}

fn run(device: &'static dyn Device) -> Result<&'static Program> {
    let program = Program::on(device)?;
    let control = control_bytes(1, ROOM);
    let (memory, _) = device.allocate(control + 4 * ROOM + 4 * MAX_BLOCKS as u64)?;
    let [scratch, input, output, seq] = [0, 2, 3, 4].map(|k| memory.address() + control + k * ROOM);
    let (watcher, side) =
        (Watcher::new(device, Duration::from_secs(5), true)?, device.side_stream()?);
    let inboxes = &[Inbox { control: memory.address(), scratch }; 2];
    let group = Group {
        program,
        watcher: &watcher,
        rank: 0,
        inboxes,
        sharers: 1,
        multicast: 0,
        seq,
        stage_bytes: ROOM,
        slot_bytes: ROOM,
        trims_argument: false,
    };

    for (dtype, bytes) in Dtype::TUNED.into_iter().flat_map(|dtype| LENGTHS.map(|n| (dtype, n))) {
        let (given, expected) = known_answer(dtype, bytes);
        for algorithm in [Algorithm::AllreduceLamport, Algorithm::AllreduceFlag] {
            let mut got = vec![0; expected.len()];
            // SAFETY: every range lies in `memory`, and `read` waits for the kernel.
            unsafe {
                side.write(input, &given)?;
                side.zero(output, bytes)?;
                group.launch(&Call::new(algorithm, dtype, input, output, bytes), side.stream())?;
                side.read(output, &mut got)?;
            }
            watcher.check()?;
            ensure!(
                got == expected,
                Unsupported,
                "{} gave a wrong {} sum",
                algorithm.name(),
                dtype.name()
            );
        }
    }
    let trial = || Trial { group, side: &*side, free: input };
    let value = |i| i as i32 % 15 - 7;
    // SAFETY: the input's room is free again.
    unsafe { trial().wht6().and_then(|()| trial().rmsnorm(value, |i| 2 * value(i))) }?;
    Ok(program)
}

/// Normal numbers, and their doubles: the same bits with one more in the exponent.
fn known_answer(dtype: Dtype, length: u64) -> (Vec<u8>, Vec<u8>) {
    let (exponent_ones, exponent_tops): (u32, u32) = match dtype {
        Dtype::Bf16 => (0x0080_0080, 0x4000_4000),
        Dtype::Fp16 => (0x0400_0400, 0x4000_4000),
        _ => (0x0080_0000, 0x4000_0000),
    };
    let word = |i: u32| i.wrapping_mul(0x9e37_79b1) & !exponent_tops | exponent_ones;
    let bytes =
        |add: u32| (0..length as u32 / 4).flat_map(|i| (word(i) + add).to_le_bytes()).collect();
    (bytes(0), bytes(exponent_ones))
}
