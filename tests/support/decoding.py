"""Runs whole engines, and their reference: transformers' unsplit model, in fp32."""

import functools
import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from benches.engines.model import PROMPTS, write_small

import r4d

_COLLECTIVE = re.compile("nccl|cross_device|all_?reduce|all_?gather|reduce_?scatter", re.IGNORECASE)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_small(folder)
    return folder


@pytest.fixture(scope="module")
def results(request, model, tmp_path_factory):
    """Gives a case's result. The module's `CASES` run side by side, since each starts slowly."""
    logs = tmp_path_factory.mktemp("logs")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        running = {
            case: pool.submit(case.run, "check", model, logs, **settings)
            for case, settings in request.module.CASES.items()
        }
        yield lambda case: running[case].result()


def size(values):
    return float(np.sqrt(np.mean(np.square(values))))


@functools.cache
def _unsplit(model):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model).float().requires_grad_(False)


def exact_logits(model, tokens):
    """The logits of each step that gave `tokens`."""
    import torch

    texts = [prompt + row[:-1] for prompt, row in zip(PROMPTS, tokens, strict=False)]
    return _unsplit(model)(torch.tensor(texts)).logits[:, -len(tokens[0]) :].numpy()


def collectives(kernels):
    """Splits a profile's counts into r4d's, by kernel, and the other libraries' collectives."""
    names = sorted((kernel["name"] for kernel in r4d.kernels()), key=len, reverse=True)
    ours, others = {}, {}
    for symbol, count in kernels.items():
        if name := next((name for name in names if symbol.startswith(name)), None):
            ours[name] = ours.get(name, 0) + count
        elif _COLLECTIVE.search(symbol) and not symbol.startswith("triton_"):
            others[symbol] = count
    return ours, others
