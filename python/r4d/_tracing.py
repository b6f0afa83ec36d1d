"""Keeps PyTorch's compilers and tracers away from the communicator.

They cannot see a call through ctypes, and would leave it out of their graph, or free its arrays.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .errors import InvalidArgument

_Method = TypeVar("_Method", bound=Callable[..., Any])
_REMEDY = "r4d.Communicator cannot be traced; r4d.torch.Collectives can"


def refuse_jit_trace(torch: Any) -> None:
    if torch._C._is_tracing():
        raise InvalidArgument(
            "torch.jit.trace would drop or merge r4d's collectives; use torch.compile or "
            "torch.export with r4d.torch.Collectives"
        )


def _refuse_if_traced(torch: Any) -> None:
    refuse_jit_trace(torch)
    # Every make_fx, and so every torch.export, enters a torch function mode.
    if torch._C._is_torch_function_mode_enabled():
        tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")
        if tracer is not None and tracer.get_proxy_mode() is not None:
            raise InvalidArgument(_REMEDY)


def untraced(method: _Method) -> _Method:
    """Under `torch.compile` it runs eagerly, between two graphs. Other tracers are refused."""

    @functools.wraps(method)
    def run(*arguments: Any, **options: Any) -> Any:
        if (torch := sys.modules.get("torch")) is None:
            return method(*arguments, **options)
        # Dynamo may run this function eagerly, and still compile those that it calls.
        is_compiled, native = torch.compiler.is_dynamo_compiling(), torch._C
        if is_compiled or native._dynamo.eval_frame.get_eval_frame_callback():
            torch._dynamo.graph_break(msg=_REMEDY)
            return torch.compiler.disable(method, reason=_REMEDY)(*arguments, **options)
        if native._is_tracing() or native._is_torch_function_mode_enabled():
            _refuse_if_traced(torch)
        return method(*arguments, **options)

    return cast(_Method, run)
