"""The communicator on torch tensors, streams and graphs, and beside NCCL."""

import gc

import pytest

import r4d

torch = pytest.importorskip("torch")
import torch.distributed as dist  # noqa: E402

from r4d.testing.torch_group import join  # noqa: E402
from torch_fixture import exact_sum, gather, random_inputs, same_bits  # noqa: E402


def tensors(me, folder):
    device = join(me, folder, "gloo")
    with r4d.Communicator(me.rank, me.world, device, exchange=gather) as comm:
        shape, dtype = (6 * 64, 4096), torch.bfloat16
        pool = torch.empty(3, *shape, dtype=dtype, device=device)
        comm.register(pool)
        for seed, x in enumerate(
            [torch.empty_like(pool[0]), pool[me.rank], comm.empty(shape, dtype)]
        ):
            assert (x.shape, x.dtype, x.device) == (shape, dtype, device)

            def step(x=x):
                shard = comm.reduce_scatter(x, op=dist.ReduceOp.SUM)
                return comm.all_gather(shard), comm.all_reduce(x, out=x)

            def load(seed, x=x):
                inputs = random_inputs(seed, me.world, shape, dtype, device)
                x.copy_(inputs[me.rank])
                return exact_sum(inputs)

            expected = load(seed)
            assert all(same_bits(result, expected) for result in step())
            if device.type == "cuda":
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    results = step()
                for replay in range(3):
                    expected = load(10 * seed + replay)
                    graph.replay()
                    assert all(same_bits(result, expected) for result in results)
        comm.unregister(pool)

        flags = torch.tensor([me.rank == 1] * 3, device=device)
        assert comm.broadcast(flags, root=1).tolist() == [True] * 3
        if device.type == "cuda":
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            gathered = comm.all_gather(flags, stream=side)
            side.synchronize()
            assert gathered.tolist() == [True] * 3 * me.world
            with pytest.raises(r4d.InvalidArgument, match="on the CPU"):
                comm.all_reduce(torch.ones(3))
        comm.check()
    gc.collect()
    assert same_bits(x, expected)
    me.barrier()


@pytest.mark.parametrize(
    "allocator", ["", pytest.param("expandable_segments:True", marks=pytest.mark.gpu)]
)
def test_tensors_eagerly_and_in_graphs(processes, allocator, tmp_path):
    processes.run(tensors, 3 if allocator else 2, tmp_path, PYTORCH_CUDA_ALLOC_CONF=allocator)


def beside_nccl(me, folder):
    device, nccl = join(me, folder, "gloo"), dist.new_group(backend="nccl")
    ops = [
        dist.ReduceOp.SUM,
        dist.ReduceOp.PRODUCT,
        dist.ReduceOp.MIN,
        dist.ReduceOp.MAX,
        dist.ReduceOp.AVG,
    ]
    torch.manual_seed(me.rank)
    with r4d.Communicator(me.rank, me.world, device, exchange=gather) as comm:
        for dtype in (torch.int8, torch.uint8, torch.int32, torch.int64):
            x = torch.randint(256, (3000 * dtype.itemsize,), dtype=torch.uint8, device=device).view(
                dtype
            )
            for op in ops:
                total, shard = x.clone(), x.new_empty(3000 // me.world)
                dist.all_reduce(total, op, nccl)
                dist.reduce_scatter_tensor(shard, x, op, nccl)
                assert torch.equal(comm.all_reduce(x, op=op), total), (dtype, op)
                assert torch.equal(comm.reduce_scatter(x, op=op), shard), (dtype, op)
            joined = x.new_empty(3000 * me.world)
            dist.all_gather_into_tensor(joined, x, nccl)
            assert torch.equal(comm.all_gather(x), joined)
    dist.destroy_process_group()


@pytest.mark.gpu
def test_integer_results_agree_with_nccl(gpu, tmp_path):
    gpu.run(beside_nccl, 3, tmp_path)
