"""Small jobs with tensors that are cheap to make again. As in offload_jobs.py."""

import contextlib

import torch
from offload_jobs import STEPS, deep, training
from torch import nn


def with_dropout(where):
    def call(block, x):
        return nn.functional.dropout(block(x), 0.1).sin().cos()

    return training(deep(where, call=call), [8192] * 4)


def convolutions(where):
    """Batch norm changes its statistics, and the rest works in place."""
    with where:
        blocks = [
            nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
            for _ in range(12)
        ]
        model = nn.Sequential(*blocks, nn.MaxPool2d(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=True):
            loss = model(torch.randn(16, 8, 64, 64, device=where)).square().mean()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()
    yield sum(each.double().sum() for each in model.state_dict().values())


def precision_that_changes(where):
    """Only the forward pass has TF32 on a GPU, and has doubles for the quotient of integers."""

    @contextlib.contextmanager
    def other_settings():
        torch.set_float32_matmul_precision("high")
        torch.set_default_dtype(torch.float64)
        try:
            yield
        finally:
            torch.set_default_dtype(torch.float32)
            torch.set_float32_matmul_precision("highest")

    def call(block, x):
        x = x.float()
        return block(x * (counts / 7).add_(x).sin().float())

    counts = torch.randint(9, (8192, 64), device=where)
    return training(deep(where, call=call), [8192] * 3, around=other_settings)


def small_weights_that_change_before_the_backward_pass(where):
    def backward(loss):
        for block in model.blocks:
            block.norm.bias.data.add_(0.1)
            block.linear.bias.data.sub_(0.1)
        loss.backward()

    model = deep(where)
    return training(model, [8192] * 4, backward=backward)


def graphs_that_are_thrown_away(where):
    model = deep(where)
    for result in training(model, [8192] * 3):
        yield result
        yield model(torch.ones(8192, 64, device=where)).sum().detach()


def recurrent_state(where):
    """Each pass begins with the last one's result."""
    weight = (torch.randn(64, 64, device=where) / 8).requires_grad_()
    state = torch.randn(8192, 64, device=where)
    for _ in range(STEPS):
        state = state.detach()
        for _ in range(24):
            state = torch.cat((state @ weight).sin().chunk(2, 1)[::-1], 1).tanh()
        yield torch.autograd.grad(state.square().mean(), weight)[0].sum()
