"""Programs under `torch.compile`. They compile little, so that a run starts in seconds."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks.programs.program import Setup, Step, adamw, training

IMPORTS = ("torch._inductor.compile_fx",)

# Tuning by timing could give each allocator's run different kernels, and worker processes would
# disturb the runs that are being timed.
_OPTIONS: dict[str, Any] = {
    "triton.autotune_pointwise": False,
    "shape_padding": False,
    "compile_threads": 1,
}


def compiled_transformer(setup: Setup) -> Step:
    """Each layer is compiled by itself, and they all share the result."""
    words, batch, length = setup.size(32_000, 100), setup.size(16), setup.size(512, 8)
    width = setup.size(768, 48)
    layers = [
        nn.TransformerEncoderLayer(width, 12, 4 * width, 0.0, batch_first=True, norm_first=True)
        for _ in range(setup.size(12))
    ]
    for layer in layers:
        layer.forward = torch.compile(layer.forward, options=_OPTIONS)  # type: ignore[method-assign]
    model = nn.Sequential(nn.Embedding(words, width), *layers, nn.Linear(width, words))

    @setup.autocast()
    def loss() -> torch.Tensor:
        tokens = setup.integers(words, batch, length)
        return cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    return training(loss, adamw(model.parameters()))


def compiled_cuda_graphs(setup: Setup) -> Step:
    """Inference from CUDA graphs, as in the mode `reduce-overhead`, then a search outside them."""
    width, batch = setup.size(2048, 16), setup.size(1024)
    layers = [
        layer
        for _ in range(3)
        for layer in (nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
    ]
    encode = torch.compile(nn.Sequential(*layers), options=_OPTIONS | {"triton.cudagraphs": True})
    documents = setup.floats(setup.size(100_000, 20), width)

    @torch.no_grad()
    def step() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        queries = encode(setup.floats(batch, width))
        (queries @ documents.T).topk(10).indices.cpu()

    return step
