"""One rank's GPU, and the data that all contenders work on."""

import math
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from r4d.testing.timing import use_stream

from .cases import MIB, Case
from .group import Group

TORCH_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


class Fixture:
    def __init__(self, me: Group, cases: Sequence[Case], folder: str) -> None:
        self.me, self.folder, self.stream = me, folder, me.device.stream
        self.device = torch.device(me.device.name)
        torch.set_num_threads(1)
        use_stream(me.device)
        card = torch.cuda.get_device_properties(self.device)
        self.card: str = card.name
        self.sms: int = card.multi_processor_count
        self.gpus: int = min(me.world, torch.cuda.device_count())
        self.ranks_per_gpu = math.ceil(me.world / self.gpus)
        if self.ranks_per_gpu > 1 and "CUDA_MPS_PIPE_DIRECTORY" not in os.environ:
            raise RuntimeError("ranks that share a GPU must run under benches/with-mps")

        # A contender that works in place needs room for several small arrays.
        self.largest = max(8 * MIB, *(case.size for case in cases))
        self.ordinary = self._bytes(), self._bytes()
        # A row for every rank, so that the reference needs no communication.
        self.inputs = {name: self._random(name) for name in {case.dtype for case in cases}}
        self.sums = {name: rows.sum(0) for name, rows in self.inputs.items()}

    def _bytes(self) -> Tensor:
        return torch.empty(self.largest, dtype=torch.uint8, device=self.device)

    def _random(self, name: str) -> Tensor:
        """Up to 16 of these sum exactly in bf16, in any order."""
        dtype, generator = TORCH_DTYPES[name], torch.Generator(self.device).manual_seed(0)
        shape = self.me.world, self.largest // dtype.itemsize
        return torch.randint(-16, 16, shape, generator=generator, device=self.device, dtype=dtype)
