"""r4d for one of an engine's process groups, and the error check over all of them."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from .. import _abi, _comm_calls, _shapes
from ..arrays import NAMES, dtype_name
from ..errors import Error
from ..norm import Normed
from ..torch.machines import Settings
from ..torch.router import Router
from ..torch.tensors import check_output, if_plain, into, plain_input

# For larger batches the fused norm, a one-shot, gains nothing over an all-reduce and a norm.
MOST_FUSED_BYTES = 512 << 10
# Shorter sums, such as those of a decode step, stay exact under `R4D_COMPRESS`.
LEAST_COMPRESSED_BYTES = 1 << 20

_open: list["Group"] = []
# vLLM checks from a thread of its own, while the main thread may be closing a group.
_closing = threading.Lock()


class Group(Router):
    """`coordinator` is the engine's `GroupCoordinator`, which vLLM and SGLang have in common.

    In deterministic mode r4d takes every sum of a dtype that it has. If r4d cannot start, the
    engine keeps all of the group's calls, and its own deterministic mode applies.
    """

    def __init__(self, coordinator: Any, deterministic: bool, log: logging.Logger) -> None:
        settings = Settings(
            deterministic=deterministic, compress=os.environ.get("R4D_COMPRESS", "").strip() or None
        )
        super().__init__(coordinator.cpu_group, coordinator.device, settings, self._report)
        self.name, self._log = coordinator.unique_name, log
        _open.append(self)
        # This group is always used, and the engine has yet to measure the free memory.
        if self.name.partition(":")[0] == "tp":
            self.start()

    def all_reduce(self, x: Tensor, out: Tensor | None = None, op: Any = "sum") -> Tensor | None:
        if x.nbytes < LEAST_COMPRESSED_BYTES or op != "sum" or not self._compresses(x):
            return super().all_reduce(x, out, op)
        assert self.communicator is not None
        check_output(out, x, x.numel())
        self.counts["r4d"] += 1
        total = self.communicator.all_reduce(plain_input(x), if_plain(out), compress="wht6")
        return into(out, total)

    def all_gather(self, x: Tensor, out: Tensor | None = None, dim: int = 0) -> Tensor | None:
        return super().all_gather(x, out, dim) if self.fits("all_gather", x, out) else None

    def reduce_scatter(
        self, x: Tensor, out: Tensor | None = None, op: Any = "sum", dim: int = 0
    ) -> Tensor | None:
        fits = self.fits("reduce_scatter", x, out)
        return super().reduce_scatter(x, out, op, dim) if fits else None

    def all_to_all(self, x: Tensor, out: Tensor | None = None) -> Tensor | None:
        return super().all_to_all(x, out) if self.fits("all_to_all", x, out) else None

    def all_gatherv(
        self, inputs: Sequence[Tensor], sizes: Any, outs: Sequence[Tensor | None] = ()
    ) -> list[Tensor] | None:
        """The engines ignore equal `sizes`: each input then has its own size, on all ranks."""
        if not 0 < len(inputs) <= _comm_calls.MOST_ARRAYS:
            return None
        outs = outs or [None] * len(inputs)
        if not _are_equal(sizes):
            return super().all_gatherv(inputs, sizes, outs)
        shapes = [_shapes.gathered(x.shape, 0, self.world_size) for x in inputs]
        joined = super().all_gatherv([x[None] for x in inputs], [1] * self.world_size, outs)
        return joined and [x.view(shape) for x, shape in zip(joined, shapes, strict=True)]

    def reduce_scatterv(
        self, x: Tensor, sizes: Any, out: Tensor | None = None, op: Any = "sum"
    ) -> Tensor | None:
        if _are_equal(sizes):
            return self.reduce_scatter(x, out, op)
        return super().reduce_scatterv(x, sizes, out, op)

    def fused_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, **form: Any
    ) -> Normed | None:
        """Deterministic mode fuses nothing, since the engine's own norm rounds differently."""
        if x.nbytes > MOST_FUSED_BYTES or self.settings.deterministic:
            return None
        return self.allreduce_rmsnorm(x, residual, weight, eps, **form)

    @contextlib.contextmanager
    def graph_capture(self, original: Any, *arguments: Any, **keywords: Any) -> Iterator[Any]:
        """Wraps the engine's own context, for a group whose ranks always run the same batch."""
        self.start()
        scope = self.capture_scope(True) if self.can_open_scope() else contextlib.nullcontext()
        with scope, original(*arguments, **keywords) as context:
            yield context

    def close(self) -> None:
        """A failure is logged, since the engine must go on to close its other groups."""
        with _closing:
            if self in _open:
                _open.remove(self)
        try:
            super().close()
        except Error as error:
            self._log.error("r4d had failed in the group %s: %s", self.name, error)

    def _compresses(self, x: Tensor) -> bool:
        """A compressed sum's bits depend on the batch, so deterministic mode has none."""
        if not self.settings.compress or self.settings.deterministic:
            return False
        self.start()
        name = dtype_name(x.dtype)
        if self.communicator is None or x.device.type != self.device.type or name not in NAMES:
            return False
        question = "allreduce", x.numel(), NAMES.index(name), _abi.REDUCE_SUM
        handle, codec = self.communicator._handle, _abi.COMPRESS_WHT6
        return _comm_calls.is_served(handle, *question, compress=codec)

    def _report(self, reason: str) -> None:
        if self.rank != 0:
            return
        if reason:
            self._log.warning("r4d is not used for the group %s: %s", self.name, reason)
            return
        assert self.communicator is not None
        self._log.info(
            "r4d serves the all-reduce, all-gather and reduce-scatter of the group %s: "
            "%d ranks, link %s%s",
            self.name,
            self.world_size,
            self.communicator.link,
            ", deterministic"
            if self.settings.deterministic
            else ", long sums compressed" * bool(self.settings.compress),
        )


def _are_equal(sizes: Sequence[int] | None) -> bool:
    return sizes is None or len(set(sizes)) == 1


def check_all(wait: bool = False) -> None:
    """Raises if a kernel has failed in any group. With `wait`, it first waits for the kernels.

    A graph's replay never enters Python, so without this a failure would be silent NaN.
    """
    with _closing:
        try:
            for group in _open:
                group.synchronize() if wait else group.check()
        except Error:
            # Later checks must find this cause first, and not the aborts that follow from it.
            _open.insert(0, _open.pop(_open.index(group)))
            # This rank makes no more calls, so its peers in other groups must not wait for it.
            for group in _open:
                group.abort()
            raise
