"""Three CPU ranks, as threads, use the Python API of release 0.1.0."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import r4d

WORLD = 3
INPUTS = np.random.default_rng().standard_normal((WORLD, 6, 64), np.float32)
SUMS = INPUTS[0] + INPUTS[1] + INPUTS[2]
KERNELS = {
    "all_reduce": ["lamport", "flag", "twoshot", "twoshot_lamport"],
    "reduce_scatter": ["lamport", "direct"],
    "all_gather": ["lamport", "lamport_multimem", "direct"],
}


def poisoned(like):
    return np.full_like(like, np.nan)


def collectives(comm):
    x, my_sums = INPUTS[comm.rank], np.split(SUMS, WORLD)[comm.rank]
    assert np.array_equal(comm.all_reduce(x), SUMS)
    assert np.array_equal(comm.all_reduce(x, poisoned(x), "max"), INPUTS.max(0))
    for name in KERNELS["all_reduce"]:
        out = comm.all_reduce(x, out=poisoned(x), op="sum", kernel=f"allreduce_{name}", stream=0)
        assert np.array_equal(out, SUMS)
    for name in KERNELS["reduce_scatter"]:
        out = comm.reduce_scatter(x, poisoned(my_sums), kernel=f"reduce_scatter_{name}")
        assert np.array_equal(out, my_sums)
    for name in KERNELS["all_gather"]:
        out = comm.all_gather(my_sums, poisoned(x), kernel=f"all_gather_{name}")
        assert np.array_equal(out, SUMS)

    out = poisoned(x)
    r4d.allreduce_twoshot(comm, x, out)
    assert np.array_equal(out, SUMS)

    seen = []
    out = comm.broadcast(x.copy(), root=2, max_chunk_bytes=1024, progress=seen.append)
    assert np.array_equal(out, INPUTS[2])
    assert seen[-1] == r4d.Progress(x.size, x.size, 2, 2)
    comm.barrier()


def shared_memory(comm):
    shared, out = comm.empty(SUMS.shape, np.float32), poisoned(SUMS)
    shared[:] = INPUTS[comm.rank]
    comm.register(out)
    comm.all_reduce(r4d.Array.at(shared.ctypes.data, SUMS.shape, "float32", -1), out)
    assert np.array_equal(out, SUMS)
    comm.unregister(out)
    comm.unregister(shared)


def fused(comm):
    halves = INPUTS.astype(np.float16)
    residual, weight = halves[0, ::-1].copy(), halves[1, 0]
    out, new_residual, scale = comm.allreduce_rmsnorm(halves[comm.rank], residual, weight, eps=1e-6)
    v = halves.astype(np.float64).sum(0) + residual
    assert np.allclose(new_residual, v, atol=1e-2) and scale is None
    assert np.allclose(out, v * weight / np.sqrt((v * v).mean(1, keepdims=True)), atol=2e-2)

    sampled = comm.sample_top32(
        INPUTS[comm.rank],
        vocab_offset=64 * comm.rank,
        keys=np.zeros((6, 3), np.int64),
        sample=np.zeros(6, bool),
        temperature=0.7,
    )
    assert np.array_equal(sampled.token, np.hstack(INPUTS).argmax(1)) and not sampled.error.any()


def run_rank(rank):
    options = {"max_bytes": 1 << 20, "timeout": 20, "exact": True, "tuning": "link=cpu"}
    with r4d.Communicator(rank, WORLD, "cpu", rendezvous=f"py {os.getpid()}", **options) as comm:
        assert (comm.world_size, comm.device, comm.link) == (WORLD, "cpu", "cpu")
        assert comm.workspace_bytes == r4d.workspace_bytes(WORLD, "cpu", 1 << 20)
        kernel = comm.select("allreduce", dtype="fp32", numel=64)
        assert any(row["name"] == kernel and row["ok"] for row in comm.explain("allreduce"))
        collectives(comm)
        shared_memory(comm)
        fused(comm)
        try:
            comm.all_reduce(INPUTS[rank], out=np.empty(1))
        except r4d.InvalidArgument:
            comm.check()
        else:
            raise AssertionError("a short output was accepted")


assert r4d.select("allreduce", world_size=2, dtype="bf16") == "ar_oneshot_2rank_exact"
assert r4d.selections()[-1]["kernel"] in {row["name"] for row in r4d.kernels()}
assert r4d.abi_version() >= 2 and r4d.AR_MAX_BLOCKS == 512
with ThreadPoolExecutor(WORLD) as threads:
    list(threads.map(run_rank, range(WORLD)))
print("all right")
