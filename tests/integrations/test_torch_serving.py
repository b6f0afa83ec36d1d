"""What engines need of `Collectives`: deterministic sums, the fused norm, barrier and abort."""

import itertools
import os
import threading
import time

import pytest

import r4d

torch = pytest.importorskip("torch")
import torch.distributed as dist  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from gate import ends_soon  # noqa: E402
from r4d.testing.torch_group import join  # noqa: E402
from r4d.torch import Collectives, counts  # noqa: E402
from torch_fixture import assert_rounded, exact_sum, normalised, random_inputs, same_bits  # noqa: E402

ONLY_SHORT = "allreduce@3: lamport <=1K, fallback; reduce_scatter@3: fallback"


def deterministic(me, folder):
    device = join(me, folder)
    inputs = random_inputs(0, me.world, (48, 256), torch.bfloat16, device)
    x, total = inputs[me.rank], exact_sum(inputs)
    with Collectives(None, device, tuning=ONLY_SHORT) as usual:
        assert usual.serves("all_reduce", x[0]) and usual.serves(" All_Gather ", x[0])
        assert not usual.serves("all_reduce", x) and not usual.serves("reduce_scatter", x, "max")
        with pytest.raises(r4d.InvalidArgument, match="give one of"):
            usual.serves("alltoall", x)
        usual.all_reduce(x), usual.all_reduce(x[0])
    with Collectives(None, device, tuning=ONLY_SHORT, deterministic=" Yes ") as strict:
        assert same_bits(strict.all_reduce(x), total) and same_bits(
            strict.all_reduce(x[0]), total[0]
        )
        assert same_bits(strict.reduce_scatter(x), total.chunk(3)[me.rank])
        for reduce in (strict.all_reduce, strict.reduce_scatter, strict.custom_all_reduce):
            with pytest.raises(r4d.Unsupported, match=r"deterministic=True.*int16"):
                reduce(x.short())
    assert counts() == {"r4d": 4, "fallback": 1}

    with pytest.raises(r4d.InvalidArgument, match="needs exact=True"):
        Collectives(None, device, exact=False, deterministic=True)
    with pytest.raises(r4d.Mismatch, match="only some"):
        Collectives(None, device, deterministic=me.rank == 1)
    os.environ["R4D_HOST_ID"] = str(me.rank)
    with pytest.raises(r4d.Unsupported, match="needs r4d, but the group spans 3 machines"):
        Collectives(None, device, deterministic=True)
    dist.destroy_process_group()


def test_a_deterministic_reduction_never_takes_the_fallback(processes, tmp_path):
    processes.run(deterministic, 3, tmp_path)


def check_norm(me, device, norm, dtype, has_residual, weight_dtype, form):
    *inputs, residual = random_inputs(1, me.world + 1, (2, 3, 256), dtype, device)
    # These sums are exact in any order, as the fallback needs.
    inputs = [(x * 8).round() / 8 for x in inputs]
    weight, residual = residual[0, 0].to(weight_dtype), residual if has_residual else None
    x = inputs[me.rank].mT.contiguous().mT if me.rank else inputs[0]
    out, new_residual, scale = norm(x, residual, weight, 1e-5, **form)
    exact, summed = normalised(exact_sum(inputs), residual, weight, 1e-5, "unit_offset" in form)
    assert_rounded(new_residual, summed)
    if "fp8" not in form:
        assert (out.dtype, scale) == (dtype, None)
        return assert_rounded(out, exact, torch.float16 if dtype == torch.float32 else dtype)
    if "scale" in form:
        assert scale is form["scale"]
        return assert_rounded(out, (exact / scale).clamp(-448, 448))
    groups = exact.unflatten(-1, (-1, form.get("group_size", 256)))
    assert_rounded(scale, groups.abs().amax(-1) / 448, torch.bfloat16)
    return assert_rounded(out, (groups / scale[..., None]).flatten(-2))


def norms(me, folder):
    device = join(me, folder)
    collectives, static = Collectives(None, device), torch.tensor([0.01], device=device)
    forms = [{}, {"unit_offset": True}, {"fp8": True}]
    forms += [{"fp8": True, "group_size": 128}, {"fp8": True, "scale": static}]
    eager = collectives.allreduce_rmsnorm
    fast = torch.compile(eager, fullgraph=True, backend="aot_eager")
    cases = list(itertools.product([True, False], [torch.bfloat16, torch.float32], forms))

    x, weight = torch.ones(2, 256, device=device).half(), torch.ones(256, device=device)
    assert collectives.serves("allreduce_rmsnorm", x)
    assert not collectives.serves("allreduce_rmsnorm", x[:, :12])
    for arguments, words in [((x, x[0], weight), "residual is"), ((x, x, weight, -1), "eps")]:
        with pytest.raises(r4d.InvalidArgument, match=words):
            eager(*arguments)
    assert collectives.counts == {"r4d": 0, "fallback": 0}

    for route in ("r4d", "fallback"):
        for case in cases:
            check_norm(me, device, eager, torch.bfloat16, *case)
        for form in forms:
            check_norm(me, device, fast, torch.bfloat16, True, torch.float32, form)
        # The kernel lacks these two forms, so r4d gets only their sums.
        check_norm(me, device, eager, torch.float32, True, torch.float32, {})
        check_norm(
            me, device, eager, torch.float16, True, torch.float16, {"fp8": True, "group_size": 64}
        )
        assert collectives.counts[route] == len(cases) + len(forms) + 2
        if route == "r4d":
            inductor = torch.compile(eager, fullgraph=True, options={"compile_threads": 1})
            check_norm(me, device, inductor, torch.float16, True, torch.float16, forms[3])
        collectives.close()
    dist.destroy_process_group()


def test_every_form_of_the_norm_by_either_route_eagerly_and_compiled(processes, tmp_path):
    processes.run(norms, 2, tmp_path)


class Copies(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        self.count += any(word in op.name() for word in ("copy", "clone"))
        return op(*arguments, **keywords or {})


def in_place(me, folder):
    device = join(me, folder)
    inputs = random_inputs(2, me.world, (5, 7), torch.float32, device)
    collectives = Collectives(None, device)
    collectives.close()
    x = inputs[me.rank].clone()
    for out, copies in [(torch.full_like(x, torch.nan), 1), (x, 0)]:
        # The public method would take the mode for a tracer.
        with Copies() as seen:
            assert collectives._all_reduce(x, out, "sum") is out
        assert same_bits(out, exact_sum(inputs)) and seen.count == copies
    dist.destroy_process_group()


def test_the_fallback_copies_nothing_in_place(processes, tmp_path):
    processes.run(in_place, 2, tmp_path)


def barrier_and_abort(me, folder):
    device = join(me, folder)
    collectives, aborted = Collectives(None, device), Collectives(None, device)

    def wait(group):
        group.barrier()
        if device.type == "cuda":
            torch.cuda.synchronize()
        group.check()

    for route in ("r4d", "fallback"):
        if me.rank:
            time.sleep(0.3)
            (folder / route).touch()
        wait(collectives)
        assert (folder / route).exists() and collectives.counts[route] == 1
        collectives.close()
    if me.rank == 0:
        threading.Timer(0.2, aborted.abort).start()
        with ends_soon(r4d.Aborted, after=0.2):
            wait(aborted)
    me.barrier()
    dist.destroy_process_group()


def test_barrier_by_either_route_and_abort(processes, tmp_path):
    processes.run(barrier_and_abort, 2, tmp_path)
