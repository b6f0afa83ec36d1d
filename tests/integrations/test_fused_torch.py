"""The fused calls on tensors, beside PyTorch's own operations."""

import pytest

import r4d
from comm_fixture import connect

torch = pytest.importorskip("torch")
from torch_fixture import exact_sum, random_inputs, same_bits  # noqa: E402


def norm(me):
    device = torch.device(me.device.name)
    *xs, residual, weight = random_inputs(0, me.world + 2, (6, 512), torch.bfloat16, device)
    with connect(me) as comm:
        plain = comm.allreduce_rmsnorm(xs[me.rank], residual, weight[0])
        q = comm.allreduce_rmsnorm(xs[me.rank], residual, weight[0], fp8=True)
        values = exact_sum(xs).float() + residual
        assert same_bits(plain.residual, values.bfloat16())
        expected = torch.nn.functional.rms_norm(values, (512,), weight[0].float(), 1e-6)
        torch.testing.assert_close(plain.out, expected.bfloat16(), rtol=2**-7, atol=0)
        assert same_bits(q.out, (plain.out * (1 / q.scale)).to(torch.float8_e4m3fn))


def test_the_norm(processes):
    processes.run(norm, 2)


def greedy_steps(me):
    device, mine = torch.device(me.device.name), slice(600 * me.rank, 600 + 400 * me.rank)
    logits, cache = random_inputs(1, 2, (4, 1000), torch.bfloat16, device)
    w1, w2 = random_inputs(2, 2, (1000, 16), torch.bfloat16, device)
    slots = torch.arange(1000, device=device) % 4
    markov = r4d.Markov(slots, cache[:, mine], w1, w2[mine])
    keys = torch.zeros(4, 3, dtype=torch.int64, device=device)
    options = {"sample": torch.zeros(4, dtype=torch.bool, device=device), "markov": markov}
    previous = torch.arange(20, device=device).view(4, 5)[:, 2]
    with connect(me) as comm:
        drawn = None
        for _ in range(3):
            expected = (logits + cache[slots[previous]]).argmax(1)
            drawn = comm.sample_top32(
                logits[:, mine], mine.start, keys, **options, previous=previous, out=drawn
            )
            assert same_bits(drawn.token, expected.int())
            # From here on, a step overwrites the tokens that it reads.
            previous = drawn.token
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            comm.sample_top32(
                logits[:, mine], mine.start, keys, **options, previous=previous, out=drawn
            )
            assert torch.cuda.max_memory_allocated() == before


def test_the_sampler_on_strided_tensors(processes):
    processes.run(greedy_steps, 2)
