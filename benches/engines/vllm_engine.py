"""Runs vLLM for `Case.run`. On a machine with one GPU, all ranks share it."""

import contextlib
import fcntl
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .case import Case, serve, share_the_gpu
from .model import PROMPTS

BATCHES = 1, len(PROMPTS)


@contextlib.contextmanager
def _engine(case: Case, model: str, options: dict[str, Any], alone: bool = False) -> Iterator[Any]:
    os.environ.update(
        VLLM_BATCH_INVARIANT=str(int(case.invariant)),
        # With the scheduler in this process, all prompts of a call join the same batch.
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        # After this time vLLM kills its workers, which is not safe under MPS.
        VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS="120",
    )
    from vllm import LLM, EngineArgs
    from vllm.platforms import current_platform

    is_shared = current_platform.device_count() == 1
    if is_shared:
        # This is `--device-ids 0,0`, which vLLM's parser refuses.
        EngineArgs._resolve_device_ids = lambda self: [0] * case.ranks
        share_the_gpu(case.ranks)
    if is_shared or case.route == "nccl":
        # These two routes need multicast.
        os.environ.update(VLLM_ALLREDUCE_USE_FLASHINFER="0", VLLM_ALLREDUCE_USE_SYMM_MEM="0")
    compilation: dict[str, Any] = {"cudagraph_capture_sizes": list(BATCHES)}
    if not case.compiled:
        compilation |= {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    elif case.route == "nccl":
        compilation |= {"pass_config": {"fuse_allreduce_rms": False}}

    with Path(model, "config.json").open() as turn:
        if alone:
            fcntl.flock(turn, fcntl.LOCK_EX)
        llm = LLM(
            model,
            skip_tokenizer_init=True,
            tensor_parallel_size=case.ranks,
            distributed_executor_backend="mp",
            worker_extension_cls="benches.engines.vllm_worker.Extension",
            disable_custom_all_reduce=case.route == "nccl",
            compilation_config=compilation,
            attention_backend="TRITON_ATTN",
            enable_prefix_caching=False,
            max_model_len=128,
            max_num_seqs=len(PROMPTS),
            max_num_batched_tokens=sum(map(len, PROMPTS)),
            gpu_memory_utilization=0.05,
            **options,
        )
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()


def _generate(llm: Any, batch: int, tokens: int, **sampling: Any) -> list[Any]:
    from vllm import SamplingParams

    greedy = SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **sampling
    )
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS[:batch]]
    return [result.outputs[0] for result in llm.generate(prompts, greedy, use_tqdm=False)]


def check(case: Case, model: str, tokens: int = 12) -> dict[str, Any]:
    """All that tests/engines asserts on."""
    options = {"max_logprobs": -1, "logprobs_mode": "raw_logits", "kv_cache_memory_bytes": 1 << 26}
    result: dict[str, Any] = {}
    with _engine(case, model, options) as llm:
        for name, batch in zip(("alone", "batched"), BATCHES, strict=True):
            rows = _generate(llm, batch, tokens, logprobs=-1)
            logits = [
                [[step[i].logprob for i in sorted(step)] for step in r.logprobs] for r in rows
            ]
            result[name] = {"tokens": [list(row.token_ids) for row in rows], "logits": logits}

        llm.collective_rpc("begin_kernel_count")
        _generate(llm, 1, tokens)
        result["kernels"] = llm.collective_rpc("end_kernel_count")

        if deadline := os.environ.get("STOP_A_RANK") and os.environ["R4D_TIMEOUT_MS"]:
            llm.collective_rpc("stop_calling", args=(1, int(deadline) / 1000 + 10))
            try:
                result["after_the_stop"] = list(_generate(llm, 1, 1)[0].token_ids)
            except Exception as error:
                result["after_the_stop"] = str(error)
    return result


def time_steps(case: Case, model: str, samples: int = 3) -> dict[str, dict[int, float]]:
    """The median microseconds of a whole step and of its graph, by batch size."""

    def seconds(batch: int, tokens: int) -> float:
        start = time.perf_counter()
        _generate(llm, batch, tokens)
        return time.perf_counter() - start

    def step(batch: int) -> float:
        """The difference of two lengths leaves out the prefill."""
        seconds(batch, 4)
        return (seconds(batch, 68) - seconds(batch, 4)) / 64 * 1e6

    def graph(batch: int) -> float:
        return float(max(llm.collective_rpc("time_decode_graph", args=(batch, 16))))

    options = {"load_format": "dummy", "kv_cache_memory_bytes": (1 << 29) // case.ranks}
    with _engine(case, model, options, alone=True) as llm:
        return {
            measure.__name__: {
                batch: statistics.median(measure(batch) for _ in range(samples))
                for batch in BATCHES
            }
            for measure in (step, graph)
        }


if __name__ == "__main__":
    serve({"check": check, "time": time_steps})
