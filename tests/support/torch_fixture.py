"""Ranks as PyTorch applications."""

import torch
import torch.distributed as dist


def gather(mine):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, mine)
    return everyones


def random_inputs(seed, world, shape, dtype, device):
    """Every rank's input. Each rank draws them all, so that it can work out the answer alone."""
    generator = torch.Generator(device).manual_seed(seed)
    return [torch.randn(shape, generator=generator, device=device).to(dtype) for _ in range(world)]


def exact_sum(inputs):
    return sum((x.float() for x in inputs[1:]), inputs[0].float()).to(inputs[0].dtype)


def same_bits(a, b):
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(
        *(x.flatten().clone().view(torch.uint8) for x in (a, b))
    )


def normalised(total, residual, weight, eps, unit_offset=False):
    """The norm's result and the new residual, in fp64."""
    values = total.double() if residual is None else total.double() + residual.double()
    gain = weight.double() + unit_offset
    return values * gain / (values.square().mean(-1, keepdim=True) + eps).sqrt(), values


def assert_rounded(got, exact, dtype=None):
    """`got` is `exact`, rounded to `dtype` perhaps twice."""
    info = torch.finfo(dtype or got.dtype)
    torch.testing.assert_close(got.double(), exact, rtol=info.eps, atol=info.eps * 2**-6)
