"""Says what made the peak of a training step, and the largest batch in 4 GiB. Needs no GPU."""

import torch
from torch import nn

import torch_pool

WORDS, WIDTH, LENGTH = 50_000, 128, 128
device = "cuda" if torch.cuda.is_available() else "cpu"

with torch.device(device):
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(WORDS, WIDTH), nn.TransformerEncoder(layer, 4), nn.Linear(WIDTH, WORDS)
    )
optimizer = torch.optim.AdamW(model.parameters())


def train_step(batch: int) -> None:
    tokens = torch.randint(WORDS, (batch, LENGTH), device=device)
    nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()


train_step(1)  # The first step also makes the optimizer's state.
peaks = {}
for batch in (2, 4):
    with torch_pool.explain_peak(device) as peaks[batch]:
        train_step(batch)
print(peaks[4].format(rows=6))
print("The largest batch in 4 GiB is", torch_pool.largest_batch(peaks, "4GiB"))
