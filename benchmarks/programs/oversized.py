"""Jobs for the benchmark of offloading, with random weights.

Each builds its models on the current device and returns them with one step. `shrink` divides their
widths and lengths, for a check without a GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


@dataclass
class Job:
    models: list[Any]
    step: Callable[[], object]
    steps: int = 1  # How often one call of `step` goes over the model.


def _language_job(model: Any, tokens: torch.Tensor, passes: int = 1, **options: Any) -> Job:
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, **options)
    is_float = model.dtype == torch.float32

    def step() -> None:
        for _ in range(passes):
            with torch.autocast(tokens.device.type, torch.bfloat16, enabled=is_float):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return Job([model.train()], step)


def llama(width: int, layers: int, shrink: int) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=32_000 // shrink,
        hidden_size=width // shrink,
        intermediate_size=width * 7 // 2 // shrink,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=8,
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def gpt2_medium(shrink: int = 1, batch: int = 8) -> Job:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50_257 // shrink, n_embd=1024 // shrink, n_layer=24, n_head=16)
    tokens = torch.randint(config.vocab_size, (batch, 1024 // shrink))
    return _language_job(GPT2LMHeadModel(config), tokens)


def lora(shrink: int = 1) -> Job:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=16, target_modules="all-linear")
    model = get_peft_model(llama(4096, 28, shrink), config, autocast_adapter_dtype=False)
    return _language_job(model, torch.randint(32_000 // shrink, (1, 3072 // shrink)))


def checkpointed(shrink: int = 1) -> Job:
    model = llama(3072, 20, shrink)
    model.gradient_checkpointing_enable()
    tokens = torch.randint(32_000 // shrink, (2, 2048 // shrink))
    return _language_job(model, tokens, passes=4, fused=True)


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mix, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        parts = self.mix(self.norm(tokens)).unflatten(-1, (3, 24, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)
        tokens = tokens + self.out(mixed)
        result: torch.Tensor = tokens + self.feed(self.norm(tokens))
        return result


class _Transformer(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block(width).bfloat16() for _ in range(layers))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            tokens = block(tokens)
        return tokens


def transformer(shrink: int, layers: int) -> nn.Module:
    """As in a diffusion transformer. Each layer has 216 MiB of weights."""
    return _Transformer(3072 // shrink, layers).eval()


def calling(model: nn.Module, shrink: int, length: int, calls: int = 1) -> Callable[[], None]:
    tokens = torch.randn(1, length // shrink, 3072 // shrink, dtype=torch.bfloat16)

    @torch.no_grad()
    def call() -> None:
        for _ in range(calls):
            model(tokens)

    return call


def long_inference(shrink: int = 1) -> Job:
    model = transformer(shrink, 32)
    return Job([model], calling(model, shrink, 16_384))
