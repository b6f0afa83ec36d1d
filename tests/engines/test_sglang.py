"""SGLang from PyPI decodes with `R4D_SGLANG=1`. It kills its ranks at the end, so not under MPS."""

import importlib.util

import numpy as np
import pytest
from benches.engines.case import Case
from benches.engines.model import SMALL_LAYERS

from decoding import collectives, exact_logits, model, results, size  # noqa: F401

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang"),
]
STOCK, INVARIANT = Case("sglang", 2, "nccl"), Case("sglang", 3, "r4d", invariant=True)
ON_R4D = [Case("sglang", 2, "r4d"), Case("sglang", 3, "r4d"), INVARIANT]
CASES = {case: {"R4D_TIMEOUT_MS": "120000"} for case in (STOCK, *ON_R4D)}


@pytest.mark.parametrize("case", ON_R4D, ids=str)
def test_every_collective_of_a_step_is_a_kernel_of_r4d(results, case):
    steps, by_rank = len(results(case)["alone"]["tokens"][0]), results(case)["kernels"]
    assert len(by_rank) == case.ranks
    for kernels in by_rank:
        ours, others = collectives(kernels)
        sums = sum(count for name, count in ours.items() if name.startswith("allreduce"))
        # The scheduler may have started one more step before it sees that the text is complete.
        assert not others and sums / (1 + 2 * SMALL_LAYERS) in (steps, steps + 1), (ours, others)


def test_two_ranks_give_stocks_tokens_and_log_probabilities(results):
    ours, stock = results(ON_R4D[0]), results(STOCK)
    assert collectives(stock["kernels"][0])[1]
    assert ours["alone"]["tokens"] == stock["alone"]["tokens"]
    assert np.array_equal(ours["alone"]["logits"], stock["alone"]["logits"])


@pytest.mark.parametrize("case", ON_R4D, ids=str)
def test_the_results_are_as_near_to_the_unsplit_fp32_model_as_stocks(results, model, case):
    def error(run):
        exact = exact_logits(model, run["tokens"])
        return size(run["logits"] - (exact - np.logaddexp.reduce(exact, axis=-1, keepdims=True)))

    ours, stock = error(results(case)["batched"]), error(results(STOCK)["batched"])
    print(f"{case}: error {ours:.5f}, stock's {stock:.5f}")
    assert ours < 1.25 * stock < 1 / 32


def test_in_deterministic_mode_a_prompt_decodes_alike_alone_and_among_16(results):
    alone, batched = results(INVARIANT)["alone"], results(INVARIANT)["batched"]
    assert alone["tokens"][0] == batched["tokens"][0]
    assert np.array_equal(alone["logits"][0], batched["logits"][0])
