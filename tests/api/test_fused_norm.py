"""The communicator's all-reduce with RMSNorm. test_fused_bare.py has the bare form."""

import copy
import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

import r4d
from arena import Arena, fetch, raw
from comm_fixture import MIB, can_run, connect, short_deadline
from kernel_builds import SPECS
from norm_reference import Norm

KERNELS = [name for name in SPECS if SPECS[name]["op"] == "allreduce_rmsnorm" and can_run(name)]


def launch(me, comm, norm, **changes):
    options = {
        "x": norm.inp,
        "residual": norm.residual,
        "weight": norm.weight,
        "eps": norm.eps,
        "unit_offset": norm.unit_offset,
        "fp8": norm.fp8,
        "out": norm.out,
        "residual_out": norm.residual_out,
        "scale_out": norm.scale,
        "scale": norm.static,
        "group_size": norm.group_size,
    }
    comm.allreduce_rmsnorm(**{**options, **changes}, stream=me.device.stream)


def every_form(me, kernel):
    arena, comm = Arena(me.device, 16 * MIB), connect(me, max_bytes=MIB * me.world // 2)
    shapes = [(1, 8), (0, 64), (3, 264), (2, 5120), (11, 8200), (1, 16384), (512, 72), (70, 5120)]
    forms = list(itertools.product(["bf16", "fp16"], *[[True, False]] * 4))
    random.Random(me.world).shuffle(forms)
    for seed, (shape, form) in enumerate(zip(shapes * 2, forms, strict=False)):
        arena.clear(unaligned=(seed + me.rank) % 3 == 0)
        norm = Norm(*shape, *form).load(me, arena, seed)
        launch(me, comm, norm, kernel=kernel)
        digests = me.exchange(norm.verify())
        assert digests == [digests[0]] * me.world
    comm.check()


@pytest.mark.parametrize(
    ("world", "kernel"),
    [(1, None), (2, None), (3, None), (4, KERNELS[0]), (7, None), (3, KERNELS[1]), (9, KERNELS[1])],
)
@pytest.mark.quick
def test_every_form_and_shape(place, world, kernel):
    place.run(every_form, world, kernel)


def engine_forms(me):
    arena, comm = Arena(me.device, 16 * MIB), connect(me, max_bytes=MIB * me.world // 2)
    scales = [{"fp8": False}, {}, {"is_static": True}, {"group_size": 128}]
    shapes = [(1, 128), (0, 256), (11, 8320), (1, 16384), (300, 384), (70, 5120)]
    draw = random.Random(me.world)
    for seed, (shape, form) in enumerate(itertools.product(shapes, scales)):
        arena.clear(unaligned=(seed + me.rank) % 3 == 0)
        flags = {name: draw.random() < 0.5 for name in ("unit_offset", "has_residual", "in_place")}
        is_wide = ("is_static" not in form and "group_size" not in form) or draw.random() < 0.5
        norm = Norm(*shape, draw.choice(["bf16", "fp16"]), fp32_weight=is_wide, **form, **flags)
        launch(me, comm, norm.load(me, arena, seed))
        digests = me.exchange(norm.verify())
        assert digests == [digests[0]] * me.world
    comm.check()


@pytest.mark.parametrize("world", [2, 3, 5])
@pytest.mark.quick
def test_static_scales_group_scales_and_fp32_weights(place, world):
    place.run(engine_forms, world)


def alone_or_in_a_batch(me):
    arena, comm = Arena(me.device, 4 * MIB), connect(me)
    norm = Norm(40, 1000, fp8=False).load(me, arena, 1)
    replay = me.device.capture(lambda: launch(me, comm, norm))
    me.barrier()
    replay()
    norm.verify()
    batch = fetch(norm.out)

    def row(array, n):
        return replace(array, address=array.address + 2000 * n, shape=(1000,))

    for n in (0, 39):
        out, x, residual = arena.blank((1000,), "bf16"), row(norm.inp, n), row(norm.residual, n)
        launch(
            me, comm, norm, x=x, residual=residual, out=out, residual_out=row(norm.residual_out, n)
        )
        assert fetch(out).tobytes() == batch[n].tobytes()

    if me.rank == 0:
        me.device.write(row(norm.inp, 5).address, raw([np.nan], "bf16"))
    replay()
    batch[5] = np.nan
    assert np.array_equal(fetch(norm.out), batch, equal_nan=True)


@pytest.mark.sanitized
def test_a_row_does_not_depend_on_the_others(every_place):
    every_place.run(alone_or_in_a_batch, 3)


def under_every_kernel(me):
    """On a GPU the batch decides whether a cluster shares a row, and alignment the instance."""
    arena, comm = Arena(me.device, 32 * MIB), connect(me)
    for cols, fp8 in [(4096, False), (5120, True), (8192, False), (16384, False), (1000, True)]:
        arena.clear(unaligned=cols == 1000 and me.rank == 1)
        norm = Norm(70, cols, fp8=fp8, unit_offset=fp8).load(me, arena, cols)
        launch(me, comm, norm)
        norm.verify()
        whole = [fetch(array) for array in norm.outputs()]
        for kernel, rows in itertools.product(KERNELS, [1, 5, 33, 70]):
            part = copy.copy(norm)
            part.inp, part.residual = (
                replace(x, shape=(rows, cols)) for x in (norm.inp, norm.residual)
            )
            part.out = arena.blank((rows, cols), "u8" if fp8 else "bf16")
            part.residual_out = arena.blank((rows, cols), "bf16")
            part.scale = arena.blank((rows, 1), "fp32") if fp8 else None
            launch(me, comm, part, kernel=kernel)
            for got, expected in zip(part.outputs(), whole, strict=True):
                assert fetch(got).tobytes() == expected[:rows].tobytes(), (kernel, rows, cols)
    comm.close()


@pytest.mark.parametrize("world", [2, 5])
def test_a_rows_bits_depend_neither_on_the_batch_nor_on_the_kernel(place, world):
    place.run(under_every_kernel, world)


def failures(me, kernel):
    arena = Arena(me.device, MIB)
    usual = Norm(4, 512)
    forms = {"eps": 1e-5, "fp8": False, "is_static": True, "group_size": 128, "fp32_weight": True}
    other_forms = [replace(usual, **{name: value}) for name, value in forms.items()]
    for odd in [None, Norm(2, 1024), Norm(0, 512), *other_forms]:
        comm = connect(me, timeout=20 if odd else short_deadline(me))
        arena.clear()
        norm = (odd if me.rank == 1 and odd else usual).load(me, arena, 0)
        me.barrier()
        if odd or me.rank != 1:
            with pytest.raises(r4d.Mismatch if odd else r4d.Timeout):
                launch(me, comm, norm, kernel=kernel)
                me.device.synchronize()
                comm.check()
            assert norm.is_poisoned()
        me.barrier()
        comm.close()


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_missing_or_differing_rank(place, kernel):
    place.run(failures, 3, kernel)


def with_numpy(me):
    x, weight = np.random.default_rng(0).normal(0, 1, (2, 3, 5, 64)).astype(np.float16)
    weight = weight[0, 0]
    with connect(me) as comm:
        out, residual, scale = r4d.allreduce_rmsnorm_lamport(comm, x, None, weight)
        assert scale is None and np.array_equal(residual, x + x)
        wide = x.astype(float)
        expected = wide * weight / np.sqrt((wide**2).mean(-1, keepdims=True))
        assert np.allclose(out, expected, rtol=1e-3, atol=1e-7)
        q = comm.allreduce_rmsnorm(x, x, weight, fp8=True)
        assert (q.out.dtype, q.out.shape, q.scale.shape) == (np.uint8, x.shape, (3, 5, 1))

        ask = {"op": "allreduce_rmsnorm", "dtype": "fp16", "rows": 4}
        assert comm.select(**ask, cols=16384, all_kernels=0) == "allreduce_rmsnorm_lamport"
        for cols in (0, 12, 16392):
            assert comm.select(**ask, cols=cols) is None
            with pytest.raises(r4d.Unsupported, match="multiple of 8"):
                comm.allreduce_rmsnorm(np.ones((4, cols), "f2"), None, np.ones(cols, "f2"))
        with pytest.raises(r4d.Unsupported, match="not fp32"):
            comm.allreduce_rmsnorm(x.astype("f4"), None, weight.astype("f4"))
        with pytest.raises(r4d.Unsupported, match="must be 128"):
            comm.allreduce_rmsnorm(x, None, weight, fp8=True, group_size=32)
        one = np.ones(1, "f4")
        for options, words in [
            ({"eps": -1}, "eps"),
            ({"eps": None}, "eps"),
            ({"weight": weight[:8]}, r"not float16 \(64,\)"),
            ({"residual": x[0]}, "residual is"),
            ({"out": out, "residual_out": out}, "residual_out overlaps out"),
            ({"weight": out[0, 0], "out": out}, "out overlaps weight"),
            ({"scale_out": q.scale}, "needs fp8"),
            ({"scale": one}, "need fp8"),
            ({"fp8": True, "scale": q.scale}, "not one float32"),
            ({"fp8": True, "scale": one, "scale_out": q.scale}, "no static scale"),
            ({"fp8": True, "scale": one, "group_size": 64}, "not both"),
            ({"fp8": True, "group_size": 128}, "must divide 64"),
        ]:
            with pytest.raises(r4d.InvalidArgument, match=words):
                comm.allreduce_rmsnorm(**{"x": x, "residual": None, "weight": weight, **options})


def test_numpy_arrays_and_bad_arguments(cpu):
    cpu.run(with_numpy, 2)
