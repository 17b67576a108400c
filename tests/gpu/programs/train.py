"""Trains on batches of varying length with deterministic algorithms, and prints every loss."""

import os
import random

import torch
from torch import nn

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
torch.set_default_device("cuda")
shapes = random.Random(0)
layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
model = nn.Sequential(
    nn.Embedding(8000, 512), nn.TransformerEncoder(layer, 4), nn.Linear(512, 8000)
)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(25):
    tokens = torch.randint(8000, (16, shapes.randint(50, 900)))
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item().hex())
print(torch.cuda.get_allocator_backend())
