"""GPU programs that call NCCL and never r4d. `profile_on_r4d` runs one under `python -m r4d run`.

Each rank checks its results, and gives the counts of the kernels in its profile. Inputs are whole
numbers, whose sums are exact in any order.
"""

import collections
import contextlib
import ctypes
import json
import sys

from programs import ROOT, output
from r4d.testing.ranks import run_ranks

# For ranks that share a GPU, and to keep NCCL on loopback.
SETTINGS = {
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_MAX_CTAS": "32",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
}
COUNT = 2048


def profile_on_r4d(host, world, *arguments, **settings):
    program = sys.executable, __file__, host.__name__, str(world), *arguments
    printed = output(sys.executable, "-m", "r4d", "run", "--", *program, timeout=280, **settings)
    return json.loads(printed.splitlines()[-1])


@contextlib.contextmanager
def profiled():
    import torch

    kernels = collections.Counter()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield kernels
        torch.cuda.synchronize()
    on_gpu = torch.autograd.DeviceType.CUDA
    kernels.update(event.name for event in profile.events() if event.device_type == on_gpu)


def check_collectives(me, device, all_reduce, all_gather, reduce_scatter, broadcast):
    """Each function takes an output and an input. The all-reduce runs three times in all."""
    import torch

    def inputs(seed):
        generator = torch.Generator().manual_seed(seed)
        everyones = torch.randint(-20, 21, (me.world, me.world * COUNT), generator=generator)
        return everyones, everyones[me.rank].to(device, torch.bfloat16)

    def poisoned(expected):
        return torch.full(expected.shape, torch.nan, dtype=torch.bfloat16, device=device)

    for seed, (collective, reference) in enumerate(
        [
            (all_reduce, lambda everyones: everyones.sum(0)),
            (all_gather, lambda everyones: everyones.flatten()),
            (reduce_scatter, lambda everyones: everyones.sum(0).view(me.world, -1)[me.rank]),
            (broadcast, lambda everyones: everyones[0]),
        ]
    ):
        everyones, x = inputs(seed)
        collective(y := poisoned(reference(everyones)), x)
        assert torch.equal(y.cpu().double(), reference(everyones).double()), seed

    graph, y = torch.cuda.CUDAGraph(), poisoned(x)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        all_reduce(y, x)
    for seed in (10, 11):
        everyones, mine = inputs(seed)
        x.copy_(mine), y.fill_(torch.nan)
        graph.replay()
        assert torch.equal(y.cpu().double(), everyones.sum(0).double()), seed
    graph.reset()


def pytorch(me, folder):
    # Before PyTorch, whose own NCCL may be too old to let ranks share a GPU.
    ctypes.CDLL("libnccl.so.2")
    import torch.distributed as dist

    from r4d.testing.torch_group import join

    device = join(me, folder, "nccl")
    # The first call sets r4d up, and its self-test must stay out of the profile.
    dist.barrier(device_ids=[device.index])
    with profiled() as kernels:
        check_collectives(
            me,
            device,
            lambda y, x: dist.all_reduce(y.copy_(x)),
            dist.all_gather_into_tensor,
            lambda y, x: dist.reduce_scatter_tensor(y, x, async_op=True).wait(),
            lambda y, x: dist.broadcast(y.copy_(x), 0),
        )
    dist.destroy_process_group()
    return kernels


def pynccl(me, folder):
    import torch.distributed as dist
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator

    from r4d.testing.torch_group import join

    device = join(me, folder, "gloo")
    comm = PyNcclCommunicator(dist.group.WORLD, device)
    assert not comm.disabled
    with profiled() as kernels:
        check_collectives(
            me,
            device,
            lambda y, x: comm.all_reduce(x, y),
            comm.all_gather,
            comm.reduce_scatter,
            lambda y, x: comm.broadcast(y.copy_(x), 0),
        )
    comm.destroy()
    return kernels


def c_program(_, ranks):
    # Before PyTorch, so that its NCCL is the one on LD_LIBRARY_PATH.
    program = ctypes.CDLL(ROOT / "build/test_nccl_host.so")
    program.start(int(ranks))
    program.run()
    with profiled() as kernels:
        assert program.run() == 7 * int(ranks)
    return kernels


def count_by_op(kernels):
    """How many of r4d's kernels ran for each of the three ops, and whether any of NCCL's did."""
    ops = "allreduce", "all_gather", "reduce_scatter"
    ours = [sum(n for name, n in kernels.items() if name.startswith(op)) for op in ops]
    return *ours, any(name.startswith("ncclDev") for name in kernels)


if __name__ == "__main__":
    name, world, *arguments = sys.argv[1:]
    print(json.dumps(run_ranks(globals()[name], int(world), *arguments, on_gpu=True)))
