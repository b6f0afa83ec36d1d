"""r4d's fused norm for vLLM: an op for compiled graphs, and the helpers that models call."""

import functools
import itertools
import sys
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from vllm.distributed.parallel_state import get_tp_group
from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm as gemma_helper
from vllm.models.common.ops import fused_allreduce_rms_norm as plain_helper
from vllm.v1.worker.ubatching import dbo_enabled

from .._engines.groups import Group
from .._engines.hooks import around
from ..norm import Normed
from ..torch.norm import FP8, rmsnorm


def tp_group() -> Group | None:
    return getattr(get_tp_group().device_communicator, "r4d", None)


def _fused(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, **form: Any
) -> Normed | None:
    group = tp_group()
    # With overlap, vLLM's own all-reduce is where one microbatch hands over to the other.
    if group is None or dbo_enabled("all-reduce-overlap"):
        return None
    return group.fused_norm(x, residual, weight, eps, **form)


@torch.library.custom_op("r4d::vllm_allreduce_rmsnorm", mutates_args=())  # type: ignore[untyped-decorator]
def allreduce_rmsnorm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    unit_offset: bool,
    scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Over the tensor-parallel group. A cached graph may run where r4d declines."""
    form: dict[str, Any] = {"unit_offset": unit_offset, "fp8": scale is not None, "scale": scale}
    normed = _fused(x, residual, weight, eps, **form)
    if normed is None:
        # vLLM's communicator for the CPU sums in place.
        total = get_tp_group().all_reduce(x.clone(memory_format=torch.contiguous_format))
        normed = rmsnorm(total, residual, weight, eps, **form)
    return normed.out, normed.residual


@allreduce_rmsnorm.register_fake  # type: ignore[untyped-decorator]
def _(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    scale = arguments[-1]
    return x.new_empty(x.shape, dtype=x.dtype if scale is None else FP8), x.new_empty(x.shape)


def _helper(
    unit_offset: bool, original: Any, hidden_states: Tensor, residual: Any, norm: Any
) -> Any:
    is_plain = getattr(norm, "variance_size_override", None) is None
    if is_plain and not is_compiling():
        arguments = hidden_states, residual, norm.weight, norm.variance_epsilon
        if (normed := _fused(*arguments, unit_offset=unit_offset)) is not None:
            return normed.out, normed.residual
    return original(hidden_states, residual, norm)


def install() -> None:
    """Models import the helpers by name, and a model's module may be loaded already."""
    helpers = {gemma_helper.fused_allreduce_gemma_rms_norm: True}
    helpers[plain_helper.fused_allreduce_rms_norm] = False
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("vllm.")]
    for (helper, unit_offset), module in itertools.product(helpers.items(), modules):
        if vars(module).get(helper.__name__) is helper:
            around(module, helper.__name__, functools.partial(_helper, unit_offset))
