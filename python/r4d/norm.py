"""All-reduce, residual and RMSNorm in one launch. `docs/fused.md` has the formula."""

import math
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
    """For fp8 output, an fp32 for each row, by which to multiply it; otherwise None."""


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
    ) -> Normed:
        """Sums `x` over the ranks, adds `residual` unless it is None, and normalises each row.

        `unit_offset` uses `1 + weight`. `fp8` gives e4m3fn, which NumPy gets as bytes, and a scale
        for each row. `out` and `residual_out` may be `x` or `residual` themselves.
        """
        call = Call(self._resources, stream, x)
        source = call.view("x", x)
        shape, like = source.shape, [source.dtype]
        if not shape:
            raise InvalidArgument("x has no dimension to normalise")
        if scale_out is not None and not fp8:
            raise InvalidArgument("scale_out needs fp8=True")
        arguments = sized(
            r4d_rmsnorm,
            rows=math.prod(shape[:-1]),
            cols=shape[-1],
            dtype=parse_dtype(source.dtype),
            inp=source.address,
            weight=call.input("weight", weight, like, shape[-1:]).address,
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
        if fp8:
            scale_out, arguments.scale_out = call.result(
                "scale_out", scale_out, x, ["float32"], (*shape[:-1], 1)
            )
        call.run(OP_ALLREDUCE_RMSNORM, kernel, arguments)
        return Normed(out, residual_out, scale_out)
