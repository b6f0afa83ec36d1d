"""All-reduce, residual and RMSNorm in one launch. `docs/fused.md` has the formula."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ._abi import OP_ALLREDUCE_RMSNORM, r4d_rmsnorm
from ._call import Call
from ._library import parse_dtype, real, sized
from ._lifetime import Resources
from ._tracing import untraced
from .errors import InvalidArgument


class Normed(NamedTuple):
    out: Any
    residual: Any
    """The sum plus the residual: the next layer's residual."""
    scale: Any
    """For fp8 output, the fp32 scales by which to multiply it; otherwise None."""


def scale_shape(
    shape: Sequence[int], fp8: bool, scale: Any, group_size: int | None
) -> tuple[int, ...] | None:
    """The shape of the scales that the norm computes, if it computes any."""
    if not fp8 and (scale is not None or group_size is not None):
        raise InvalidArgument("scale and group_size need fp8=True")
    if group_size is None:
        return (*shape[:-1], 1) if fp8 and scale is None else None
    if scale is not None:
        raise InvalidArgument("give a static scale or group_size, not both")
    if type(group_size) is not int or group_size < 1 or shape[-1] % group_size:
        raise InvalidArgument(f"group_size is {group_size!r}; it must divide {shape[-1]}")
    return (*shape[:-1], shape[-1] // group_size)


class Norms:
    _resources: Resources

    @untraced
    def allreduce_rmsnorm(
        self,
        x: Any,
        residual: Any,
        weight: Any,
        eps: float = 1e-6,
        *,
        unit_offset: bool = False,
        fp8: bool = False,
        out: Any = None,
        residual_out: Any = None,
        scale_out: Any = None,
        stream: Any = None,
        kernel: str | None = None,
        scale: Any = None,
        group_size: int | None = None,
    ) -> Normed:
        """Sums `x` over the ranks, adds `residual` unless it is None, and normalises each row.

        `unit_offset` uses `1 + weight`, and `weight` may be fp32. `fp8` gives e4m3fn, which NumPy
        gets as bytes. Its scale is the static `scale`, or else one for each `group_size` values, or
        else one for each row. `out` and `residual_out` may be `x` or `residual` themselves.
        """
        call = Call(self._resources, stream, x)
        source = call.view("x", x)
        shape, like = source.shape, [source.dtype]
        if not shape:
            raise InvalidArgument("x has no dimension to normalise")
        scales = scale_shape(shape, fp8, scale, group_size)
        if scale_out is not None and scales is None:
            raise InvalidArgument("scale_out needs fp8=True, and no static scale")
        weights = call.input("weight", weight, [*like, "float32"], shape[-1:])
        arguments = sized(
            r4d_rmsnorm,
            rows=math.prod(shape[:-1]),
            cols=shape[-1],
            dtype=parse_dtype(source.dtype),
            inp=source.address,
            weight=weights.address,
            fp32_weight=weights.dtype == "float32",
            group_size=group_size or 0,
            eps=real("eps", eps),
            unit_offset=bool(unit_offset),
        )
        if residual is not None:
            arguments.residual = call.input("residual", residual, like, shape).address
        # DLPack's names for fp8 are not ours to read.
        dtypes = ["float8_e4m3fn", "uint8", "opaque8"] if fp8 else like
        out, arguments.out = call.result("out", out, x, dtypes, shape)
        residual_out, arguments.residual_out = call.result(
            "residual_out", residual_out, x, like, shape
        )
        if scales is not None:
            scale, arguments.scale_out = call.result("scale_out", scale_out, x, ["float32"], scales)
        elif fp8:
            static = call.view("scale", scale)
            if static.dtype != "float32" or static.numel != 1:
                raise InvalidArgument(f"scale is {static.dtype} {static.shape}, not one float32")
            arguments.scale = static.address
        call.run(OP_ALLREDUCE_RMSNORM, kernel, arguments)
        return Normed(out, residual_out, scale)
