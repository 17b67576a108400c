"""Training and generating with models from transformers and peft."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.programs.program import Setup, Step, adamw, then_empty_cache, training

TRANSFORMERS = tuple(
    f"transformers.models.{name}.modeling_{name}"
    for name in ("auto", "bert", "gpt2", "llama", "t5", "whisper")
)
PEFT = (*TRANSFORMERS, "peft")

_WORDS = 30_000  # Every model here knows at least this many.


def _loss(setup: Setup, model: Any, batch: int, length: Callable[[], int]) -> Callable[[], Any]:
    model.train()

    @setup.autocast()
    def loss() -> Any:
        tokens = setup.integers(_WORDS, setup.size(batch), length())
        return model(input_ids=tokens, labels=tokens).loss

    return loss


def _llama(setup: Setup, dtype: torch.dtype, use_cache: bool = False) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        hidden_size=setup.size(1536, 96),
        intermediate_size=setup.size(4096, 128),
        num_hidden_layers=setup.size(8),
        num_attention_heads=12,
        num_key_value_heads=4,
        use_cache=use_cache,
    )
    return AutoModelForCausalLM.from_config(config, dtype=dtype)


def _exactly(tokens: int) -> dict[str, int]:
    return {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}


def bert_tiny_batch(setup: Setup) -> Step:
    """BERT large on two short texts: the optimizer's temporaries dwarf the activations."""
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(
        hidden_size=setup.size(1024, 64),
        intermediate_size=4096,
        num_hidden_layers=setup.size(24),
        num_attention_heads=16,
    )
    model = BertForMaskedLM(config)
    return training(_loss(setup, model, 2, lambda: 64), adamw(model.parameters()))


def bert_varying_lengths(setup: Setup) -> Step:
    from transformers import BertConfig, BertForMaskedLM

    model = BertForMaskedLM(BertConfig(num_hidden_layers=setup.size(12)))
    return training(_loss(setup, model, 24, lambda: setup.length(128)), adamw(model.parameters()))


def gpt2_accumulating(setup: Setup) -> Step:
    """Accumulates the gradients of three batches, and clips them."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=setup.size(12), use_cache=False))
    loss, optimizer = _loss(setup, model, 4, lambda: setup.size(512, 8)), adamw(model.parameters())

    def step() -> None:
        for _ in range(3):
            (loss() / 3).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def llama_checkpointing(setup: Setup) -> Step:
    model = _llama(setup, torch.float32)
    model.gradient_checkpointing_enable()
    return training(_loss(setup, model, 4, lambda: setup.length(600)), adamw(model.parameters()))


def lora_emptying(setup: Setup) -> Step:
    from peft import LoraConfig, get_peft_model

    adapters = LoraConfig(r=16, target_modules="all-linear")
    model = get_peft_model(_llama(setup, torch.bfloat16), adapters)
    loss = _loss(setup, model, 4, lambda: setup.length(500))
    return then_empty_cache(training(loss, adamw(model.parameters())))


def llama_sampling(setup: Setup) -> Step:
    model = _llama(setup, torch.bfloat16, use_cache=True).eval()

    def step() -> None:
        prompts = setup.integers(_WORDS, setup.size(setup.shapes.randint(8, 48)), setup.length(300))
        mask = torch.ones_like(prompts)
        model.generate(prompts, attention_mask=mask, do_sample=True, top_p=0.9, **_exactly(8))

    return step


def t5_beam_search(setup: Setup) -> Step:
    from transformers import AutoModelForSeq2SeqLM, T5Config

    config = T5Config(num_layers=setup.size(6), decoder_start_token_id=0)
    model = AutoModelForSeq2SeqLM.from_config(config).eval()

    def step() -> None:
        texts = setup.integers(_WORDS, setup.size(32), setup.length(200))
        model.generate(texts, attention_mask=torch.ones_like(texts), num_beams=4, **_exactly(8))

    return step


def whisper_training(setup: Setup) -> Step:
    """Sound of a fixed length, with transcripts of varying length."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    frames, batch = setup.size(1500, 16), setup.size(16)
    model = WhisperForConditionalGeneration(WhisperConfig(max_source_positions=frames)).train()

    @setup.autocast()
    def loss() -> Any:
        labels = setup.integers(_WORDS, batch, setup.length(100))
        sound = setup.floats(batch, 80, 2 * frames)
        return model(input_features=sound, labels=labels, use_cache=False).loss

    return training(loss, adamw(model.parameters()))
