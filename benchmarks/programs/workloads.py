"""Real architectures with random weights, for the demo and the smaller benchmarks.

A workload builds its model and returns one step. Shapes come from the seeded generator that it is
given, so every allocator sees the same ones.
"""

import math
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Step = Callable[[], object]


def _length(shapes: random.Random, median: int) -> int:
    return min(3 * median, max(16, int(shapes.lognormvariate(math.log(median), 0.6))))


def _tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(32_000, (batch, length))


def _trainer(model: nn.Module, loss: Callable[[], torch.Tensor]) -> Step:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
    half = torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16

    def step() -> None:
        with torch.autocast("cuda", half):
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def llama() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=4096,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config).bfloat16()


def transformer_batch() -> int:
    """A batch for `transformer` that fits in the memory that is free now."""
    return max(1, min(16, torch.cuda.mem_get_info()[0] >> 32))


def transformer(shapes: random.Random, batch: int) -> Step:
    """Needs nothing but PyTorch."""
    layer = nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True, norm_first=True)
    encoder = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(32_000, 768), encoder, nn.Linear(768, 32_000))

    def loss() -> torch.Tensor:
        tokens = _tokens(batch, _length(shapes, 400))
        return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    return _trainer(model, loss)


def small_batch_generator(tokens: int) -> Step:
    """Launch-bound: the GPU finishes each kernel before the host has queued the next."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    model, prompt = llama().eval(), _tokens(1, 32)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
    return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **lengths)
