"""Llamas with random weights, whose dimensions split over 2, 3 and 4 ranks."""

from pathlib import Path

PROMPTS = [[(997 * row + 31 * column) % 1500 for column in range(32)] for row in range(16)]
SMALL_LAYERS, SMALL_VOCABULARY = 4, 1536


def write_small(folder: Path) -> None:
    """A checkpoint, so that every engine and rank count computes the same function."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=1536,
        intermediate_size=3072,
        num_hidden_layers=SMALL_LAYERS,
        num_attention_heads=12,
        vocab_size=SMALL_VOCABULARY,
    )
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)


def write_large(folder: Path) -> None:
    """The configuration of 3.6 billion parameters, which the engine fills with dummy values."""
    from transformers import LlamaConfig

    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        hidden_size=3072,
        intermediate_size=8448,
        num_hidden_layers=32,
        num_attention_heads=24,
        num_key_value_heads=12,
        vocab_size=32256,
    )
    config.save_pretrained(folder)
