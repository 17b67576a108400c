"""Runs the Python code of one guide, in order: `guide.py PAGE`.

A guide leaves out the reader's own job, so a small one stands in for it.
"""

import re
import sys
from pathlib import Path
from unittest import mock

import numpy
import torch

import torch_pool


class Model(torch.nn.Linear):
    def generate(self, prompt):
        return self(prompt).argmax(-1)


def readers_job():
    model = Model(1024, 1024, device="cuda")

    def train_step(size=1):
        model(torch.ones(4096 * size, 1024, device="cuda")).square().mean().backward()

    batch = torch.ones(8, 1024, device="cuda")
    return {
        "model": model,
        "load_my_model": lambda: Model(1024, 1024),
        "train": train_step,
        "train_step": train_step,
        "step": model,
        "batch": batch,
        "batches": [batch],
        "prompts": [batch.cpu()],
        "cache": {},
        "save": mock.Mock(),
        "writer": mock.Mock(),
    }


torch_pool.enable()
names = {"torch": torch, "torch_pool": torch_pool, "numpy": numpy} | readers_job()
page = Path(sys.argv[1]).read_text()
if "cupy." in page:
    import cupy
    import numba.cuda

    names |= {"cupy": cupy, "numba": numba}
for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
    exec(block, names)
    print("ran a block")
torch.cuda.synchronize()
