"""The fused norm's formula in torch, for the calls that r4d declines. `docs/fused.md` has it."""

import math

import torch
from torch import Tensor

from ..errors import InvalidArgument
from ..norm import Normed, scale_shape

FP8 = torch.float8_e4m3fn
_MOST_FP8 = 448


def check(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    fp8: bool,
    scale: Tensor | None,
    group_size: int | None,
) -> None:
    """Refuses what neither route takes, before either has sent anything."""
    if x.dim() == 0 or not x.is_floating_point():
        raise InvalidArgument(f"x is {x.dtype} {tuple(x.shape)}; the norm takes rows of floats")
    if not (isinstance(eps, int | float) and 0 <= eps < math.inf):
        raise InvalidArgument(f"eps is {eps!r}; it must be finite, and not below zero")
    scale_shape(x.shape, fp8, scale, group_size)
    for name, given, shape in [("residual", residual, x.shape), ("weight", weight, x.shape[-1:])]:
        if given is not None and (given.shape != shape or given.device != x.device):
            found, needed = tuple(given.shape), tuple(shape)
            raise InvalidArgument(
                f"{name} is {found} on {given.device}, not {needed} on {x.device}"
            )
    if scale is not None and not (
        isinstance(scale, Tensor)
        and (scale.dtype, scale.numel(), scale.device) == (torch.float32, 1, x.device)
    ):
        raise InvalidArgument(f"scale must be a tensor of one float32 on {x.device}")


def rmsnorm(
    total: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    unit_offset: bool = False,
    fp8: bool = False,
    scale: Tensor | None = None,
    group_size: int | None = None,
) -> Normed:
    """`total` is the ranks' sum."""
    wide = torch.promote_types(total.dtype, torch.float32)
    values = total.to(wide) if residual is None else total.to(wide) + residual
    gain = weight.to(wide) + 1 if unit_offset else weight.to(wide)
    factor = (values.square().mean(-1, keepdim=True) + eps).rsqrt()
    out, residual = (values * gain * factor).to(total.dtype), values.to(total.dtype)
    if not fp8:
        return Normed(out, residual, None)
    if scale is None:
        groups = out.float().unflatten(-1, (-1, group_size or out.shape[-1]))
        scale = (groups.abs().amax(-1) / _MOST_FP8).clamp(min=1 / (_MOST_FP8 * 512))
        scaled = (groups * scale.reciprocal().unsqueeze(-1)).flatten(-2)
    else:
        scaled = out.float() * scale.reciprocal().view(())
    return Normed(scaled.clamp(-_MOST_FP8, _MOST_FP8).to(FP8), residual, scale)
