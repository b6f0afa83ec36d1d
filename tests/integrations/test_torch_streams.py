"""Tensors and CuPy arrays stay alive and in order for as long as a kernel may use them."""

import gc
import weakref

import pytest

import r4d

torch = pytest.importorskip("torch")

from comm_fixture import connect  # noqa: E402
from gate import Gate, new_stream  # noqa: E402
from r4d.testing.device import cuda  # noqa: E402
from torch_fixture import exact_sum, random_inputs, same_bits  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120)]


def tensors(me, seed, shape=(64, 512), dtype=torch.float32):
    everyones = random_inputs(seed, me.world, shape, dtype, torch.device(me.device.name))
    return everyones[me.rank].clone(), everyones


def delay(stream=None):
    """Keeps a stream busy for a fifth of a second."""
    with torch.cuda.stream(stream or torch.cuda.current_stream()):
        torch.cuda._sleep(400_000_000)


class AnyStream:
    def __init__(self, number):
        self.__cuda_stream__ = lambda: (0, number)


def recycled(me):
    weight = torch.ones(512, dtype=torch.bfloat16, device=me.device.name)
    with connect(me) as comm:
        calls = {
            comm.all_reduce: exact_sum,
            comm.all_gather: torch.cat,
            comm.reduce_scatter: lambda xs: exact_sum(xs).chunk(2)[me.rank],
            lambda x, stream: comm.allreduce_rmsnorm(x, None, weight, stream=stream)[1]: exact_sum,
        }
        for seed, (call, reference) in enumerate(calls.items()):
            own, raw = torch.cuda.Stream(), new_stream()
            for given, number in (own, own.cuda_stream), (raw, raw), (AnyStream(raw), raw):
                side = torch.cuda.ExternalStream(number)
                x, everyones = tensors(me, seed, dtype=torch.bfloat16)
                expected, spare = reference(everyones), [torch.full_like(x, 100) for _ in range(8)]
                torch.cuda.synchronize()
                delay(side)
                y = call(x, stream=given)
                # The last of the new tensors would get the memory of `x`.
                del x
                spare += [torch.full_like(everyones[0], 100) for _ in range(40)]
                side.synchronize()
                assert same_bits(y, expected)

        # The input is still being made on the current stream. The call's stream then ends first.
        source, everyones = tensors(me, 9)
        x, y, raw = torch.zeros_like(source), torch.zeros_like(source), new_stream()
        delay()
        x.copy_(source)
        comm.all_reduce(x, y, stream=raw)
        cuda("cuStreamSynchronize", raw)
        cuda("cuStreamDestroy_v2", raw)
        assert same_bits(y, exact_sum(everyones))
        storage = weakref.ref(x.untyped_storage())
        del x
        comm.check()
        assert storage() is None


def test_a_tensor_on_another_stream_is_neither_recycled_nor_read_early(gpu):
    gpu.run(recycled, 2)


def released_while_registered(me):
    with connect(me) as comm:
        for release in "data", "resize":
            x = torch.ones(8 << 20, device=me.device.name)
            comm.register(x)
            assert comm.all_reduce(x).unique().tolist() == [2]
            if release == "data":
                x.data = x.data.cpu()
            else:
                x.untyped_storage().resize_(0)
            torch.cuda.empty_cache()
            successors = [torch.full((8 << 20,), 50.0, device=me.device.name) for _ in range(3)]
            for y in successors:
                assert comm.all_reduce(y).unique().tolist() == [100]
            comm.unregister(x)
            del successors, y
            torch.cuda.empty_cache()


def test_a_registered_tensor_whose_memory_is_released(gpu):
    gpu.run(released_while_registered, 2)


def captured_across_streams(me):
    with connect(me) as comm:
        x, _ = tensors(me, 0)
        y, z, side, graph = x.clone(), x.clone(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            main = torch.cuda.current_stream()
            side.wait_stream(main)
            torch.cuda._sleep(20_000_000)
            comm.all_reduce(x, y)
            with torch.cuda.stream(side):
                comm.all_reduce(y, z)
            comm.all_reduce(z, y)
            main.wait_stream(side)
        for seed in range(1, 4):
            mine, everyones = tensors(me, seed)
            x.copy_(mine), y.fill_(torch.nan), z.fill_(torch.nan)
            graph.replay()
            assert same_bits(y, 4 * exact_sum(everyones))


def test_calls_on_two_streams_of_one_capture_follow_in_order(gpu):
    gpu.run(captured_across_streams, 2)


def collected_during_a_capture(me):
    with connect(me) as comm:
        (x, everyones), graph = tensors(me, 0), torch.cuda.CUDAGraph()
        garbage = [comm.empty(1 << 20, torch.float32), connect(me)]
        comm.unregister(garbage[0])
        with torch.cuda.graph(graph):
            garbage.append(garbage)
            del garbage
            # A tensor hides its memory's owner from the collector, so that takes a second pass.
            gc.collect(), gc.collect()
            y = comm.all_reduce(x)
        graph.replay()
        assert same_bits(y, exact_sum(everyones))

        # The application's own kernel still has to read a buffer that is dropped and released.
        buffer = comm.empty(x.shape, x.dtype)
        comm.unregister(buffer)
        buffer.copy_(x), y.copy_(buffer).zero_()
        gate = Gate(torch.cuda.current_stream().cuda_stream)
        y.copy_(buffer)
        del buffer
        gc.collect()
        comm.allocate(16)
        assert not gate.is_open
        gate.open()
        assert same_bits(y, x)


def test_finalizers_disturb_neither_a_capture_nor_queued_work(gpu):
    gpu.run(collected_during_a_capture, 2)


class Opaque:
    """An array whose library does not say on which stream it works."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def cupy_arrays(me):
    import cupy

    def arrays(seed):
        _, everyones = tensors(me, seed)
        x = cupy.asarray(everyones[me.rank].cpu().numpy())
        return x, cupy.full_like(x, cupy.nan), exact_sum(everyones).cpu().numpy()

    with connect(me) as comm, cupy.cuda.Stream(non_blocking=True) as stream:
        # A late peer keeps the kernel waiting, so that an unordered read finds no result.
        for seed, wrap in enumerate([lambda x: x, Opaque]):
            x, y, expected = arrays(seed)
            me.barrier()
            gate = me.rank and Gate(stream.ptr, 0.3)
            comm.all_reduce(wrap(x), wrap(y))
            assert (y.get() == expected).all()

        x, y, expected = arrays(2)
        side = cupy.cuda.Stream(non_blocking=True)
        gate = Gate(side.ptr)
        comm.all_reduce(x, y, stream=side)
        del x
        spare = [cupy.full_like(y, 100) for _ in range(8)]
        stream.synchronize(), gate.open(), side.synchronize()
        assert (y.get() == expected).all() and spare

        with pytest.raises(r4d.InvalidArgument, match="stream is 'fast'"):
            comm.all_reduce(y, y, stream="fast")


def test_cupy_orders_the_calls_on_its_arrays(gpu):
    pytest.importorskip("cupy")
    gpu.run(cupy_arrays, 2)
