"""Keeps 8 MiB of each step. Given a file, it explains that and saves a snapshot there."""

import sys

import torch

import torch_pool


def train(snapshot):
    model = torch.nn.Linear(1024, 1024, device="cuda")
    optimizer = torch.optim.Adam(model.parameters())
    history = []
    for _ in range(200):
        output = model(torch.ones(2048, 1024, device="cuda"))
        output.mean().backward()
        history.append(output.detach().clone())
        optimizer.step()
    if snapshot:
        print(torch_pool.explain())
        torch.cuda.memory._dump_snapshot(snapshot)


if __name__ == "__main__":
    if sys.argv[1:]:
        torch.cuda.memory._record_memory_history(stacks="python")
    train(sys.argv[-1] if sys.argv[1:] else None)
