"""All-reduce, residual and RMSNorm in one launch. `docs/fused.md` has the formula."""

import ctypes
import math
from typing import Any, NamedTuple

from ._call import Call
from ._library import INT, REF, bind, parse_dtype, real, sized, struct
from ._lifetime import Resources
from ._tracing import untraced
from .errors import InvalidArgument

_Terms = struct(
    **dict.fromkeys(["rows", "cols", "dtype", "inp", "residual", "weight"], INT),
    eps=ctypes.c_double,
    **dict.fromkeys(["unit_offset", "out", "residual_out", "scale_out"], INT),
)
_run = bind("comm_allreduce_rmsnorm", INT, REF, INT)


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
        terms = sized(
            _Terms,
            rows=math.prod(shape[:-1]),
            cols=shape[-1],
            dtype=parse_dtype(source.dtype),
            inp=source.address,
            weight=call.input("weight", weight, like, shape[-1:]).address,
            eps=real("eps", eps),
            unit_offset=bool(unit_offset),
        )
        if residual is not None:
            terms.residual = call.input("residual", residual, like, shape).address
        # DLPack's names for fp8 are not ours to read.
        dtypes = ["float8_e4m3fn", "uint8", "opaque8"] if fp8 else like
        out, terms.out = call.result("out", out, x, dtypes, shape)
        residual_out, terms.residual_out = call.result("residual_out", residual_out, x, like, shape)
        if fp8:
            scale_out, terms.scale_out = call.result(
                "scale_out", scale_out, x, ["float32"], (*shape[:-1], 1)
            )
        call.run(_run, ctypes.byref(terms))
        return Normed(out, residual_out, scale_out)
