"""The sampler beside a chain of PyTorch operations, at two ranks, five steps to a graph."""

import functools
from typing import Any

import torch
from torch import Tensor

import r4d
from r4d.cli.bench_rank import time_call
from r4d.testing.ranks import Rank, run_ranks

VOCABULARY, SPLIT, MARKOV_RANK, SLOTS, STEPS, TEMPERATURE = 129_280, 64_768, 256, 512, 5, 0.7


class Workload:
    def __init__(self, me: Rank, comm: r4d.Communicator, batch: int, is_cached: bool) -> None:
        torch.manual_seed(0)
        self.comm, self.offset = comm, SPLIT * me.rank
        mine = slice(self.offset, VOCABULARY if me.rank else SPLIT)
        shapes = (STEPS, batch, VOCABULARY), (SLOTS, VOCABULARY), (2, VOCABULARY, MARKOV_RANK)
        logits, cache, factors = (torch.randn(shape, dtype=torch.bfloat16) for shape in shapes)
        slots = torch.randint(SLOTS, (VOCABULARY,)) - SLOTS * (not is_cached)
        w1, w2 = factors / 4
        self.whole = logits, r4d.Markov(slots, cache, w1, w2)
        self.logits = logits[..., mine].contiguous()
        self.markov = r4d.Markov(slots, cache[:, mine].contiguous(), w1, w2[mine])
        self.keys, self.start = torch.randint(1 << 40, (batch, 3)), torch.arange(batch)
        self.drawn: list[Any] = [None] * STEPS

    def by_r4d(self) -> None:
        previous = self.start
        for step, logits in enumerate(self.logits):
            options = {"temperature": TEMPERATURE, "markov": self.markov, "out": self.drawn[step]}
            self.drawn[step] = self.comm.sample_top32(
                logits, self.offset, self.keys, step=step, previous=previous, **options
            )
            previous = self.drawn[step].token

    def by_torch(self) -> Tensor:
        """Its one gather is r4d's own, which is quicker than NCCL's."""
        previous, batch = self.start, len(self.start)
        for logits in self.logits:
            bias = self.markov.cache[self.markov.slot_of_token[previous]]
            values, ids = (logits + bias).topk(32, sorted=False)
            both = self.comm.all_gather(torch.stack([values.float(), ids + self.offset]))
            values, ids = both.view(2, 2, batch, 32).permute(1, 2, 0, 3).flatten(2)
            values, places = values.topk(32, sorted=False)
            q = (values / TEMPERATURE).softmax(1)
            winner = (q / torch.empty_like(q).exponential_()).argmax(1, keepdim=True)
            previous = ids.gather(1, places.gather(1, winner))[:, 0].long()
        return previous

    def check(self, is_cached: bool) -> None:
        previous, (logits, markov) = self.start, self.whole
        for base, drawn in zip(logits, self.drawn, strict=True):
            bias = (
                markov.cache[markov.slot_of_token[previous]]
                if is_cached
                else markov.w1[previous] @ markov.w2.T
            )
            biased, previous = (base + bias).float(), drawn.token
            chosen = biased.gather(1, drawn.ids.long())
            # A matrix product adds in another order, so a bias may round the other way.
            slack = 0 if is_cached else 0.1
            torch.testing.assert_close(
                chosen.sort(descending=True)[0], biased.topk(32)[0], rtol=0, atol=slack
            )
            torch.testing.assert_close(
                drawn.q, (chosen / TEMPERATURE).softmax(1), rtol=2 * slack, atol=2e-6
            )
            assert (drawn.ids == previous[:, None]).any(1).all() and not drawn.error.any()
        self.comm.check()


def run(me: Rank) -> None:
    torch.set_default_device(me.device.name)
    time = functools.partial(time_call, me, on_gpu=True)
    gpus = min(2, torch.cuda.device_count())
    lines = [
        f"\nsampler: 2 ranks on {gpus} x {torch.cuda.get_device_name()}",
        "microseconds a step in graph replay, r4d's results checked",
        "batch   cached  PyTorch    ratio uncached  read w2",
    ]
    with r4d.Communicator(me.rank, 2, me.device.name, exchange=me.exchange, timeout=10) as comm:
        for batch in (1, 2, 4):
            cached, uncached = (Workload(me, comm, batch, flag) for flag in (True, False))
            ours, theirs, slow = (
                time(call) / STEPS for call in (cached.by_r4d, cached.by_torch, uncached.by_r4d)
            )
            w2 = cached.markov.w2
            reading = min(time(w2.view(torch.int32).amax), time(functools.partial(w2.mv, w2[0])))
            cached.check(True)
            uncached.check(False)
            figures = (ours, theirs, theirs / ours, slow, reading)
            lines.append(f"{batch:5}" + "".join(f"{figure:9.2f}" for figure in figures))
    if me.rank == 0:
        print("\n".join(lines), flush=True)


if __name__ == "__main__":
    run_ranks(run, 2, on_gpu=True)
