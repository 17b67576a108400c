"""A diffusion U-Net, in plain PyTorch."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn.functional import avg_pool2d, interpolate, mse_loss

from benchmarks.programs.program import Setup, Step, adamw, training

_TIME_WIDTH = 256


def _convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.GroupNorm(8, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)
    )


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = _convolution(inputs, outputs), _convolution(outputs, outputs)
        self.time = nn.Linear(_TIME_WIDTH, outputs)
        self.shortcut = nn.Conv2d(inputs, outputs, 1)

    def forward(self, images: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        hidden = self.second(self.first(images) + self.time(time)[:, :, None, None])
        return torch.add(hidden, self.shortcut(images))


class _UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width, width, 2 * width, 4 * width]
        self.time = nn.Sequential(nn.Linear(1, _TIME_WIDTH), nn.SiLU())
        self.stem, self.head = nn.Conv2d(4, width, 3, padding=1), _convolution(width, 4)
        self.down = nn.ModuleList(_Block(a, b) for a, b in pairwise(widths))
        self.middle = nn.TransformerEncoderLayer(widths[-1], 8, batch_first=True, norm_first=True)
        self.up = nn.ModuleList(_Block(2 * a, b) for a, b in pairwise(reversed(widths)))

    def forward(self, images: torch.Tensor, noise_levels: torch.Tensor) -> torch.Tensor:
        time, hidden, skipped = self.time(noise_levels), self.stem(images), []
        for block in self.down:
            skipped.append(block(hidden, time))
            hidden = avg_pool2d(skipped[-1], 2)
        hidden = self.middle(hidden.flatten(2).mT).mT.reshape(hidden.shape)
        for block in self.up:
            hidden = block(torch.cat([interpolate(hidden, scale_factor=2), skipped.pop()], 1), time)
        noise: torch.Tensor = self.head(hidden)
        return noise


def unet_training(setup: Setup) -> Step:
    """Keeps a moving average of the weights, as diffusion models do."""
    model, batch, side = _UNet(setup.size(128, 8)), setup.size(32), setup.size(64, 16)
    average = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn()
    )

    @setup.autocast()
    def loss() -> torch.Tensor:
        noise, levels = setup.floats(batch, 4, side, side), setup.floats(batch, 1).sigmoid()
        noisy = torch.lerp(setup.floats(*noise.shape), noise, levels[:, :, None, None])
        return mse_loss(model(noisy, levels), noise)

    train = training(loss, adamw(model.parameters()))

    def step() -> None:
        train()
        average.update_parameters(model)

    return step


def unet_sampling(setup: Setup) -> Step:
    """A step serves one request: four rounds of denoising, at one of three sizes."""
    model, batch = _UNet(setup.size(192, 8)).eval(), setup.size(8)

    @torch.no_grad()
    @setup.autocast()
    def step() -> None:
        side = setup.size(setup.shapes.choice([64, 96, 128]), 16)
        images = setup.floats(batch, 4, side, side)
        for level in (1.0, 0.75, 0.5, 0.25):
            images = images - model(images, images.new_full((batch, 1), level)) / 4

    return step
