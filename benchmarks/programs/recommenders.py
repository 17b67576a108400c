"""Recommenders: large embedding tables and small dense networks."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from benchmarks.programs.program import Setup, Step, adamw, training


def _mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def dlrm(setup: Setup) -> Step:
    """Predicts clicks from 16 tables of very different sizes, with dense gradients."""
    batch = setup.size(8192)
    sizes = [setup.size(1_500_000 >> number, 50) for number in range(16)]
    tables = [nn.EmbeddingBag(size, 64, mode="sum") for size in sizes]
    bottom, top = _mlp(13, 512, 256, 64), _mlp(17 * 17 + 64, 1024, 512, 1)

    def loss() -> torch.Tensor:
        dense = bottom(setup.floats(batch, 13))
        bags = [table(setup.integers(table.num_embeddings, batch, 4)) for table in tables]
        features = torch.stack([dense, *bags], 1)
        pairs = (features @ features.mT).flatten(1)
        clicks = setup.integers(2, batch, 1).float()
        return binary_cross_entropy_with_logits(top(torch.cat([dense, pairs], 1)), clicks)

    # Adagrad makes its step counters at once, and reading them from the GPU would wait for it.
    with torch.device("cpu"):
        optimizer = torch.optim.Adagrad(nn.ModuleList([*tables, bottom, top]).parameters(), lr=0)
    return training(loss, optimizer)


def two_towers(setup: Setup) -> Step:
    """Retrieval with sparse gradients, whose sizes depend on the batch."""
    batch, rows = setup.size(8192), setup.size(1_000_000, 50)
    tables = nn.ModuleList(nn.Embedding(rows, 128, sparse=True) for _ in range(2))
    towers = nn.ModuleList(_mlp(128, 1024, 128) for _ in range(2))

    def loss() -> torch.Tensor:
        history = setup.integers(rows, batch, setup.length(20))
        users = towers[0](tables[0](history).mean(1))
        items = towers[1](tables[1](setup.integers(rows, batch)))
        return cross_entropy(users @ items.T, torch.arange(batch, device=setup.device))

    # SparseAdam refuses a learning rate of zero.
    sparse = torch.optim.SparseAdam(tables.parameters(), lr=1e-9)
    return training(loss, sparse, adamw(towers.parameters()))
