"""Methods that vLLM adds to each worker, for `LLM.collective_rpc`."""

import collections
import os
import time
from typing import Any

import torch
from vllm.distributed.device_communicators import custom_all_reduce
from vllm.platforms import current_platform

if current_platform.device_count() == 1:
    # A GPU is not its own peer, so vLLM would turn its custom all-reduce off.
    custom_all_reduce._can_p2p = lambda rank, world_size: True
    type(current_platform).is_fully_connected = classmethod(lambda cls, devices: True)

if os.environ.get("CAPTURE_ON_OWN_SMS"):
    from vllm.v1.worker.gpu import cudagraph_utils

    from .own_sms import stream_for

    _graph_capture = cudagraph_utils.graph_capture
    cudagraph_utils.graph_capture = lambda device, stream=None: _graph_capture(
        device, stream_for(torch.distributed.get_rank(), torch.distributed.get_world_size())
    )


class Extension:
    rank: int
    model_runner: Any

    def begin_kernel_count(self) -> None:
        torch.cuda.synchronize()
        self._kernels = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._kernels.start()

    def end_kernel_count(self) -> dict[str, int]:
        torch.cuda.synchronize()
        self._kernels.stop()
        return dict(collections.Counter(event.name for event in self._kernels.events()))

    def stop_calling(self, rank: int, seconds: float) -> None:
        """That rank sleeps before its next step."""
        if self.rank == rank:
            step = self.model_runner.execute_model

            def late_step(*arguments: Any, **keywords: Any) -> Any:
                self.model_runner.execute_model = step
                time.sleep(seconds)
                return step(*arguments, **keywords)

            self.model_runner.execute_model = late_step

    def time_decode_graph(self, batch: int, replays: int) -> float:
        """Microseconds for the model alone, without the sampler and the scheduler."""
        graphs = self.model_runner.cudagraph_manager.graphs
        graph = next(graph for shape, graph in graphs.items() if shape.num_tokens == batch)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The first replay lines the ranks up.
        graph.replay()
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / replays
