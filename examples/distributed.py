"""DDP or FSDP2 on torch_pool.

torchrun --nproc-per-node gpu examples/distributed.py --strategy fsdp
torchrun --nproc-per-node 2 examples/distributed.py --backend gloo    # two ranks on one GPU
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torch_pool

torch_pool.enable()


def distribute(model: nn.Sequential, strategy: str) -> nn.Module:
    if strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--strategy", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--backend", choices=["nccl", "gloo"], default="nccl")
    arguments = parser.parse_args()

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(arguments.backend)
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(4))
    model = distribute(nn.Sequential(*layers).cuda(), arguments.strategy)
    optimizer = torch.optim.AdamW(model.parameters())

    torch.manual_seed(dist.get_rank())
    losses = []
    for step in range(10):
        batch = torch.randn(1024 * (1 + step % 4), 1024, device="cuda")
        loss = (model(batch) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    if dist.get_rank() == 0:
        print(f"loss went from {losses[0]:.4f} to {losses[-1]:.4f}")
        print(torch_pool.summary())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
