"""Steps with a known cause of their peak, on any device. `is_mended` applies the remedy for it."""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torch_pool

PEAKS = {}


def planted(opening, remedy):
    def register(build):
        PEAKS[build.__name__] = build, opening, remedy
        return build

    return register


def peak_of(step, device):
    step()  # The first step also makes the optimizer's state.
    with torch_pool.explain_peak(device) as peak:
        step()
    return peak


def training(model, loss, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **({"foreach": False} | options))

    def step():
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(x))))


class Stack(nn.Module):
    def __init__(self, width, depth, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layers, self.call = nn.ModuleList(Layer(width) for _ in range(depth)), call

    def forward(self, x):
        for layer in self.layers:
            x = self.call(layer, x)
        return x


def checkpointed(function, *arguments):
    return checkpoint(function, *arguments, use_reentrant=False)


@planted("Logits over a vocabulary of 150,000", "chunked_loss")
def large_vocabulary(device, is_mended=False):
    model = nn.Sequential(Stack(16, 2), nn.Linear(16, 150_000)).to(device)
    x, labels = torch.ones(128, 16, device=device), torch.arange(128, device=device)

    def part(hidden, labels):
        return functional.cross_entropy(model[1](hidden), labels, reduction="sum")

    def chunked():
        chunks = zip(model[0](x).chunk(16), labels.chunk(16), strict=True)
        return sum(checkpointed(part, *each) for each in chunks)

    return training(model, chunked if is_mended else lambda: part(model[0](x), labels))


class Attention(nn.Linear):
    def forward(self, x):
        heads = super().forward(x).unflatten(-1, (2, -1)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(heads, heads, heads)
        return x + mixed.transpose(1, 2).flatten(2)


@planted("Scores of attention that is not fused, of shape [1, 2, 1024, 1024]", "fused_attention")
def attention_that_is_not_fused(device, is_mended=False):
    model = nn.Sequential(*(Attention(32, 32) for _ in range(4))).to(device)
    x = torch.ones(1, 1024, 32, device=device)
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]

    def loss():
        with sdpa_kernel(fused if is_mended else SDPBackend.MATH):
            return model(x).sum()

    return training(model, loss)


@planted("Temporaries of AdamW's foreach step", "fused_optimizer")
def foreach_optimizer(device, is_mended=False):
    model, x = Stack(256, 8).to(device), torch.ones(2, 256, device=device)
    return training(model, lambda: model(x).sum(), foreach=not is_mended, fused=is_mended)


@planted("Temporaries of evaluation", "smaller_batch")
def evaluation_with_a_larger_batch(device, is_mended=False):
    model = Stack(64, 2).to(device)
    train = training(model, lambda: model(torch.ones(32, 64, device=device)).sum())

    def step():
        train()
        with torch.no_grad():
            model(torch.ones(4096 if is_mended else 8192, 64, device=device))

    return step


@planted("Activations saved for the backward pass", "checkpointing")
def deep_model(device, is_mended=False, rows=1024):
    model = (Stack(64, 16, checkpointed) if is_mended else Stack(64, 16)).to(device)
    return training(model, lambda: model(torch.ones(rows, 64, device=device)).sum())


@planted("Activations saved for the backward pass", "smaller_batch")
def layers_that_are_not_a_list(device, is_mended=False):
    model = nn.Sequential(OrderedDict((name, Layer(64)) for name in "abcdef")).to(device)
    rows = 8192 if is_mended else 16384
    return training(model, lambda: model(torch.ones(rows, 64, device=device)).sum())
