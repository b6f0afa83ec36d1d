"""Checks r4d's sticky error at each step, before the step's tokens leave the worker."""

from typing import Any

from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu_worker import Worker

from .._engines.groups import check_all
from .._engines.hooks import around


class _Checked(AsyncModelRunnerOutput):
    """The step's kernels have run only once `get_output` has its tokens."""

    def __init__(self, output: Any) -> None:
        self._output = output

    def get_output(self) -> Any:
        output = self._output.get_output()
        check_all()
        return output

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()


def _step(original: Any, *arguments: Any, **keywords: Any) -> Any:
    check_all()
    output = original(*arguments, **keywords)
    if isinstance(output, AsyncModelRunnerOutput):
        return _Checked(output)
    check_all()
    return output


def install() -> None:
    around(Worker, "execute_model", _step)
    around(Worker, "sample_tokens", _step)
