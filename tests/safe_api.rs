//! The safe Rust API, with threads as ranks.

use std::ops::ControlFlow;
use std::thread;
use std::time::Duration;

use r4d::{Broadcast, Communicator, Config, Dtype, ErrorKind, Op, Place, Reduce};

const WORLD: u32 = 3;
const LENGTH: usize = 30_003;

fn input(rank: u32) -> Vec<i64> {
    let mut random = fastrand::Rng::with_seed(rank.into());
    (0..LENGTH).map(|_| random.i64(..)).collect()
}

fn total() -> Vec<i64> {
    let add = |a: Vec<i64>, b: Vec<i64>| a.iter().zip(b).map(|(a, b)| a.wrapping_add(b)).collect();
    (0..WORLD).map(input).reduce(add).unwrap()
}

fn on_each_rank(
    test: &str,
    place: Place,
    body: impl Fn(&mut Communicator) -> r4d::Result<()> + Sync,
) {
    let (name, body) = (&format!("{test} {place:?} {}", std::process::id()), &body);
    thread::scope(|scope| {
        for rank in 0..WORLD {
            scope.spawn(move || {
                let mut config = Config::new(rank, WORLD, place);
                config.timeout = Some(Duration::from_secs(20));
                body(&mut Communicator::rendezvous(&config, name).unwrap()).unwrap();
            });
        }
    });
}

fn buffers(comm: &mut Communicator) -> r4d::Result<()> {
    let (mut whole, mut shard) = (comm.empty::<i64>(LENGTH)?, comm.empty::<i64>(LENGTH / 3)?);
    whole.write(&input(comm.rank()))?;
    shard.write(&[-1; LENGTH / 3])?;
    comm.reduce_scatter(&whole, &mut shard, Reduce::Sum)?;
    comm.all_gather(&shard, &mut whole)?;
    assert_eq!(whole.to_vec()?, total());

    whole.write(&input(comm.rank()))?;
    comm.all_reduce_in_place(&mut whole, Reduce::Sum)?;
    assert_eq!(whole.to_vec()?, total());
    comm.barrier()
}

#[test]
fn buffers_on_the_cpu() {
    on_each_rank("buffers", Place::Cpu, buffers);
}

#[test]
#[ignore = "needs a GPU"]
fn buffers_on_a_gpu() {
    on_each_rank("buffers", Place::Gpu(None), buffers);
}

#[test]
fn slices_on_the_cpu() {
    on_each_rank("slices", Place::Cpu, |comm| {
        let (mut mine, mut out) = (input(comm.rank()), vec![-1; LENGTH]);
        let refused = comm.all_reduce(&mine[..], &mut out[1..], Reduce::Sum).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::InvalidArgument);
        comm.all_reduce(&mine[..], &mut out[..], Reduce::Sum)?;
        assert_eq!(out, total());
        assert_eq!(
            comm.select(Op::Allreduce, Dtype::I64, 1, Reduce::Sum),
            Some("allreduce_lamport")
        );

        let mut seen = Vec::new();
        let mut progress = |now: r4d::Progress| {
            seen.push(now.completed_elements);
            ControlFlow::Continue(())
        };
        let options = Broadcast {
            root: 2,
            max_chunk_bytes: Some(160_000),
            progress: Some(&mut progress),
            ..Broadcast::default()
        };
        comm.broadcast(&mut mine[..], options)?;
        assert_eq!((mine, seen), (input(2), vec![0, 20_000, 30_003]));
        Ok(())
    });
}
