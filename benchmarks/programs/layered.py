"""Training jobs whose activations take most of their memory. As in oversized.py."""

import itertools
import random
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from benchmarks.programs import oversized
from benchmarks.programs.oversized import Job


def _training(model: Any, loss: Callable[[], torch.Tensor]) -> Job:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            result = loss()
        result.backward()
        optimizer.step()
        optimizer.zero_grad()

    return Job([model.train()], step)


def _images(model: nn.Module, batch: int) -> Job:
    images = torch.randn(batch, 3, 224, 224)
    return _training(model, lambda: model(images).float().square().mean())


def _language(model: Any, batch: int, lengths: Iterable[int]) -> Job:
    tokens, length = torch.randint(30_000, (batch, max(lengths))), itertools.cycle(lengths)

    def loss() -> torch.Tensor:
        part = tokens[:, : next(length)].contiguous()
        result: torch.Tensor = model(input_ids=part, labels=part).loss
        return result

    model.config.use_cache = False
    return _training(model, loss)


def llama(lengths: Iterable[int] = (2048,)) -> Job:
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes: dict[str, Any] = {"hidden_size": 2048, "intermediate_size": 8192}
    config = LlamaConfig(
        **sizes, num_hidden_layers=16, num_attention_heads=16, num_key_value_heads=8
    )
    return _language(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), 8, lengths)


def epoch_lengths() -> list[int]:
    """They vary fourfold, and the first is the longest."""
    return [2048, *random.Random(0).choices(range(512, 2049, 8), k=15)]


def vit() -> Job:
    import timm

    return _images(timm.create_model("vit_large_patch16_224"), 128)


def resnet() -> Job:
    import timm

    return _images(timm.create_model("resnet50"), 512)


def bert() -> Job:
    from transformers import BertConfig, BertForMaskedLM

    sizes: dict[str, Any] = {"hidden_size": 1024, "intermediate_size": 4096}
    config = BertConfig(**sizes, num_hidden_layers=24, num_attention_heads=16)
    return _language(BertForMaskedLM(config), 48, [512])


def convnext() -> Job:
    import timm

    return _images(timm.create_model("convnext_base"), 160)


def swin() -> Job:
    import timm

    return _images(timm.create_model("swin_base_patch4_window7_224"), 128)


TUNED_ON: dict[str, Callable[[], Job]] = {
    "GPT-2 medium": oversized.gpt2_medium,
    "LoRA": oversized.lora,
    "Llama 1B": llama,
    "ViT-L": vit,
    "ResNet-50": resnet,
}
HELD_OUT: dict[str, Callable[[], Job]] = {
    "BERT large": bert,
    "ConvNeXt-B": convnext,
    "Swin-B": swin,
}
_LAYERS = ("Block", "Bottleneck", "DecoderLayer", "BertLayer")


def layers_of(job: Job) -> list[nn.Module]:
    """What a user would checkpoint, or compile."""
    return [each for each in job.models[0].modules() if type(each).__name__.endswith(_LAYERS)]
