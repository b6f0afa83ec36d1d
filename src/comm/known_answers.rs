//! Every kernel must give a known answer on the user's hardware before the group offers it.

use std::time::Duration;

use super::{Communicator, Layout};
use crate::algorithm::{Algorithm, Op};
use crate::dtype::Dtype;
use crate::error::{Error, Result, ensure};
use crate::fused::trials::Trial;
use crate::launch::Call;
use crate::platform::Link;
use crate::platform::abi::{MAX_RANKS, Offer};
use crate::select::table;

/// Elements in a shard. Whole packs take the instances for a fixed rank count, and the others do not.
const RAGGED: usize = 309;
const WHOLE: usize = 312;

/// An algorithm, what it runs on, and whether the ranks offer their arrays.
type Case = (Op, Algorithm, Dtype, usize, bool);
/// The ranks have just met, so a long wait means lost writes.
const PATIENCE: Duration = Duration::from_secs(20);

/// Whole numbers, so small that every dtype holds their sums exactly, in any order.
fn value(rank: usize, i: usize, salt: usize) -> i32 {
    (((i + 1) * (2 * rank + 3) * 40_503 + salt * 977) >> 7) as i32 % 15 - 7
}

impl Communicator {
    pub(super) fn check_known_answers(&mut self, timeout: Duration) -> Result<()> {
        self.health.watcher.set_timeout(timeout.min(PATIENCE));
        let rows = || table::ROWS.iter().filter_map(|row| Some((row.op, row.algorithm?)));
        let rows = || rows().filter(|row| !row.0.is_fused());
        // Ranks that take turns on one GPU need milliseconds a launch, so each row gets one dtype.
        let dtypes = [Dtype::Bf16, Dtype::Fp32, Dtype::Fp16, Dtype::I32].into_iter().cycle();
        let plain = rows().filter(|row| !row.1.uses_multicast()).zip(dtypes);
        let trials = plain.flat_map(|((op, algorithm), dtype)| {
            // Only the floats have instances of their own.
            let tuned = if dtype == Dtype::I32 { Dtype::Bf16 } else { dtype };
            [(op, algorithm, dtype, RAGGED, false), (op, algorithm, tuned, WHOLE, false)]
        });
        let zero_copy = [Algorithm::AllreduceTwoshot, Algorithm::AllreduceFlag]
            .map(|algorithm| (Op::Allreduce, algorithm, Dtype::Bf16, WHOLE, true));
        self.try_all("check its kernels", trials.chain(zero_copy))?;
        self.try_fused()?;

        if self.setting.multimem.is_ok() {
            let multimem = rows().filter(|row| row.1.uses_multicast());
            let trials = multimem.flat_map(|(op, algorithm)| {
                Dtype::TUNED.map(|dtype| (op, algorithm, dtype, RAGGED, false))
            });
            if let Err(failure) = self.try_all("check its multimem kernels", trials) {
                (self.multicast, self.setting.multimem) = (0, Err(failure.to_string()));
                self.start_afresh()?;
            }
        }
        self.health.watcher.set_timeout(timeout);
        Ok(())
    }

    fn try_all(&self, step: &str, trials: impl Iterator<Item = Case>) -> Result<()> {
        // A wrong answer does not end the trials, or the peers would wait for this rank.
        let outcomes: Vec<_> =
            trials.enumerate().map(|(salt, case)| self.try_one(case, salt)).collect();
        let outcome: Result<()> = outcomes.into_iter().collect();
        self.peers.lock().meeting.vote(step, outcome.map_err(Error::into_unsupported))
    }

    fn try_fused(&self) -> Result<()> {
        let (start, me) = (self.workspace.start, self.rank as usize);
        let trial =
            || Trial { group: self.group(), side: &*self.health.side, free: start + Layout::TRIAL };
        let sum = |i| (0..self.inboxes.len()).map(|rank| value(rank, i, 0)).sum();
        // SAFETY: the room for trials and the tally lie in the workspace. Both run, as in `try_all`.
        let outcome = unsafe {
            trial().rmsnorm(|i| value(me, i, 0), sum).and(trial().sampler(start + Layout::TALLY))
        };
        let outcome = outcome.map_err(Error::into_unsupported);
        self.peers.lock().meeting.vote("check its fused kernels", outcome)
    }

    fn try_one(&self, (op, algorithm, dtype, shard, shared): Case, salt: usize) -> Result<()> {
        let (me, world) = (self.rank as usize, self.inboxes.len());
        let sum = |i| (0..world).map(|rank| value(rank, i, salt)).sum();
        let (given, counted, expected) = match op {
            Op::Allreduce => {
                (world * shard, world * shard, dtype.encode((0..world * shard).map(sum)))
            }
            Op::ReduceScatter => {
                (world * shard, shard, dtype.encode((me * shard..(me + 1) * shard).map(sum)))
            }
            Op::AllGather => (
                shard,
                shard,
                dtype.encode((0..world * shard).map(|i| value(i / shard, i % shard, salt))),
            ),
            Op::Broadcast => (shard, shard, dtype.encode((0..shard).map(|i| value(0, i, salt)))),
            Op::AllreduceRmsnorm | Op::SampleTop32 => unreachable!("they have trials of their own"),
        };
        let arrays = |workspace: u64| Offer {
            input: workspace + Layout::TRIAL,
            output: workspace + Layout::TRIAL + Layout::TRIAL_BYTES,
        };
        let mut offers = [Offer::default(); MAX_RANKS];
        let at_peers = self.workspace.at_peers.iter().flatten().filter(|_| shared);
        offers.iter_mut().zip(at_peers).for_each(|(offer, &workspace)| *offer = arrays(workspace));
        let Offer { input, output } = arrays(self.workspace.start);
        let call = Call {
            offers: Some(&offers),
            ..Call::new(algorithm, dtype, input, output, counted as u64 * dtype.size())
        };

        let mut got = vec![0xff; expected.len()];
        // SAFETY: the arrays lie in the workspace, and `read` waits for the kernel.
        unsafe {
            self.health.side.write(output, &got)?;
            let given = dtype.encode((0..given).map(|i| value(me, i, salt)));
            self.health.side.write(if op == Op::Broadcast { output } else { input }, &given)?;
            self.group().launch(&call, self.health.side.stream())?;
            self.health.side.read(output, &mut got)?;
        }
        self.check().map_err(|cause| match self.setting.costs.link {
            Link::Shared => {
                cause.within("ranks in one process on one GPU need CUDA_DEVICE_MAX_CONNECTIONS=32")
            }
            _ => cause,
        })?;
        ensure!(
            got == expected,
            Unsupported,
            "{} gave a wrong {} answer",
            algorithm.name(),
            dtype.name()
        );
        Ok(())
    }

    /// Follows a vote, so no rank's kernel is running.
    fn start_afresh(&self) -> Result<()> {
        // SAFETY: it lies in this rank's workspace.
        let zeroed = unsafe {
            self.health
                .side
                .zero(self.workspace.start + Layout::SEQ, self.layout.scratch - Layout::SEQ)
        };
        self.health.watcher.forget_fault();
        self.peers.lock().meeting.vote("do without multicast", zeroed)
    }
}
