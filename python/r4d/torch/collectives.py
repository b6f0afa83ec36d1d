"""The choice between r4d and `torch.distributed`, made alike on all ranks."""

import contextlib
import itertools
import logging
import math
import os
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

from .._library import parse_reduce
from ..arrays import NAMES
from ..communicator import Communicator
from ..errors import InvalidArgument
from . import machines, ops
from .fallback import Fallback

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
        timeout: float | None = None,
    ) -> None:
        group = dist.group.WORLD if group is None else group
        self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise InvalidArgument("this process is not a member of the group")
        self.device = _full_device(device)
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            self._machines = machines.connect(
                group, self.device, exact, max_bytes=max_bytes, timeout=timeout
            )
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
        self._number = next(_numbers)
        ops.LIVE[self._number] = self

    def all_reduce(self, x: Tensor, out: Tensor | None = None, op: Any = "sum") -> Tensor:
        """The reduction of every rank's `x`. `out=x` works in place."""
        if is_compiling():
            return _into(out, ops.all_reduce(x, self._number, _op_name(op)))
        # The short cut takes only tensors on the communicator's kind of device.
        is_served = op == "sum" and (x.dtype, x.numel()) in self._served_sums
        if is_served and (result := self._quick_sum(x, out)) is not None:
            self.counts["r4d"] += 1
            return result
        if comm := self._route("allreduce", x, op):
            if op == "sum":
                self._served_sums.add((x.dtype, x.numel()))
            if out is None or _is_plain(out):
                return comm.all_reduce(_plain(x), out, op)
            return _into(_checked(out, x, x.numel()), comm.all_reduce(_plain(x), None, op))
        out = _checked(out, x, x.numel())
        if self._sums_in_three_steps(x, op):
            return _into(out, self._three_steps(_plain(x)))
        return _into(out, self._fallback.all_reduce(_plain(x), op))

    def reduce_scatter(self, x: Tensor, out: Tensor | None = None, op: Any = "sum") -> Tensor:
        """This rank's part of the reduction, split along the first dimension."""
        if x.dim() == 0 or x.shape[0] % self.world_size:
            raise InvalidArgument(
                f"x has shape {tuple(x.shape)}, whose first dimension does not split "
                f"among {self.world_size} ranks"
            )
        if is_compiling():
            return _into(out, ops.reduce_scatter(x, self._number, self.world_size, _op_name(op)))
        out = _checked(out, x, x.numel() // self.world_size)
        if comm := self._route("reduce_scatter", x, op):
            return _into(out, comm.reduce_scatter(_plain(x), _if_plain(out), op))
        return _into(out, self._fallback.reduce_scatter(_plain(x), op))

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Every rank's `x`, joined along the first dimension."""
        if is_compiling():
            return _into(out, ops.all_gather(x, self._number, self.world_size))
        out = _checked(out, x, x.numel() * self.world_size)
        if comm := self._route("all_gather", x):
            return _into(out, comm.all_gather(_plain(x), _if_plain(out)))
        return _into(out, self._fallback.all_gather(_plain(x)))

    def broadcast(self, x: Tensor, root: int = 0) -> Tensor:
        """Copies the `x` of the group's rank `root` over every other rank's."""
        if not 0 <= root < self.world_size:
            raise InvalidArgument(f"root is {root}; it must be a rank below {self.world_size}")
        if is_compiling():
            ops.broadcast(x, self._number, root)
            return x
        plain = _plain(x)
        (self._route("broadcast", x) or self._fallback).broadcast(plain, root)
        return x if self.rank == root else _into(x, plain)

    def should_custom_ar(self, x: Tensor) -> bool:
        """Whether r4d would serve a sum of `x`."""
        if is_compiling():
            return not self.disabled
        return not self._reason("allreduce", x, "sum")

    def custom_all_reduce(self, x: Tensor) -> Tensor | None:
        """The sum by r4d, or None: the host then uses its own fallback."""
        if self.should_custom_ar(x):
            return self.all_reduce(x)
        if not is_compiling():
            self.counts["fallback"] += 1
        return None

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """For hosts that wrap graph capture in it. r4d itself can capture any pointer."""
        yield
        self.check()

    def check(self) -> None:
        """Raises if one of r4d's kernels that has run has failed. It does not synchronise."""
        if self._machines.local is not None:
            self._machines.local.check()

    def close(self) -> None:
        """Frees r4d's memory. All ranks call it, and later calls take the fallback."""
        if self._machines.local is not None:
            self._machines.local.close()
        if self._machines.across is not None and dist.is_initialized():
            dist.destroy_process_group(self._machines.across)
        self._machines = machines.Machines(None, None, "r4d has been closed")
        self.communicator, self.disabled = None, True
        self._forget()

    def __enter__(self) -> "Collectives":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None and self._machines.local is not None:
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
        geometry = (
            {"dtype": x.dtype, "numel": x.numel(), "reduce": op}
            if reduces
            else {"dtype": "u8", "numel": x.nbytes}
        )
        if self.communicator.select(collective, **geometry):
            return ""
        return next(
            v["reason"]
            for v in self.communicator.explain(collective, **geometry)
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


def _full_device(device: Any) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    full = torch.device("".join(device.lower().split()) if isinstance(device, str) else device)
    if full.type == "cuda" and full.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return full


def _op_name(op: Any) -> str:
    return op if isinstance(op, str) else str(op.name)


def _is_plain(x: Tensor) -> bool:
    return bool(x.is_contiguous() and not x.is_conj() and not x.is_neg())


def _plain(x: Tensor) -> Tensor:
    return x if _is_plain(x) else x.resolve_conj().resolve_neg().contiguous()


def _if_plain(out: Tensor | None) -> Tensor | None:
    return out if out is not None and _is_plain(out) else None


def _checked(out: Tensor | None, x: Tensor, numel: int) -> Tensor | None:
    if out is not None and (out.dtype, out.numel(), out.device) != (x.dtype, numel, x.device):
        raise InvalidArgument(
            f"out has {out.numel()} {out.dtype} on {out.device}, "
            f"but the result has {numel} {x.dtype} on {x.device}"
        )
    return out


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    return result if out is None or out is result else out.copy_(result.view(out.shape))
