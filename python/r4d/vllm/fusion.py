"""A compiler pass that replaces an all-reduce and the norm after it with r4d's fused op.

It runs before vLLM's own fusions, which then get the forms and the batch sizes that it leaves.
"""

import operator
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.compilation.passes.utility.noop_elimination import NoOpEliminationPass

from .._engines.hooks import around
from ..torch.norm import FP8
from .config import most_fused_tokens
from .norm import tp_group

_aten, _convert = torch.ops.aten, torch.ops.prims.convert_element_type.default


class FuseAllReduceAndNorm(InductorPass):
    def __init__(self, config: Any) -> None:
        self._model, self._most_tokens = config.model_config, most_fused_tokens(config)

    def uuid(self) -> str:
        return str(self.hash_source(Path(__file__).read_text(), str(self._most_tokens)))

    def is_applicable_for_range(self, compile_range: Any) -> bool:
        group, model = tp_group(), self._model
        return (
            group is not None
            and compile_range.end <= self._most_tokens
            and not group.declines_norm(model.dtype, compile_range.end, model.get_hidden_size())
        )

    def __call__(self, graph: Graph) -> None:
        group = tp_group()
        assert group is not None
        for node in graph.find_nodes(op="call_function", target=torch.ops.vllm.all_reduce.default):
            if _argument(node, 1, "group_name") == group.name:
                _fuse(graph, node, self._model.get_hidden_size())


def _argument(node: Node, position: int, name: str) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name)


def _is_call(node: Any, target: Any, *rest: Any) -> bool:
    """`rest` are the arguments after the first."""
    return isinstance(node, Node) and node.target == target and node.args[1:] == rest


def _only_user(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _result(node: Node, index: int) -> Any:
    return next((user for user in node.users if _is_call(user, operator.getitem, index)), None)


def _unit_offset(weight: Node) -> tuple[Node, bool]:
    """Gemma's norm uses `weight.float() + 1`, which the kernel can compute itself."""
    if _is_call(weight, _aten.add.Tensor, 1) and _is_call(weight.args[0], _convert, torch.float32):
        return weight.args[0].args[0], True
    return weight, False


def _static_fp8(normed: Node) -> tuple[list[Node], Node | None]:
    """The nodes that quantise `normed` with one static scale, and that scale."""
    steps = [_only_user(normed)]
    while len(steps) < 5 and steps[-1] is not None:
        steps.append(_only_user(steps[-1]))
    if steps[-1] is None:
        return [], None
    widened, scaled, at_least, at_most, narrowed = steps
    inverse: Any = scaled.args[-1] if scaled.args else None
    if not (
        _is_call(widened, _convert, torch.float32)
        and _is_call(scaled, _aten.mul.Tensor, inverse)
        and _is_call(inverse, _aten.reciprocal.default)
        and _is_call(at_least, _aten.clamp_min.default, -448)
        and _is_call(at_most, _aten.clamp_max.default, 448)
        and _is_call(narrowed, _convert, FP8)
    ):
        return [], None
    # vLLM gives the scale two dimensions with views. The kernel needs only its memory.
    scale = inverse.args[0]
    while scale.target in (_aten.view.default, _aten.reshape.default, _aten.unsqueeze.default):
        scale = scale.args[0]
    value = scale.meta["val"]
    is_static = scale.op == "placeholder" and value.dtype == torch.float32 and value.numel() == 1
    return (steps, scale) if is_static else ([], None)


def _is_quantised_to_fp4(normed: Node) -> bool:
    """FlashInfer fuses that form, which r4d lacks."""
    readers = [reader for user in normed.users for reader in (user, *user.users)]
    return any("fp4_quant" in str((reader.target, reader.args[:1])) for reader in readers)


def _norm_of(node: Node, target: Any) -> Any:
    norms = (user for user in node.users if user.target == target and user.args[0] is node)
    return next((norm for norm in norms if not norm.kwargs), None)


def _addend(total: Node) -> Node | None:
    """The residual, if the only reader of `total` adds one."""
    add = _only_user(total)
    if add is None or add.target != _aten.add.Tensor or add.kwargs:
        return None
    other = add.args[add.args[0] is total]
    if not isinstance(other, Node):
        return None
    ours, theirs = total.meta["val"], other.meta["val"]
    is_alike = isinstance(theirs, torch.Tensor) and theirs.dtype == ours.dtype
    return other if is_alike and statically_known_true(sym_eq(theirs.shape, ours.shape)) else None


def _fuse(graph: Graph, total: Node, cols: int) -> None:
    """Fuses `total`, an all-reduce, with a norm that reads it, if there is one that r4d has."""
    if total.meta["val"].shape[-1] != cols:
        return
    # The kernel gives only the sum plus the residual, so no other node may need the sum itself.
    norm = _norm_of(total, torch.ops.vllm_ir.fused_add_rms_norm.default)
    if norm and _only_user(total):
        _, residual, weight, eps, *rest = norm.args
        normed, summed = _result(norm, 0), _result(norm, 1)
    else:
        # The Transformers backend, which runs Llama by default, adds the residual by itself.
        residual = _addend(total)
        summed = _only_user(total) if residual else total
        if not (norm := _norm_of(summed, torch.ops.vllm_ir.rms_norm.default)):
            return
        _, weight, eps, *rest = norm.args
        normed = norm
    if normed is None or weight is None or any(rest) or _is_quantised_to_fp4(normed):
        return
    weight, has_offset = _unit_offset(weight)
    quantising, scale = _static_fp8(normed)
    arguments = total.args[0], residual, weight, eps, has_offset, scale
    # The op must follow its inputs, and precede the nodes that read the sum.
    place = max(node for node in (total, *arguments) if isinstance(node, Node))
    if residual is total or any(user <= place for user in (summed or norm).users):
        return

    with graph.inserting_before(place.next):
        fused = graph.call_function(torch.ops.r4d.vllm_allreduce_rmsnorm.default, arguments)
        with total.meta["val"].fake_mode:
            fused.meta["val"] = fused.target(*torch.fx.map_arg(arguments, lambda n: n.meta["val"]))
        for index, old in enumerate([quantising[-1] if quantising else normed, summed]):
            new = graph.call_function(operator.getitem, (fused, index))
            new.meta["val"] = fused.meta["val"][index]
            if old is not None:
                old.replace_all_uses_with(new)
    for node in sorted({*quantising, normed, summed, norm, total} - {None}, reverse=True):
        graph.erase_node(node)


def _configure(original: Any, self: Any, config: Any) -> None:
    original(self, config)
    if most_fused_tokens(config):
        # vLLM's first pass removes reshapes that would hide the pattern.
        position = int(bool(self.passes) and isinstance(self.passes[0], NoOpEliminationPass))
        self.passes.insert(position, FuseAllReduceAndNorm(config))


def install() -> None:
    around(PostGradPassManager, "configure", _configure)
