"""Workloads for the sampler at two ranks: r4d's kernel, PyTorch's ops, and one read of w2."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import r4d
from r4d.testing.timing import Workload

from .cases import Case
from .contenders import Communicator, Contender

VOCABULARY, SPLIT, MARKOV_RANK, SLOTS, TEMPERATURE = 129_280, 64_768, 256, 512, 0.7
# A call is a chain of steps, in which each token biases the next step.
_CALLS, _STEPS = 8, 5


class _Model:
    """Random logits and a Markov bias: the whole of each for the check, and this rank's shard."""

    def __init__(self, contender: Contender, batch: int, is_cached: bool) -> None:
        rank = contender.fixture.me.rank
        self.offset, self.is_cached = SPLIT * rank, is_cached
        mine = slice(self.offset, VOCABULARY if rank else SPLIT)
        shapes = (_STEPS, batch, VOCABULARY), (SLOTS, VOCABULARY), (2, VOCABULARY, MARKOV_RANK)
        torch.manual_seed(0)
        with contender.fixture.device:
            logits, cache, factors = (torch.randn(shape, dtype=torch.bfloat16) for shape in shapes)
            slots = torch.randint(SLOTS, (VOCABULARY,)) - SLOTS * (not is_cached)
            self.keys, self.start = torch.randint(1 << 40, (batch, 3)), torch.arange(batch)
        w1, w2 = factors / 4
        self.whole = logits, r4d.Markov(slots, cache, w1, w2)
        self.logits = logits[..., mine].contiguous()
        self.markov = r4d.Markov(slots, cache[:, mine].contiguous(), w1, w2[mine])

    def biased_logits(self, tokens: Sequence[Tensor]) -> Iterator[Tensor]:
        """Each step's logits over the whole vocabulary, if the steps drew these tokens."""
        logits, markov = self.whole
        for base, drawn in zip(logits, [self.start, *tokens[:-1]], strict=True):
            # A wrong token must fail the check, and not trip a device-side assertion.
            previous = drawn.clamp(0, VOCABULARY - 1)
            if self.is_cached:
                yield (base + markov.cache[markov.slot_of_token[previous]]).float()
            else:
                yield (base + markov.w1[previous] @ markov.w2.T).float()


def _poison(arrays: Sequence[Tensor]) -> None:
    for array in arrays:
        array.fill_(-1)


def by_r4d(contender: Communicator, case: Case, is_cached: bool) -> Workload:
    model = _Model(contender, case.size, is_cached)
    results: list[Any] = [None] * _STEPS

    def call(_: int) -> None:
        previous = model.start
        for step, logits in enumerate(model.logits):
            options = {"temperature": TEMPERATURE, "markov": model.markov, "out": results[step]}
            results[step] = contender.comm.sample_top32(
                logits, model.offset, model.keys, step=step, previous=previous, **options
            )
            previous = results[step].token

    def errors() -> int:
        # A matrix product adds in another order, so a bias may round the other way.
        slack, wrong = 0 if is_cached else 0.1, 0
        tokens = [drawn.token for drawn in results]
        for drawn, biased in zip(results, model.biased_logits(tokens), strict=True):
            chosen = biased.gather(1, drawn.ids.long().clamp(0, VOCABULARY - 1))
            largest, q = biased.topk(32)[0], (chosen / TEMPERATURE).softmax(1)
            wrong += not (
                torch.allclose(chosen.sort(descending=True)[0], largest, rtol=0, atol=slack)
                and torch.allclose(drawn.q, q, rtol=2 * slack, atol=2e-6)
                and (drawn.ids == drawn.token[:, None]).any(1).all()
                and not drawn.error.any()
            )
        return wrong

    def reset() -> None:
        _poison([array for drawn in results if drawn is not None for array in drawn])

    return Workload(_CALLS, call, reset, errors, _STEPS)


def by_torch(contender: Communicator, case: Case) -> Workload:
    """Its one all-gather is r4d's, which is faster than NCCL's."""
    model, batch = _Model(contender, case.size, is_cached=True), case.size
    tokens: list[Tensor] = []

    def call(_: int) -> None:
        previous = model.start
        tokens.clear()
        for logits in model.logits:
            bias = model.markov.cache[model.markov.slot_of_token[previous]]
            values, ids = (logits + bias).topk(32, sorted=False)
            both = contender.comm.all_gather(torch.stack([values.float(), ids + model.offset]))
            values, ids = both.view(2, 2, batch, 32).permute(1, 2, 0, 3).flatten(2)
            values, places = values.topk(32, sorted=False)
            q = (values / TEMPERATURE).softmax(1)
            winner = (q / torch.empty_like(q).exponential_()).argmax(1, keepdim=True)
            previous = ids.gather(1, places.gather(1, winner))[:, 0].long()
            tokens.append(previous)

    def errors() -> int:
        """Counts the tokens that are not among their step's 32 best."""
        return sum(
            int((biased.gather(1, token[:, None].clamp(0)) < biased.topk(32)[0][:, -1:]).sum())
            for token, biased in zip(tokens, model.biased_logits(tokens), strict=True)
        )

    return Workload(_CALLS, call, lambda: _poison(tokens), errors, _STEPS)


def read_w2(contender: Contender, case: Case, by_product: bool) -> Workload:
    """The least that an uncached bias must do, as a matrix-vector product or as a reduction."""
    w2 = _Model(contender, case.size, is_cached=True).markov.w2

    def read() -> Tensor:
        return w2.mv(w2[0]) if by_product else w2.view(torch.int32).amax()

    expected, latest = read().float(), [read()]

    def call(_: int) -> None:
        latest[0] = read()

    return Workload(
        _CALLS * _STEPS,
        call,
        lambda: _poison(latest),
        lambda: not torch.allclose(latest[0].float(), expected, rtol=0.02, atol=0.02),
    )
