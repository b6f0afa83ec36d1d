"""The collectives as `torch.library` ops, so that `torch.compile` can trace through them."""

import weakref
from typing import Any

import torch
from torch import Tensor

# An op takes only plain values, so it finds its `Collectives` by number.
LIVE: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def _all_reduce(x: Tensor, group: int, op: str) -> Tensor:
    return LIVE[group].all_reduce(x, op=op)


def _reduce_scatter(x: Tensor, group: int, world_size: int, op: str) -> Tensor:
    return LIVE[group].reduce_scatter(x, op=op)


def _all_gather(x: Tensor, group: int, world_size: int) -> Tensor:
    return LIVE[group].all_gather(x)


def _broadcast(x: Tensor, group: int, root: int) -> None:
    LIVE[group].broadcast(x, root)


def _define(real: Any, fake: Any, mutates: tuple[str, ...] = ()) -> Any:
    name = real.__name__.removeprefix("_")
    torch.library.custom_op(f"r4d::{name}", real, mutates_args=mutates).register_fake(fake)
    op = getattr(torch.ops.r4d, name).default
    # The peers need this rank's call, even if this rank has no use for the result.
    torch.fx.node.has_side_effect(op)
    return op


all_reduce = _define(_all_reduce, lambda x, group, op: x.new_empty(x.shape))
reduce_scatter = _define(
    _reduce_scatter,
    lambda x, group, world_size, op: x.new_empty(x.shape[0] // world_size, *x.shape[1:]),
)
all_gather = _define(
    _all_gather,
    lambda x, group, world_size: x.new_empty(
        (x.shape[0] if x.dim() else 1) * world_size, *x.shape[1:]
    ),
)
broadcast = _define(_broadcast, lambda x, group, root: None, mutates=("x",))
