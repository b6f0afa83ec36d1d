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
