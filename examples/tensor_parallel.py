"""Decodes with transformers' own tensor parallelism, on the backend "r4d".

    torchrun --nproc-per-node 3 examples/tensor_parallel.py

It needs torch, transformers and accelerate, and takes a GPU for each rank if there are any. It
checks the greedy tokens against those of the unsplit model.
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import r4d.torch

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--prompt", default="What is an all-reduce?")
parser.add_argument("--tokens", type=int, default=24)
options = parser.parse_args()

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("r4d")

tokenizer = AutoTokenizer.from_pretrained(options.model)
split = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, tp_plan="auto")
chat = [{"role": "user", "content": options.prompt}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
greedy = {**prompt.to(split.device), "max_new_tokens": options.tokens, "do_sample": False}
tokens = split.generate(**greedy)[0].tolist()
calls, rank = r4d.torch.counts(), dist.get_rank()
everyones = [None] * dist.get_world_size()
dist.all_gather_object(everyones, tokens)
dist.destroy_process_group()

if rank == 0:
    print(tokenizer.decode(tokens), f"calls: {calls}", sep="\n")
    whole = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    expected = whole.to(split.device).generate(**greedy)[0].tolist()
    if any(theirs != expected for theirs in everyones):
        sys.exit(f"The unsplit model says:\n{tokenizer.decode(expected)}")
    print("Every rank's tokens are the unsplit model's.")
