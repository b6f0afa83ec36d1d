"""Greedy decoding with GPT-2, split across ranks by attention heads, with r4d for its sums.

    pip install torch transformers
    python examples/gpt2_tensor_parallel.py --ranks 3

It checks the tokens against the unsplit model's, and times r4d beside torch.distributed.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

import r4d
from r4d.testing.ranks import Rank, run_ranks
from r4d.testing.torch_group import join
from r4d.torch import Collectives

Sum = Callable[[Tensor], Tensor]


class SplitLinear(torch.nn.Module):
    """Some rows of a linear layer. The ranks' partial results add up to the whole layer's."""

    def __init__(self, layer: Any, rows: slice) -> None:
        super().__init__()
        self.weight, self.bias = torch.nn.Parameter(layer.weight[rows].clone()), layer.bias
        self.all_reduce: Sum

    def forward(self, x: Tensor) -> Tensor:
        return self.all_reduce(x @ self.weight) + self.bias


def keep_columns(layer: Any, parts: int, rank: int, world: int) -> slice:
    """Keeps this rank's share of each of the layer's `parts` outputs, and says which that is."""
    width = layer.nf // parts // world
    mine = slice(rank * width, (rank + 1) * width)
    for name in ("weight", "bias"):
        kept = getattr(layer, name).unflatten(-1, (parts, -1))[..., mine].flatten(-2)
        setattr(layer, name, torch.nn.Parameter(kept.clone()))
    layer.nf = parts * width
    return mine


def split(model: Any, rank: int, world: int) -> list[SplitLinear]:
    """Megatron's scheme: two all-reduces in each block."""
    for block in model.transformer.h:
        attention, mlp = block.attn, block.mlp
        attention.c_proj = SplitLinear(
            attention.c_proj, keep_columns(attention.c_attn, 3, rank, world)
        )
        attention.num_heads //= world
        attention.split_size //= world
        mlp.c_proj = SplitLinear(mlp.c_proj, keep_columns(mlp.c_fc, 1, rank, world))
    return [module for module in model.modules() if isinstance(module, SplitLinear)]


def load(name: str | None) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if name:
        return transformers.GPT2LMHeadModel.from_pretrained(name).float().eval()
    torch.manual_seed(0)
    # At the usual scale, an untrained model only repeats one token.
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(initializer_range=0.06)).eval()


def decode(model: Any, prompt: list[int], count: int) -> list[int]:
    ids = torch.tensor([prompt], device=model.device)
    whole = model.generate(ids, do_sample=False, min_new_tokens=count, max_new_tokens=count)
    return list(whole[0, len(prompt) :].tolist())


def by_torch(x: Tensor) -> Tensor:
    dist.all_reduce(x)
    return x


def serve(me: Rank, folder: str, name: str | None, prompt: list[int], count: int) -> dict[str, Any]:
    device = join(me, folder)
    model, results = load(name).to(device), {}
    if me.rank == 0:
        results["unsplit"] = decode(model, prompt, count)
    layers = split(model, me.rank, me.world)
    with Collectives(device=device) as collectives:
        routes: dict[str, Sum] = {"r4d": collectives.all_reduce, dist.get_backend(): by_torch}
        speeds = {}
        for route, all_reduce in routes.items():
            for layer in layers:
                layer.all_reduce = all_reduce
            decode(model, prompt, 2)
            me.barrier()
            start = time.perf_counter()
            results[route] = decode(model, prompt, count)
            speeds[route] = count / (time.perf_counter() - start)
        collectives.check()
    dist.destroy_process_group()
    return {"tokens": results, "speeds": speeds, "counts": collectives.counts}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--ranks", type=int, choices=(2, 3, 4), default=2)
    parser.add_argument("--tokens", type=int, choices=range(1, 513), default=32, metavar="1..512")
    parser.add_argument(
        "--prompt", default="The fastest way to add numbers across several computers is"
    )
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name, or a folder")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    arguments = parser.parse_args()

    name, tokenizer, prompt = None, None, list(range(100, 110))
    if not arguments.random_weights:
        try:
            heads = load(arguments.model).config.n_head
            tokenizer, name = (
                transformers.AutoTokenizer.from_pretrained(arguments.model),
                arguments.model,
            )
        except OSError as error:
            print(f"cannot get {arguments.model}: {str(error).splitlines()[0]}")
        else:
            prompt = tokenizer.encode(arguments.prompt)
            if heads % arguments.ranks or not 1 <= len(prompt) <= 512:
                sys.exit(f"need {heads} heads to split evenly, and a prompt of 1 to 512 tokens")
    on_gpu = torch.cuda.is_available() and not arguments.cpu
    where = f"{arguments.ranks} ranks on {'GPU' if on_gpu else 'CPU'}"
    print(f"{name or 'GPT-2 with seeded random weights'}, fp32, {where}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        job = folder, name, prompt, arguments.tokens
        try:
            ranks = run_ranks(serve, arguments.ranks, *job, on_gpu=on_gpu, patience=None)
        except r4d.Error as error:
            sys.exit(str(error))
    expected = ranks[0]["tokens"]["unsplit"]
    print(repr(tokenizer.decode(prompt + expected)) if tokenizer else expected)
    for route, speed in ranks[0]["speeds"].items():
        print(f"{route:>5}: {speed:.1f} tokens per second")
    print(f"calls by route: {ranks[0]['counts']}")
    if any(tokens != expected for rank in ranks for tokens in rank["tokens"].values()):
        sys.exit("the tokens DIFFER from the unsplit model's")
    print("every rank's tokens are the unsplit model's")


if __name__ == "__main__":
    main()
