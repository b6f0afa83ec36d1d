"""Runs SGLang for `Case.run`. On a machine with one GPU, all ranks share it."""

import collections
import gzip
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from .case import Case, serve, share_the_gpu
from .model import PROMPTS, SMALL_VOCABULARY


def _count_kernels(trace: Path) -> dict[str, int]:
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    return collections.Counter(event["name"] for event in events if event.get("cat") == "kernel")


def check(case: Case, model: str, tokens: int = 12) -> dict[str, Any]:
    """All that tests/engines asserts on. SGLang gives log-probabilities in place of logits."""
    import torch
    from sglang.srt.entrypoints import engine as entry_point

    is_shared = torch.cuda.device_count() == 1
    if is_shared:
        entry_point.compute_local_gpu_id = lambda *arguments, **keywords: 0
        os.environ["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"
        share_the_gpu(case.ranks)
    engine = entry_point.Engine(
        model_path=model,
        skip_tokenizer_init=True,
        tp_size=case.ranks,
        disable_custom_all_reduce=is_shared or case.route == "nccl",
        enable_deterministic_inference=case.invariant,
        attention_backend="triton",
        sampling_backend="pytorch",
        disable_radix_cache=True,
        context_length=128,
        max_total_tokens=4096,
        max_running_requests=len(PROMPTS),
        disable_prefill_cuda_graph=True,
        grammar_backend="none",
        disable_flashinfer_autotune=True,
        log_level="info",
    )

    def generate(batch: int, **options: Any) -> Any:
        greedy = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        return engine.generate(input_ids=PROMPTS[:batch], sampling_params=greedy, **options)

    result: dict[str, Any] = {}
    try:
        for name, batch in (("alone", 1), ("batched", len(PROMPTS))):
            every_token = [list(range(SMALL_VOCABULARY))] * batch
            rows = generate(batch, return_logprob=True, token_ids_logprob=every_token)
            steps = [row["meta_info"]["output_token_ids_logprobs"] for row in rows]
            result[name] = {
                "tokens": [row["output_ids"][-tokens:] for row in rows],
                "logits": [[[entry[0] for entry in step] for step in row] for row in steps],
            }
        with tempfile.TemporaryDirectory() as traces:
            engine.start_profile(output_dir=traces, activities=["GPU"], with_stack=False)
            generate(1)
            engine.stop_profile()
            result["kernels"] = [_count_kernels(trace) for trace in Path(traces).glob("*.json.gz")]
    finally:
        engine.shutdown()
    return result


if __name__ == "__main__":
    serve({"check": check})
