"""Trains and infers in reduce-overhead mode, and prints the results and what was recorded."""

import json

import torch
from torch._inductor import cudagraph_trees

torch._inductor.config.triton.slow_path_cudagraph_asserts = True
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batch = torch.randn(256, 1024, device="cuda")


@torch.compile(mode="reduce-overhead")
def forward(inputs, branch):
    hidden = model(inputs)
    torch._dynamo.graph_break()
    return (hidden.relu() if branch else hidden * hidden).mean()


# Two paths from one root make the tree restore a checkpoint.
values = []
for step in range(10):
    torch.compiler.cudagraph_mark_step_begin()
    loss = forward(batch, step >= 5)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    values.append(loss.item())
with torch.no_grad():
    values += [forward(batch, step >= 4).item() for step in range(8)]

manager = cudagraph_trees.get_container(0).tree_manager
report = {"values": values, "graphs": manager.new_graph_id().id}
report["restores"] = manager.debug_checkpointing_counter
print(json.dumps(report))
print(torch.cuda.get_allocator_backend())
