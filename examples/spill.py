"""Trains through one batch that is too large for the budget, and prints every loss. Needs a GPU.

Run it with the argument `unlimited` to see that the losses are the same without a budget.
"""

import os
import sys

import torch
from torch import nn

import torch_pool

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch_pool.enable(budget="off" if "unlimited" in sys.argv else "2GiB", spill="4GiB")
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
torch.set_default_device("cuda")

layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
model = nn.Sequential(
    nn.Embedding(8000, 512), nn.TransformerEncoder(layer, 4), nn.Linear(512, 8000)
)
optimizer = torch.optim.AdamW(model.parameters())

for batch in (16, 16, 56, 16, 16):
    tokens = torch.randint(8000, (batch, 256))
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"batch of {batch}: loss {loss.item()!r}")

torch_pool.unspill()  # For any tensor that was made in the spike and outlived it.
stats = torch_pool.stats()
print(f"spilled {stats.peak_spilled_bytes >> 20} MiB at the peak, {stats.spilled_bytes >> 20} now")
