"""Sends tensors that do not all fit to another process, which adds to them."""

import torch

import torch_pool


def add_one(requests, answers):
    torch_pool.enable()
    for each in requests.get():
        each.add_(1)
    torch.cuda.synchronize()
    answers.put(None)


def main():
    context = torch.multiprocessing.get_context("spawn")
    requests, answers = context.Queue(), context.Queue()
    receiver = context.Process(target=add_one, args=(requests, answers))
    receiver.start()
    torch_pool.enable(budget="100MiB", offload="1GiB")
    weights = [torch.full([4 << 20], at, device="cuda", dtype=torch.int32) for at in range(8)]
    tensors = [*weights, *(each * 2 for each in weights)]
    assert torch_pool.stats().offloaded_weight_bytes > 0
    requests.put(tensors)
    answers.get(timeout=100)
    receiver.join()
    expected = [at * factor + 1 for factor in (1, 2) for at in range(8)]
    if all(
        each.min() == each.max() == value for each, value in zip(tensors, expected, strict=True)
    ):
        print("the same")


if __name__ == "__main__":
    main()
