"""`init_process_group("r4d")`, with gloo inside on the CPU, and NCCL on a GPU."""

import ast
import os
import re
import sys

import pytest

import r4d
from programs import output

torch = pytest.importorskip("torch")
import torch.distributed as dist  # noqa: E402
import torch.distributed._functional_collectives as functional  # noqa: E402
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh  # noqa: E402

from r4d.testing.torch_group import join  # noqa: E402
from r4d.torch import Collectives, counts  # noqa: E402
from r4d.torch.machines import Settings  # noqa: E402
from r4d.torch.router import Router  # noqa: E402
from torch_fixture import exact_sum, gather, random_inputs, same_bits  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def routes(call, *arguments, **keywords):
    """How many calls r4d and the fallback get while `call` runs."""
    before = counts()
    call(*arguments, **keywords)
    return tuple(counts()[route] - before[route] for route in ("r4d", "fallback"))


def poisoned(like):
    return torch.full_like(like, torch.nan)


def served(me, folder):
    device, world = join(me, folder, "r4d"), me.world
    assert dist.get_backend() == dist.group.WORLD.name() == "r4d"
    inputs = random_inputs(0, world, (2 * world, 37), torch.bfloat16, device)
    x, total, joined = inputs[me.rank], exact_sum(inputs), torch.cat(inputs)
    shard = total.chunk(world)[me.rank]

    # Only one rank's tensor is strided, or needs a gradient.
    for y in (x.T.contiguous().T if me.rank else x.clone(), x.clone().requires_grad_(not me.rank)):
        assert routes(dist.all_reduce, y) == (1, 0) and same_bits(y.detach(), total)
    assert routes(dist.all_reduce, y := x.clone(), dist.ReduceOp.MAX) == (1, 0)
    assert same_bits(y, torch.stack(inputs).amax(0))
    assert routes(dist.all_gather_into_tensor, y := poisoned(joined), x) == (1, 0)
    assert same_bits(y, joined)
    assert routes(dist.reduce_scatter_tensor, y := poisoned(shard), x) == (1, 0)
    assert same_bits(y, shard)
    assert routes(dist.broadcast, y := x.clone(), 1) in [(1, 0), (0, 1)]
    assert same_bits(y, inputs[1])

    exchanged = torch.cat([each.chunk(world)[me.rank] for each in inputs])
    assert routes(dist.all_to_all_single, y := poisoned(x), x) == (1, 0) and same_bits(y, exchanged)
    for sizes in [2] * world, [5, 0, 1]:
        shards = [each[:rows] for each, rows in zip(inputs, sizes, strict=True)]
        assert routes(dist.all_gather, ys := [*map(poisoned, shards)], shards[me.rank]) == (1, 0)
        assert all(map(same_bits, ys, shards))
        own = total.split(sizes)[me.rank]
        assert routes(dist.reduce_scatter, y := poisoned(own), [*x.split(sizes)]) == (1, 0)
        assert same_bits(y, own)
    assert gather(f"rank {me.rank}") == [f"rank {r}" for r in range(world)]

    # NCCL's in-place forms, and its stacked ones.
    own = (y := poisoned(joined)).chunk(world)[me.rank].copy_(x)
    dist.all_gather_into_tensor(y, own)
    assert same_bits(y, joined)
    dist.reduce_scatter_tensor(own := (y := x.clone()).chunk(world)[me.rank], y)
    assert same_bits(own, shard)
    dist.all_gather_into_tensor(y := poisoned(torch.stack(inputs)), x)
    assert same_bits(y, torch.stack(inputs))
    dist.reduce_scatter_tensor(y := poisoned(shard), x.view(world, 2, -1))
    assert same_bits(y, shard)

    pair = [x.clone(), x * 2]
    with dist._coalescing_manager():
        dist.all_reduce(pair[0]), dist.all_reduce(pair[1])
    assert same_bits(pair[0], total) and same_bits(pair[1], total * 2)
    dist.group.WORLD.allreduce(y := x.clone()).wait()
    assert same_bits(y, total)

    before = counts()
    assert same_bits(functional.all_reduce(x, "sum", dist.group.WORLD).wait(), total)
    assert same_bits(functional.all_gather_tensor(x, 0, dist.group.WORLD).wait(), joined)
    assert same_bits(functional.reduce_scatter_tensor(x, "sum", 0, dist.group.WORLD).wait(), shard)
    swapped = functional.all_to_all_single(x, None, None, dist.group.WORLD)
    assert same_bits(swapped.wait(), exchanged)
    # That function spells out its splits.
    assert counts() == {"r4d": before["r4d"] + 3, "fallback": before["fallback"] + 1}
    dist.destroy_process_group()


def test_r4d_takes_the_calls_that_it_serves(processes, tmp_path):
    processes.run(served, 3, tmp_path)


def the_rest(me, folder):
    device, rank, world = join(me, folder, "r4d"), me.rank, me.world
    inputs = [x.round() for x in random_inputs(1, world, (world, 5), torch.float32, device)]
    x, total = inputs[rank], sum(inputs)

    def blanks():
        return [poisoned(x) for _ in range(world)]

    assert routes(dist.all_reduce, y := x * 1j) == (1, 0) and torch.equal(y, total * 1j)
    assert routes(dist.all_reduce, y := x > 0, dist.ReduceOp.MAX) == (0, 1)
    assert torch.equal(y, torch.stack(inputs).amax(0) > 0)
    assert routes(dist.all_reduce, y := torch.tensor([1 << rank]), dist.ReduceOp.BOR) == (0, 1)
    assert y.item() == 2**world - 1
    assert routes(dist.reduce_scatter, y := x[0] > 9, list(x > 0), dist.ReduceOp.MAX) == (0, 1)
    assert torch.equal(y, torch.stack(inputs).amax(0)[rank] > 0)
    splits = [1] * world
    assert routes(dist.all_to_all_single, y := poisoned(x), x, splits, splits) == (0, 1)
    assert torch.equal(y, torch.stack(inputs)[:, rank])
    dist.reduce(y := x.clone(), 1)
    assert rank != 1 or torch.equal(y, total)
    dist.gather(x, ys := blanks() if rank == 0 else None, 0)
    assert rank or all(map(torch.equal, ys, inputs))
    dist.scatter(y := poisoned(x), inputs if rank == 2 else None, 2)
    assert torch.equal(y, x)
    ring = [(dist.isend, x, (rank + 1) % world), (dist.irecv, y := poisoned(x), (rank - 1) % world)]
    for work in dist.batch_isend_irecv(steps := [dist.P2POp(*step) for step in ring]):
        work.wait()
    # PyTorch before 2.15 makes an NCCL group call only on this very class.
    assert all(type(step.group) is dist.ProcessGroup for step in steps)
    assert torch.equal(y, inputs[rank - 1])
    dist.barrier()
    with pytest.raises((RuntimeError, ValueError), match="size"):
        dist.all_gather_into_tensor(x, x)
    dist.destroy_process_group()


def test_the_inner_backend_takes_the_rest(processes, tmp_path):
    processes.run(the_rest, 3, tmp_path)


def asynchronous(me, folder):
    device = join(me, folder, "r4d")
    inputs = random_inputs(2, me.world, 4096, torch.float32, device)
    side = torch.cuda.Stream() if device.type == "cuda" else None
    dist.all_reduce(inputs[0].clone())
    for finish in (lambda work: work.wait(), lambda work: work.get_future().wait()):
        if side and me.rank:
            # Rank 0's kernel then waits, so that an unordered read finds no sum.
            torch.cuda._sleep(200_000_000)
        work = dist.all_reduce(y := inputs[me.rank].clone(), async_op=True)
        with torch.cuda.stream(side):
            finish(work)
            assert same_bits(y.clone(), exact_sum(inputs))
        assert work.is_completed() and work.result()[0] is y

    model = torch.nn.Linear(4096, 1, bias=False, device=device)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    assert routes(wrapped(inputs[me.rank]).sum().backward) == (1, 0)
    assert same_bits(model.weight.grad[0], exact_sum(inputs) / 2)
    dist.destroy_process_group()


def test_asynchronous_calls_and_data_parallel_training(processes, tmp_path):
    processes.run(asynchronous, 2, tmp_path)


def on_a_mesh(me, folder):
    device = join(me, folder, "r4d")
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    inputs = random_inputs(3, 4, (6, 8), torch.float32, device)
    for name, members in [("tp", inputs[me.rank & 2 :][:2]), ("dp", inputs[me.rank & 1 :: 2])]:
        assert routes(
            dist.all_reduce, y := inputs[me.rank].clone(), group=mesh.get_group(name)
        ) == (1, 0)
        assert same_bits(y, exact_sum(members))
    assert not any(router.communicator for router in dist.group.WORLD._routers.values())

    x, weight = inputs[0], inputs[1].T.contiguous().requires_grad_()
    (x @ weight).square().sum().backward()
    sharded = distribute_tensor(weight.detach(), mesh["tp"], [Shard(0)]).requires_grad_()
    product = distribute_tensor(x, mesh["tp"], [Shard(1)]) @ sharded
    product.redistribute(placements=[Replicate()]).square().sum().backward()
    torch.testing.assert_close(sharded.grad.full_tensor(), weight.grad)

    def step(x):
        return functional.all_reduce(x * 2, "sum", mesh["tp"]) + 1

    fast = torch.compile(step, fullgraph=True, options={"compile_threads": 1})
    assert same_bits(fast(x), x * 4 + 1) and routes(fast, x) == (1, 0)

    with pytest.raises(r4d.InvalidArgument, match="the mesh has 2 dimensions"):
        Collectives(mesh)
    with Collectives(mesh["dp"]) as collectives:
        assert same_bits(collectives.all_reduce(inputs[me.rank]), exact_sum(members))

    os.environ["R4D_HOST_ID"] = f"machine {me.rank // 2}"
    spread = dist.new_group([0, 1, 2])
    if me.rank < 3:
        assert routes(dist.all_reduce, y := torch.ones(3, device=device), group=spread) == (0, 1)
        assert y.tolist() == [3, 3, 3]
    dist.destroy_process_group()


def test_subgroups_dtensor_compilation_and_a_group_that_spans_machines(processes, tmp_path):
    processes.run(on_a_mesh, 4, tmp_path)


def one_rank_stops(me, folder):
    device = join(me, folder, "r4d")
    dist.all_reduce(x := torch.ones(8, device=device))
    if me.rank == 0:
        with pytest.raises(r4d.PeerFailed, match="rank 1"):
            dist.all_reduce(x)
            dist.barrier()
    dist.destroy_process_group()


def test_a_rank_that_leaves_gives_its_peer_an_error(processes, tmp_path):
    processes.run(one_rank_stops, 2, tmp_path)


def test_transformers_decodes_a_real_model_as_the_unsplit_one_does(root):
    pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"
    loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    example = root / "examples/tensor_parallel.py", "--tokens=8"
    settings = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    printed = output(*torchrun, *loopback, *example, timeout=600, **settings)
    assert "Every rank's tokens are the unsplit model's." in printed
    calls = ast.literal_eval(re.findall(r"calls: (.*)", printed)[0])
    # Each of the 30 layers has two sums in each of the 8 steps.
    assert calls["r4d"] >= 480 and calls["fallback"] < 48


def two_routers(me, folder):
    device = join(me, folder)
    for shared in Settings(), Settings(exact=" True", deterministic="0", compress=" WHT6 "):
        for router in [Router(dist.group.WORLD, device, shared) for _ in range(2)]:
            router.start()
            assert router.communicator is not None
            router.close()


def test_two_routers_can_share_their_settings_as_a_groups_gpu_and_cpu_do(cpu, tmp_path):
    cpu.run(two_routers, 2, tmp_path)
