"""Runs each scenario named in the arguments on every rank of torchrun, and prints the results.

TORCH_POOL chooses the allocator. With two ranks a sum does not depend on its order, so the results
of both allocators are equal bit for bit. With `--one-gpu` the ranks share a GPU, and with `--late`
torch_pool is enabled once NCCL has started.
"""

import ctypes
import gc
import hashlib
import json
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torch_pool

MIB = 1 << 20
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", 0 if "--one-gpu" in sys.argv else RANK)


def digest(tensor):
    return hashlib.sha256(tensor.detach().cpu().numpy().tobytes()).hexdigest()


def churn(turn, device=DEVICE):
    """Make pages move, and differently on each rank."""
    pieces = [torch.full((8 * MIB,), -1.0, device=device) for _ in range(8 + 2 * RANK)][::2]
    torch.full(((40 + 8 * turn + RANK) * MIB,), -1.0, device=device)
    del pieces


def wide():
    return nn.Sequential(nn.Linear(1024, 1024), nn.GELU())


def train(distribute, layer=wide):
    torch.manual_seed(0)
    layers = (layer() for _ in range(4))
    model = distribute(nn.Sequential(*layers).to(DEVICE))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + RANK)
    for step in range(8):
        batch = torch.randn(1024 * (1 + (step + RANK) % 4), 1024, device=DEVICE)
        loss = (model(batch) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        churn(step)
        yield loss.item().hex()


def ddp():
    return train(nn.parallel.DistributedDataParallel)


def fsdp(layer=wide):
    def shard(model):
        mesh = init_device_mesh("cuda", (RANKS,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model

    return train(shard, layer)


def under_a_budget(steps, size, figure):
    if not torch_pool.is_enabled():
        yield from steps
        return
    gc.collect()
    torch.cuda.empty_cache()
    torch_pool.enable(offload="4GiB", budget=torch.cuda.memory_reserved() + size)
    total = 0
    for loss in steps:
        total += getattr(torch_pool.stats(), figure)
        yield loss
    assert total > 0
    torch_pool.enable(offload="off", budget="off")


def offloaded_fsdp():
    """The budget leaves no room for the shards and their state beside a batch."""
    return under_a_budget(fsdp(), 140 * MIB, "offloaded_weight_bytes")


def recomputed_fsdp():
    def layer():
        return nn.Sequential(nn.Linear(1024, 1024), *(nn.Softsign() for _ in range(3)))

    return under_a_budget(fsdp(layer), 240 * MIB, "recompute_step_bytes")


def captured_all_reduce():
    """The buffer spans many pages. Under torch_pool, a pause puts new ones under it."""
    source, graph = torch.ones(16 * MIB, device=DEVICE), torch.cuda.CUDAGraph()
    dist.all_reduce(source)
    with torch.cuda.graph(graph):
        total = source * 2
        dist.all_reduce(total)
    torch.manual_seed(RANK)
    for turn in range(4):
        churn(turn)
        if turn == 2 and torch_pool.is_enabled():
            torch_pool.pause(), torch_pool.resume()
        source.normal_()
        graph.replay()
        yield digest(total)
    graph.reset()  # The communicator cannot be destroyed while a graph refers to it.


def peer_copies():
    """Pages that are mapped after peer access was turned on must be reachable too."""
    peer = torch.device("cuda", (RANK + 1) % RANKS)
    torch.manual_seed(RANK)
    for turn in range(4):
        source = torch.randn((8 + 8 * turn) * MIB, device=DEVICE)
        # A strided copy is a kernel that reaches into the other GPU, and a dense one is a memcpy.
        there = torch.empty(source.numel(), 2, device=peer)[:, 0].copy_(source)
        del source
        churn(turn), churn(turn, peer)
        yield digest((there + 1).to(DEVICE))


def symmetric_memory():
    """Equal buffers are freed and taken again, so every rank must pick the same one."""
    group, pool = dist.group.WORLD.group_name, symmetric.get_mem_pool(DEVICE)
    torch.manual_seed(RANK)
    for turn in range(4):
        churn(turn)
        with torch.cuda.use_mem_pool(pool):
            buffers = [torch.empty(MIB, device=DEVICE) for _ in range(3)]
        for buffer in buffers:
            symmetric.rendezvous(buffer, group)
            buffer.normal_()
        totals = [torch.ops.symm_mem.one_shot_all_reduce(each, "sum", group) for each in buffers]
        yield from map(digest, totals)
        del buffers, buffer


def main():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    if "--one-gpu" in sys.argv:
        # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"host{RANK}", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl", device_id=DEVICE)
    if "--late" in sys.argv:
        dist.barrier()
        torch_pool.enable(slack=0)
    results = {name: list(globals()[name]()) for name in sys.argv[1:] if name[0] != "-"}
    results["moved"] = torch_pool.is_enabled() and torch_pool.stats().pages_moved > 0
    # Over sockets NCCL never comes to read it, so its log does not tell.
    getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
    results["graph_register"] = (getenv(b"NCCL_GRAPH_REGISTER") or b"").decode()
    everyone = [None] * RANKS
    dist.all_gather_object(everyone, results | {"allocator": torch.cuda.get_allocator_backend()})
    if RANK == 0:
        print("results:", json.dumps(everyone), flush=True)
    dist.destroy_process_group()


main()
