"""Ranks as PyTorch hosts."""

import os

import torch
import torch.distributed as dist


def join(me, folder):
    """Forms the default gloo group on loopback, and gives this rank's device."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=me.rank, world_size=me.world)
    device = torch.device(me.device.name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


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
    return a.shape == b.shape and torch.equal(a.view(torch.uint8), b.view(torch.uint8))
