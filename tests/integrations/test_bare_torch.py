"""A PyTorch application on the bare API: one process per rank, with handles swapped over gloo."""

import pytest

import r4d

torch = pytest.importorskip("torch")
from r4d.testing.torch_group import join  # noqa: E402
from torch_fixture import exact_sum, gather, random_inputs, same_bits  # noqa: E402

MAX_BYTES = 48 << 20
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SIZES = [16, 1 << 10, 10 * 10240, 11 * 10240, 1 << 20, (1 << 20) + 16, 9 << 20, MAX_BYTES]


class Engine:
    def __init__(self, rank, world, device):
        self.rank, self.world = rank, world
        self.kernel = getattr(r4d, r4d.select("allreduce", world_size=world, dtype=torch.bfloat16))
        self.scratch = self.share((world - 1) * 2 * MAX_BYTES)
        self.flags = self.share((world - 1) * r4d.AR_MAX_BLOCKS * 4)
        self.seq = torch.zeros(r4d.AR_MAX_BLOCKS, dtype=torch.int32, device=device)

    def share(self, size):
        mine, handle = r4d.ar_ipc_alloc(size)
        others = [h for rank, h in enumerate(gather(handle)) if rank != self.rank]
        return [mine, *map(r4d.ar_ipc_open, others)]

    def all_reduce(self, x, out):
        stream = torch.cuda.current_stream().cuda_stream if x.is_cuda else 0
        blocks = min(48, max(4, x.nbytes // 20480))
        call = x.data_ptr(), out.data_ptr(), x.numel(), DTYPES.index(x.dtype), stream, blocks
        state = self.seq.data_ptr(), MAX_BYTES // 16
        if self.world == 2:
            self.kernel(*self.scratch[::-1], *self.flags[::-1], *state, *call, 1024, 3, 0)
        else:
            self.kernel(*self.scratch, *self.flags, *state, self.rank, *call, 1024, 3, 0)


def serve(me, folder):
    device = join(me, folder, "gloo")
    engine, seed = Engine(me.rank, me.world, device), 0
    for dtype in DTYPES:
        xs = [torch.empty(size // dtype.itemsize, dtype=dtype, device=device) for size in SIZES]
        outs = [torch.empty_like(x) for x in xs]

        def step(xs=xs, outs=outs):
            # A producer and a consumer around each call, with no host synchronisation between.
            for x, out in zip(xs, outs, strict=True):
                total = torch.full_like(x, float("nan"))
                engine.all_reduce(x.clone(), total)
                out.copy_(total)

        runs = [step]
        if device.type == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                step()
            runs = [step, graph.replay, graph.replay, step, graph.replay]
        for run in runs:
            expected = []
            for x in xs:
                inputs = random_inputs(seed := seed + 1, me.world, x.shape, dtype, device)
                x.copy_(inputs[me.rank])
                expected.append(exact_sum(inputs))
            run()
            assert [same_bits(*pair) for pair in zip(outs, expected, strict=True)] == [True] * len(
                xs
            )
    r4d.ar_check(engine.flags[0])
    me.barrier()


@pytest.mark.parametrize("world", [2, 3])
def test_a_torch_application(processes, world, tmp_path):
    processes.run(serve, world, tmp_path)


def serve_from_the_drivers_pool(me, folder):
    device = join(me, folder, "gloo")
    engine, graph = Engine(me.rank, me.world, device), torch.cuda.CUDAGraph()
    inputs = random_inputs(1, me.world, 30 << 17, torch.float32, device)
    out = torch.full_like(inputs[0], float("nan"))
    with torch.cuda.graph(graph):
        total = inputs[me.rank].clone()
        engine.all_reduce(total, total)
        out.copy_(total)
        del total
    graph.replay()
    assert same_bits(out, exact_sum(inputs))
    me.barrier()


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_arrays_from_other_allocators_in_a_graph(gpu, allocator, tmp_path):
    gpu.run(serve_from_the_drivers_pool, 2, tmp_path, PYTORCH_CUDA_ALLOC_CONF=allocator)
