"""The choice between r4d and `torch.distributed`, made alike on all ranks."""

import contextlib
import functools
import itertools
import logging
import math
import os
import re
import warnings
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from .. import _comm_calls
from .._library import parse_reduce
from ..arrays import NAMES, U8, dtype_name, unwrapped
from ..communicator import Communicator
from ..errors import InvalidArgument
from . import machines, ops
from .fallback import Fallback
from .ops import is_traced

_log = logging.getLogger("r4d")
_is_quiet = os.environ.get("R4D_LOG", "").strip().lower() in (
    "",
    "0",
    "false",
    "no",
    "off",
    "error",
)
_log.addHandler(logging.NullHandler() if _is_quiet else logging.StreamHandler())

_numbers = itertools.count()
_MOST_REMEMBERED = 4096
# Unbound methods are quicker to call.
_is_contiguous, _is_conj, _is_neg = Tensor.is_contiguous, Tensor.is_conj, Tensor.is_neg


class Collectives:
    """Collectives over a process group: by r4d where `select` says so, else by `torch.distributed`.

    All ranks construct it together, and make the same calls on tensors of the same dtype, shape and
    kind of device. Strides and addresses may differ. `exact` covers r4d's route; the fallback's
    sums are its own. `counts` says how many eager or captured calls took each route.
    """

    def __init__(
        self,
        group: Any = None,
        device: Any = None,
        exact: bool = True,
        *,
        max_bytes: int = 8 << 20,
        timeout: float | timedelta | None = None,
    ) -> None:
        group = dist.group.WORLD if group is None else group
        self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise InvalidArgument("this process is not a member of the group")
        self.device = _full_device(device)
        is_gpu = isinstance(self.device, torch.device) and self.device.type == "cuda"
        with torch.cuda.device(self.device if is_gpu else -1):
            self._machines = machines.connect(group, self.device, exact, max_bytes, timeout)
        if self._machines.local is None:
            warning = f"r4d is not used for this process group: {self._machines.reason}"
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
        self.communicator: Communicator | None = (
            None if self._machines.reason else self._machines.local
        )
        self.disabled = self.communicator is None
        self._quick_sum: Any = self.communicator and self.communicator._quick_sum
        self.counts = {"r4d": 0, "fallback": 0}
        self._fallback = Fallback(group, self.device)
        self._reasons: dict[tuple[Any, ...], str] = {}
        self._served_sums: set[tuple[torch.dtype, int]] = set()
        self._logged: set[str] = set()
        self._number, self._process = next(_numbers), os.getpid()
        ops.LIVE[self._number] = self

    def all_reduce(self, x: Tensor, out: Tensor | None = None, op: Any = "sum") -> Tensor:
        """The reduction of every rank's `x`. `out=x` works in place."""
        # The fast path takes only tensors on the communicator's kind of device, and looks for the
        # other tracers itself.
        if (
            not (is_dynamo_compiling() or _len_torch_dispatch_stack())
            and op == "sum"
            and type(x) is Tensor
            and (x.dtype, x.numel()) in self._served_sums
            and (result := self._quick_sum(x, out)) is not None
        ):
            self.counts["r4d"] += 1
            return result
        if is_traced(x):
            return _traced(ops.all_reduce, x, out, 1, 1, self._number, _op_name(op))
        return self._all_reduce(x, out, op)

    def reduce_scatter(self, x: Tensor, out: Tensor | None = None, op: Any = "sum") -> Tensor:
        """This rank's part of the reduction, split along the first dimension."""
        if type(x) is Tensor or not isinstance(x, Proxy):
            ops.check_splits(x, self.world_size)
        if is_traced(x):
            arguments = self._number, self.world_size, _op_name(op)
            return _traced(ops.reduce_scatter, x, out, 1, self.world_size, *arguments)
        return self._reduce_scatter(x, out, op)

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Every rank's `x`, joined along the first dimension."""
        if is_traced(x):
            arguments = self._number, self.world_size
            return _traced(ops.all_gather, x, out, self.world_size, 1, *arguments)
        return self._all_gather(x, out)

    def broadcast(self, x: Tensor, root: int = 0) -> Tensor:
        """Copies the `x` of the group's rank `root` over every other rank's."""
        if not 0 <= root < self.world_size:
            raise InvalidArgument(f"root is {root}; it must be a rank below {self.world_size}")
        if is_traced(x):
            into = None if self.rank == root else x
            _traced(ops.broadcast_copy, x, into, 1, 1, self._number, root)
        else:
            self._broadcast(x, root)
        return x

    # The ops come back to the next four.

    def _all_reduce(self, x: Tensor, out: Tensor | None, op: Any) -> Tensor:
        x = _input(x)
        out = _checked(out, x, x.numel())
        if comm := self._route("allreduce", x, op):
            if op == "sum":
                self._served_sums.add((x.dtype, x.numel()))
            return _into(out, comm.all_reduce(x, _if_plain(out), op))
        if self._sums_in_three_steps(x, op):
            return _into(out, self._three_steps(x))
        return _into(out, self._fallback.all_reduce(x, op))

    def _reduce_scatter(self, x: Tensor, out: Tensor | None, op: Any) -> Tensor:
        x = _input(x)
        out = _checked(out, x, x.numel() // self.world_size)
        if comm := self._route("reduce_scatter", x, op):
            return _into(out, comm.reduce_scatter(x, _if_plain(out), op))
        return _into(out, self._fallback.reduce_scatter(x, op))

    def _all_gather(self, x: Tensor, out: Tensor | None) -> Tensor:
        x = _input(x)
        out = _checked(out, x, x.numel() * self.world_size)
        if comm := self._route("all_gather", x):
            return _into(out, comm.all_gather(x, _if_plain(out)))
        return _into(out, self._fallback.all_gather(x))

    def _broadcast(self, x: Tensor, root: int) -> None:
        x = unwrapped("x", x)
        plain = _plain(x)
        (self._route("broadcast", x) or self._fallback).broadcast(plain, root)
        if self.rank != root:
            _into(x, plain)

    def should_custom_ar(self, x: Tensor) -> bool:
        """Whether r4d would serve a sum of `x`."""
        if ops.is_symbolic(x):
            return not self.disabled
        return not self._reason("allreduce", x, "sum")

    def custom_all_reduce(self, x: Tensor) -> Tensor | None:
        """The sum by r4d, or None: the application then uses its own fallback."""
        if self.should_custom_ar(x):
            return self.all_reduce(x)
        if not ops.is_symbolic(x):
            self.counts["fallback"] += 1
        return None

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """For applications that wrap graph capture in it. r4d itself can capture any pointer."""
        yield
        self.check()

    def check(self) -> None:
        """Raises if one of r4d's kernels that has run has failed. It does not synchronise."""
        if self._machines.local is not None:
            self._machines.local.check()

    def close(self) -> None:
        """Frees r4d's memory. All ranks call it, and later calls take the fallback.

        Having closed, it raises any failure that no call has raised yet.
        """
        try:
            if self._machines.local is not None:
                self._machines.local.close()
        finally:
            across = self._machines.across
            self._machines = machines.Machines(None, None, "r4d has been closed")
            self.communicator, self.disabled = None, True
            self._forget()
            if across is not None and dist.is_initialized() and os.getpid() == self._process:
                dist.destroy_process_group(across)

    def __enter__(self) -> "Collectives":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None and self._machines.local is not None:
            # It may be closed already, or be a forked child's copy.
            with contextlib.suppress(InvalidArgument):
                self._machines.local.abort()
        self.close()

    def _forget(self) -> None:
        self._reasons.clear()
        self._served_sums.clear()

    def _route(self, collective: str, x: Tensor, op: Any = "sum") -> Communicator | None:
        if self._reason(collective, x, op):
            self.counts["fallback"] += 1
            return None
        self.counts["r4d"] += 1
        return self.communicator

    def _reason(self, collective: str, x: Tensor, op: Any) -> str:
        """Why r4d declines, or nothing. It may depend only on what is alike on all ranks."""
        question = collective, x.dtype, x.numel(), x.is_cuda, op
        reason = self._reasons.get(question)
        if reason is None:
            if len(self._reasons) >= _MOST_REMEMBERED:
                self._forget()
            reason = self._reasons[question] = self._ask(collective, x, op)
            # One cause is one line, whatever figures it quotes for each size.
            gist = collective + re.sub(r"\b\d+\b", "", reason)
            if reason and gist not in self._logged:
                self._logged.add(gist)
                _log.warning(
                    "r4d: %s of %d %s falls back to torch.distributed: %s",
                    collective,
                    x.numel(),
                    x.dtype,
                    reason,
                )
        return reason

    def _ask(self, collective: str, x: Tensor, op: Any) -> str:
        parse_reduce(op)
        if self.communicator is None:
            return self._machines.reason
        if x.device.type != self.device.type:
            return f"the tensor is on {x.device.type}, and the communicator on {self.device.type}"
        reduces = collective in ("allreduce", "reduce_scatter")
        is_served = functools.partial(_comm_calls.is_served, self.communicator._handle, collective)
        if reduces and (name := dtype_name(x.dtype)) in NAMES:
            if is_served(x.numel(), NAMES.index(name), parse_reduce(op)):
                return ""
        elif not reduces and is_served(x.nbytes, U8, 0):
            return ""
        return self._explain(self.communicator, collective, x, op if reduces else None)

    @staticmethod
    def _explain(communicator: Communicator, collective: str, x: Tensor, op: Any) -> str:
        geometry = (
            {"dtype": x.dtype, "numel": x.numel(), "reduce": op}
            if op is not None
            else {"dtype": "u8", "numel": x.nbytes}
        )
        # This lists the refusal in `r4d.selections()`.
        communicator.select(collective, **geometry)
        return next(
            v["reason"]
            for v in communicator.explain(collective, **geometry)
            if v["name"].startswith(collective)
        )

    def _sums_in_three_steps(self, x: Tensor, op: Any) -> bool:
        # Machines may differ in their links, so `select`, which each would ask alone, has no say.
        is_known = (
            str(x.dtype).removeprefix("torch.") in NAMES and x.device.type == self.device.type
        )
        return (
            self._machines.across is not None
            and is_known
            and parse_reduce(op) == 0
            and x.numel() > 0
        )

    def _three_steps(self, x: Tensor) -> Tensor:
        """Only one shard from each rank crosses between the machines."""
        local, flat = self._machines.local, x.view(-1)
        assert local is not None
        self.counts["r4d"] += 1
        if len(flat) % local.world_size:
            padded = flat.new_zeros(math.ceil(len(flat) / local.world_size) * local.world_size)
            padded[: len(flat)] = flat
            flat = padded
        shard = Fallback(self._machines.across, self.device).all_reduce(
            local.reduce_scatter(flat), "sum"
        )
        return local.all_gather(shard)[: x.numel()].view(x.shape)


def _full_device(device: Any) -> Any:
    """A `torch.device` with its index; or else the error, which all ranks must hear of."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        full = torch.device("".join(device.lower().split()) if isinstance(device, str) else device)
    except (RuntimeError, TypeError) as error:
        return InvalidArgument(f"device is {device!r}: {error}")
    if full.type == "cuda" and (full.index or 0) >= (count := torch.cuda.device_count()):
        return InvalidArgument(f"device is {device!r}, but this process sees {count} GPUs")
    if full.type == "cuda" and full.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return full


def _op_name(op: Any) -> str:
    return op if isinstance(op, str) else str(op.name)


def _input(x: Tensor) -> Tensor:
    if type(x) is not Tensor or is_functorch_wrapped_tensor(x):
        x = unwrapped("x", x)
    return x if _is_contiguous(x) and not _is_conj(x) and not _is_neg(x) else _plain(x)


def _is_plain(x: Tensor) -> bool:
    return bool(_is_contiguous(x) and not _is_conj(x) and not _is_neg(x))


def _plain(x: Tensor) -> Tensor:
    return x if _is_plain(x) else x.resolve_conj().resolve_neg().contiguous()


def _if_plain(out: Tensor | None) -> Tensor | None:
    is_plain = out is not None and _is_contiguous(out) and not (_is_conj(out) or _is_neg(out))
    return out if is_plain else None


def _checked(out: Tensor | None, x: Tensor, numel: int) -> Tensor | None:
    if out is None:
        return None
    if type(out) is not Tensor or is_functorch_wrapped_tensor(out):
        unwrapped("out", out)
    # A `torch.device` takes longer to make than these numbers do.
    is_alike = out.dtype is x.dtype and out.get_device() == x.get_device() and not out.is_meta
    if not is_alike or out.numel() != numel:
        _check_fits(out, x, numel)
    return out


def _check_fits(out: Tensor, x: Tensor, numel: int) -> None:
    if out.dtype != x.dtype or out.numel() != numel or out.device != x.device:
        raise InvalidArgument(
            f"out has {out.numel()} {out.dtype} on {out.device}, "
            f"but the result has {numel} {x.dtype} on {x.device}"
        )


def _traced(op: Any, x: Tensor, out: Tensor | None, times: int, over: int, *rest: Any) -> Tensor:
    """Calls one of `ops`, whose result has `times / over` as many elements as `x`."""
    ops.refuse_if_untraceable(x)
    if out is None:
        return op(x, *rest, ops.REVISION)
    if isinstance(x, Proxy) or isinstance(out, Proxy):
        torch._assert(out.dtype == x.dtype, "out must have the dtype of x")
    else:
        _check_fits(out, x, x.numel() * times // over)
    return _into(out, op(x, *rest, ops.REVISION))


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    return result if out is None or out is result else out.copy_(result.view(out.shape))
