//! Three CPU ranks, as threads, use the Rust API of release 0.1.0.

use std::ops::ControlFlow;
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

use r4d::{
    Adopted, Broadcast, Buffer, Communicator, Config, Data, Dtype, Element, Error, ErrorKind, Op,
    Place, Progress, Reduce, Request, Stream,
};

const WORLD: u32 = 3;
const LENGTH: usize = 3003;

fn input(rank: u32) -> Vec<i32> {
    let mut random = fastrand::Rng::with_seed(rank.into());
    (0..LENGTH).map(|_| random.i32(-1_000_000..1_000_000)).collect()
}

fn sums() -> Vec<i32> {
    let inputs: Vec<_> = (0..WORLD).map(input).collect();
    (0..LENGTH).map(|i| inputs.iter().map(|input| input[i]).sum()).collect()
}

fn config(rank: u32) -> Config {
    let mut config = Config::new(rank, WORLD, "cpu".parse::<Place>().unwrap());
    config.max_bytes = 1 << 16;
    config.timeout = Some(Duration::from_secs(20));
    config.exact = true;
    config.tuning = Some("link=cpu".to_owned());
    config
}

fn sum_in_place<T: Element>(
    comm: &mut Communicator,
    data: &mut (impl Data<T> + ?Sized),
) -> r4d::Result<()> {
    comm.all_reduce_in_place(data, Reduce::Sum)
}

fn safe_calls(comm: &mut Communicator) -> r4d::Result<()> {
    let (mine, mut out) = (input(comm.rank()), vec![-1; LENGTH]);
    comm.all_reduce(&mine[..], &mut out[..], Reduce::Sum)?;
    assert_eq!(out, sums());
    let refusal: Error = comm.all_reduce(&mine[..], &mut out[1..], Reduce::Sum).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidArgument);

    let mut whole: Buffer<i32> = comm.empty(LENGTH)?;
    let mut shard = comm.empty(LENGTH / comm.world_size() as usize)?;
    assert_ne!(whole.address(), 0);
    whole.write(&mine)?;
    comm.reduce_scatter(&whole, &mut shard, Reduce::Sum)?;
    comm.all_gather(&shard, &mut whole)?;
    assert_eq!(whole.to_vec()?, sums());
    whole.write(&mine)?;
    sum_in_place(comm, &mut whole)?;
    assert_eq!(whole.to_vec()?, sums());

    let (mut data, mut completed) = (mine, 0);
    let mut progress = |now: Progress| {
        completed = now.completed_elements;
        ControlFlow::Continue(())
    };
    let options = Broadcast {
        root: 1,
        max_chunk_bytes: Some(4096),
        start_element: 0,
        element_bytes: None,
        progress: Some(&mut progress),
    };
    comm.broadcast(&mut data[..], options)?;
    assert_eq!((data, completed), (input(1), LENGTH as u64));
    comm.barrier()?;
    comm.synchronize()?;
    comm.check()
}

fn raw_calls(comm: &Communicator) -> r4d::Result<()> {
    let (mut mine, mut out) = (input(comm.rank()), vec![-1; LENGTH]);
    let request = Request {
        op: Op::Allreduce,
        input: mine.as_ptr() as u64,
        output: out.as_mut_ptr() as u64,
        numel: LENGTH as u64,
        dtype: Dtype::I32,
        reduce: Reduce::Sum,
        kernel: comm.select(Op::Allreduce, Dtype::I32, 64, Reduce::Sum),
    };
    assert!(request.kernel.is_some_and(|name| name.starts_with(Op::Allreduce.name())));
    let (data, options) = (mine.as_mut_ptr() as u64, Broadcast::default());
    // SAFETY: both arrays hold LENGTH elements, and CPU calls finish before they return.
    unsafe {
        comm.register(request.output, 4 * LENGTH as u64)?;
        comm.enqueue(&request, Stream(0))?;
        comm.unregister(request.output)?;
        comm.enqueue_broadcast(data, LENGTH as u64, Dtype::I32, options, Stream::default())?;
        comm.enqueue_barrier(Stream(0))?;
    }
    assert_eq!((out, mine), (sums(), input(0)));
    Ok(())
}

fn on_each_rank(create: impl Fn(&Config) -> r4d::Result<Communicator> + Sync) {
    thread::scope(|scope| {
        for rank in 0..WORLD {
            let create = &create;
            scope.spawn(move || {
                let mut comm = create(&config(rank)).unwrap();
                safe_calls(&mut comm).unwrap();
                raw_calls(&comm).unwrap();
            });
        }
    });
}

#[test]
fn by_rendezvous() {
    const { assert!(r4d::ABI_VERSION >= 2 && !r4d::VERSION.is_empty()) };
    let name = format!("released Rust {}", std::process::id());
    on_each_rank(|config| Communicator::rendezvous(config, &name));
}

#[test]
fn by_exchange() {
    let (board, barrier) = (Mutex::new(vec![Vec::new(); 3]), Barrier::new(3));
    on_each_rank(|config| {
        Communicator::exchange(config, &mut |mine: &[u8]| {
            board.lock().unwrap()[config.rank as usize] = mine.to_vec();
            barrier.wait();
            Ok(board.lock().unwrap().concat())
        })
    });
}

#[test]
fn on_adopted_buffers() {
    let bytes = config(0).workspace_bytes().unwrap();
    let mut memory = vec![vec![0u128; bytes.div_ceil(16) as usize]; 3];
    let buffers: Vec<_> = memory.iter_mut().map(|buffer| buffer.as_mut_ptr() as u64).collect();
    let adopted = Adopted { buffers: &buffers, bytes, multicast: 0 };
    // SAFETY: the buffers are zeroed, and outlive the communicators.
    on_each_rank(|config| unsafe { Communicator::adopt(config, adopted) });
}
