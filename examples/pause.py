"""An inference engine sleeps while training runs, and its graph replays after. Needs a GPU."""

import torch
from torch import nn

import torch_pool

torch_pool.enable()
torch.set_grad_enabled(False)


def report(moment: str) -> None:
    print(f"{moment}: {torch.cuda.memory_reserved() >> 20} MiB on the GPU")


with torch_pool.region("kv_cache"):
    cache = torch.zeros(1 << 30, dtype=torch.uint8, device="cuda")
with torch_pool.region("weights"):
    model = nn.Sequential(*(nn.Linear(4096, 4096, device="cuda") for _ in range(8)))

prompt = torch.randn(4, 4096, device="cuda")
expected = model(prompt)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    answer = model(prompt)
report("serving")

torch_pool.pause("kv_cache", keep=False)
torch_pool.pause("weights")
report("training's turn")
torch_pool.pause()
report("another process's turn")

torch_pool.resume()
cache.zero_()  # Its contents were not kept.
graph.replay()
report("serving again")
print("same answer:", torch.allclose(answer, expected))
