"""What the backend returns for a call that r4d has run."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .router import Router


class Work(dist.Work):
    """r4d has enqueued the call on the current stream. On the CPU, the call is over."""

    def __init__(self, router: Router, outputs: list[Tensor], is_async: bool) -> None:
        super().__init__()
        self._router, self._outputs = router, outputs
        self._stream = self._done = None
        if router.device.type == "cuda" and is_async:
            self._stream = torch.cuda.current_stream(router.device)
            self._done = self._stream.record_event()

    def wait(self, timeout: Any = None) -> bool:
        """As with NCCL, the current stream waits, and the host does not."""
        if self._done is not None:
            torch.cuda.current_stream(self._router.device).wait_event(self._done)
        self._router.check()
        return True

    def is_completed(self) -> bool:
        return self._done is None or bool(self._done.query())

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Any:
        device = self._router.device
        future = torch.futures.Future(devices=[device] if device.type == "cuda" else None)
        # A future makes its consumers wait for the stream on which it was completed.
        with torch.cuda.stream(self._stream):
            future.set_result(self._outputs)
        return future
