"""Trains a model in less memory than it needs, and prints every loss. Needs a GPU.

    python examples/offload.py                                       # with the whole GPU
    TORCH_POOL=budget=2500MiB,offload=8GiB python examples/offload.py  # the same losses

The script itself knows nothing of torch_pool.
"""

import os

import torch
from torch import nn

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)

with torch.device("cuda"):
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(1000, 512), nn.TransformerEncoder(layer, 12), nn.Linear(512, 1000)
    )
optimizer = torch.optim.AdamW(model.parameters())

for step in range(8):
    tokens = torch.randint(1000, (32, 256), device="cuda")
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item()!r}")
