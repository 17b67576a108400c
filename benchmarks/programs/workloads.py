"""Real architectures with random weights, like the jobs that made the shipped traces.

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


def _language_trainer(model: Any, batch: int, length: Callable[[], int]) -> Step:
    def loss() -> Any:
        tokens = _tokens(batch, length())
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    return _trainer(model.train(), loss)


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


def gpt2_fixed(shapes: random.Random) -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_embd=1024, n_layer=24, n_head=16))
    return _language_trainer(model, 8, lambda: 1024)


def llama_sft(shapes: random.Random) -> Step:
    model = llama()
    model.gradient_checkpointing_enable()
    return _language_trainer(model, 4, lambda: _length(shapes, 800))


def llama_lora(shapes: random.Random) -> Step:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(llama(), LoraConfig(r=16, target_modules="all-linear"))
    return _language_trainer(model, 2, lambda: _length(shapes, 700))


def llama_generate(shapes: random.Random) -> Step:
    model = llama().eval()

    def step() -> None:
        prompts = _tokens(shapes.randint(24, 96), _length(shapes, 700))
        mask = torch.ones_like(prompts)
        model.generate(
            prompts, attention_mask=mask, min_new_tokens=16, max_new_tokens=16, pad_token_id=0
        )

    return step


def resnet_multiscale(shapes: random.Random) -> Step:
    from torchvision.models import resnet50

    model = resnet50()

    def loss() -> torch.Tensor:
        side = shapes.randrange(160, 417, 64)
        scores = model(torch.randn(96, 3, side, side))
        return nn.functional.cross_entropy(scores, torch.randint(1000, (96,)))

    return _trainer(model, loss)


class _Experts(nn.Module):
    def __init__(self, width: int, shapes: random.Random) -> None:
        super().__init__()
        self.shapes = shapes
        self.router = nn.Linear(width, 8)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(8)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        drift = torch.tensor([self.shapes.gauss(0, 0.5) for _ in self.experts])
        weights, chosen = (self.router(tokens) + drift).softmax(-1).topk(2)
        result = tokens.clone()
        for index, expert in enumerate(self.experts):
            rows, rank = torch.where(chosen == index)
            result.index_add_(0, rows, expert(tokens[rows]) * weights[rows, rank, None])
        return result


def moe_train(shapes: random.Random) -> Step:
    model = nn.Sequential(*(_Experts(1024, shapes) for _ in range(8)))
    return _trainer(model, lambda: model(torch.randn(32_768, 1024)).square().mean())


def offload_streams(shapes: random.Random) -> Step:
    def pinned(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.bfloat16, device="cpu", pin_memory=True)

    weights = [pinned(4096 * (1 + layer % 4), 4096) for layer in range(4)] * 3
    saved = pinned(3 * 4096, 4096)
    inward, outward = torch.cuda.Stream(), torch.cuda.Stream()
    compute = torch.cuda.current_stream()

    def step() -> None:
        hidden = torch.randn(_length(shapes, 4096), 4096, dtype=torch.bfloat16)
        for on_host in weights:
            with torch.cuda.stream(inward):
                weight = on_host.cuda(non_blocking=True)
            compute.wait_stream(inward)
            weight.record_stream(compute)
            hidden = nn.functional.gelu(hidden @ weight.T) @ weight
            outward.wait_stream(compute)
            with torch.cuda.stream(outward):
                saved[: len(hidden)].copy_(hidden, non_blocking=True)
            hidden.record_stream(outward)

    return step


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


def load_libraries() -> None:
    """Import the libraries that the workloads use, so that no timed run has to."""
    from peft import get_peft_model  # noqa: F401
    from torchvision.models import resnet50  # noqa: F401
    from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401
