"""Sends CUDA tensors between processes. The argument names the scenario."""

import os
import sys
from multiprocessing.reduction import ForkingPickler

import torch
import torch.multiprocessing

import torch_pool

MIB = 1 << 20
context = torch.multiprocessing.get_context("spawn")


def start(function, *arguments, pool=True):
    os.environ["TORCH_POOL"] = "1" if pool else "0"
    process = context.Process(target=function, args=arguments)
    process.start()
    return process


def send(pipe, done):
    _padding = torch.empty(1024 * MIB, dtype=torch.uint8, device="cuda")
    tensors = [torch.ones(size, dtype=torch.uint8, device="cuda") for size in (64 * MIB, 100)]
    tensors.append(torch.ones(1200 * MIB, dtype=torch.uint8, device="cuda"))
    with torch_pool.plain_memory():
        tensors.append(torch.ones(3 * MIB, dtype=torch.uint8, device="cuda"))
    pipe.send(tensors)
    # Pages move around the shared ones while the receiver works.
    churn = [torch.zeros(32 * MIB, dtype=torch.uint8, device="cuda") for _ in range(8)][::2]
    churn.append(torch.zeros(200 * MIB, dtype=torch.uint8, device="cuda"))
    assert done.wait(120)
    assert all(tensor.eq(2).all() for tensor in tensors)
    del tensors, churn, _padding
    torch.cuda.ipc_collect()
    assert torch.cuda.memory_allocated() == 0


def receive(pipe, done):
    tensors = pipe.recv()
    assert all(tensor.add_(1).eq(2).all() for tensor in tensors)
    del tensors
    done.set()


def siblings():
    (here, there), done = context.Pipe(), context.Event()
    processes = [start(send, here, done), start(receive, there, done)]
    for process in processes:
        process.join()
    print([process.exitcode for process in processes])


def copy_each_turn(pipe):
    total = torch.zeros((), device="cuda")
    while tensors := pipe.recv():
        total += sum(tensor[-1] for tensor in tensors)
        del tensors
        pipe.send(total.item())


def turns():
    """The same pages are shared again with new contents, then moved, then given back."""
    here, there = context.Pipe()
    receiver = start(copy_each_turn, there)
    torch_pool.enable()
    expected = 0
    for turn, (count, size) in enumerate([(40, 3), (40, 3), (3, 90), (1, 1000), (40, 3)]):
        tensors = [torch.full((size * MIB // 4,), turn + 1.0, device="cuda") for _ in range(count)]
        here.send(tensors)
        expected += count * (turn + 1)
        assert here.recv() == expected
        del tensors
        torch.cuda.ipc_collect()
    before = torch.cuda.mem_get_info()[0]
    torch.cuda.empty_cache()
    print((torch.cuda.mem_get_info()[0] - before) // MIB)
    here.send([])
    receiver.join()
    assert receiver.exitcode == 0


def offer(pipe):
    tensor = torch.ones(MIB, device="cuda")
    pipe.send_bytes(ForkingPickler.dumps(tensor))
    pipe.recv()


def take(sender_has_pool, kill):
    here, there = context.Pipe()
    sender = start(offer, there, pool=sender_has_pool)
    torch.cuda.init()
    message = here.recv_bytes()
    if kill:
        sender.kill()
        sender.join()
    try:
        print(ForkingPickler.loads(message).mean().item())
    except RuntimeError as error:
        print(error)
    sender.kill()


if __name__ == "__main__":
    scenario = sys.argv[1]
    if scenario == "siblings":
        siblings()
    elif scenario == "turns":
        turns()
    else:
        if scenario != "stock receiver":
            torch_pool.enable()
        take(sender_has_pool=scenario != "stock sender", kill=scenario == "dead sender")
