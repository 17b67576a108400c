"""Jobs that use their tensors in less usual ways, for the benchmark of offloading.

Each builds its model on the current device. Those that train draw a new length for each step.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from benchmarks.programs.oversized import Job, calling, llama, transformer

_VOCABULARY = 32_000
# The first is the longest, so that one step shows what the job needs.
LENGTHS = (1024, 768, 896)


def _training(model: Any, rows: int, step: Callable[[], object], forward: Any = None) -> Job:
    batches: Iterator[torch.Tensor] = itertools.cycle(
        [torch.randint(_VOCABULARY, (rows, length)) for length in LENGTHS]
    )

    def round_of_steps() -> None:
        for tokens in itertools.islice(batches, len(LENGTHS)):
            (forward or model)(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
            step()
            model.zero_grad()

    return Job([model.train()], round_of_steps, len(LENGTHS))


def _checkpointed(layers: int = 12) -> Any:
    model = llama(2048, layers, 1)
    model.gradient_checkpointing_enable()
    return model


def qlora() -> Job:
    from bitsandbytes.nn import Linear4bit, Params4bit
    from peft import LoraConfig, get_peft_model

    model = llama(4096, 12, 1)
    for parent in list(model.model.layers.modules()):
        for name, plain in parent.named_children():
            if isinstance(plain, nn.Linear):
                packed = Linear4bit(plain.in_features, plain.out_features, False, torch.bfloat16)
                packed.weight = Params4bit(
                    plain.weight.data, False, quant_type="nf4", module=packed
                )
                setattr(parent, name, packed.cuda())
    model.is_loaded_in_4bit = True
    model.gradient_checkpointing_enable()
    model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "down_proj"]))
    trained = [each for each in model.parameters() if each.requires_grad]
    return _training(model, 1, torch.optim.AdamW(trained, 1e-5).step)


def own_adamw() -> Job:
    class Own(torch.optim.AdamW):
        pass

    model = _checkpointed()
    return _training(model, 4, Own(model.parameters(), 1e-5, fused=True).step)


def default_adamw() -> Job:
    model = _checkpointed()
    return _training(model, 4, torch.optim.AdamW(model.parameters(), 1e-5).step)


def sharded() -> Job:
    """One rank of a process group that has been started."""
    from torch.distributed.fsdp import fully_shard

    model = _checkpointed(4)
    for module in (*model.model.layers, model):
        fully_shard(module)
    return _training(model, 2, torch.optim.AdamW(model.parameters(), 1e-5, fused=True).step)


def muon() -> Job:
    model = _checkpointed()
    matrices = [each for each in model.model.layers.parameters() if each.dim() == 2]
    return _training(model, 4, torch.optim.Muon(matrices, 1e-5).step)


def optimizer_in_backward() -> Job:
    def update(weight: torch.Tensor) -> None:
        optimizers[weight].step()
        weight.grad = None

    model = llama(2048, 12, 1)
    optimizers = {each: torch.optim.AdamW([each], 1e-5, fused=True) for each in model.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(update)
    return _training(model, 2, lambda: None)


def compiled_whole() -> Job:
    model = transformer(1, 4).train()
    compiled = torch.compile(model, dynamic=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    batches = [torch.randn(8, length, 3072, dtype=torch.bfloat16) for length in LENGTHS]

    def round_of_steps() -> None:
        for tokens in batches:
            compiled(tokens).float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return Job([model], round_of_steps, len(LENGTHS))


def compiled_blocks() -> Job:
    model: Any = transformer(1, 12)
    for block in model.blocks:
        block.compile()
    return Job([model], calling(model, 1, 4096))


def _decoding(model: Any, rows: int, prompt: int, **options: Any) -> Job:
    from transformers import DynamicCache

    cache = DynamicCache(config=model.config, **options)
    tokens = torch.randint(1000, (rows, 512))

    @torch.no_grad()
    def call(length: int = 1) -> None:
        model(tokens[:, :length], past_key_values=cache, logits_to_keep=1)

    for _ in range(prompt // 512):
        call(512)
    return Job([model.eval()], call)


def long_cache(**options: Any) -> Job:
    return _decoding(llama(1024, 16, 1), 8, 4096, **options)


def experts() -> Job:
    from transformers import AutoModelForCausalLM, MixtralConfig

    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_local_experts": 32}
    config = MixtralConfig(num_hidden_layers=8, num_attention_heads=8, **sizes)
    return _decoding(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), 1, 0)


def generating() -> Job:
    model, prompt = llama(2048, 16, 1).eval(), torch.randint(_VOCABULARY, (1, 16))
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    return Job([model], lambda: model.generate(prompt, **options), 8)
