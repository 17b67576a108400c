import random

import pytest
import torch
from gpu_support import capped, gibibytes, mebibytes, program, without_host_wait
from support import GIB, MIB

import torch_pool


@pytest.mark.parametrize(
    ("cap", "settings"),
    [(8, {"slack": 0}), (2, {}), (2, {"fences": False}), (3, {"virtual_memory": False})],
    ids=["roomy", "at the limit", "old driver", "plain segments"],
)
def test_tensors_stay_intact_while_pages_move_under_queued_kernels(cap, settings):
    torch_pool.enable(**settings)
    choose = random.Random(cap)
    streams = [torch.cuda.Stream() for _ in range(3)]
    wrong = {stream: torch.zeros((), dtype=torch.int64, device="cuda") for stream in streams}
    torch.cuda.synchronize()

    def check(tensor, value, stream):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(choose.randrange(3_000_000))
            low, high = tensor.aminmax()
            wrong[stream] += (low != value) | (high != value)

    live = []
    with capped(cap * GIB):
        for value in range(2500):
            stream = choose.choice(streams)
            words = int(2 ** choose.uniform(7, 25))
            with torch.cuda.stream(stream):
                live.append(
                    (torch.full((words,), value, dtype=torch.int32, device="cuda"), value, stream)
                )
            while len(live) > 60 or sum(entry[0].nbytes for entry in live) > GIB:
                tensor, expected, owner = live.pop(choose.randrange(len(live)))
                reader = choose.choice([owner, *streams])
                reader.wait_stream(owner)
                check(tensor, expected, reader)
                # Either tell the allocator, or do as a prefetcher does and wait afterwards.
                tensor.record_stream(reader) if value % 3 else owner.wait_stream(reader)
                del tensor
    torch.cuda.synchronize()
    assert sum(count.item() for count in wrong.values()) == 0
    assert (torch_pool.stats().pages_moved > 100) == settings.get("virtual_memory", True)


def test_a_finished_side_stream_strands_nothing():
    with torch.cuda.stream(torch.cuda.Stream()):
        gibibytes(6).zero_()
    torch.cuda.synchronize()
    gibibytes(6)
    assert torch.cuda.memory_reserved() <= 6.2 * GIB


def test_a_prefetcher_that_skips_record_stream_keeps_its_batch():
    side, third = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        batch = mebibytes(256, 1)
    result = batch.clone().zero_()
    torch.cuda.synchronize()
    with without_host_wait():
        result.copy_(batch)
        del batch
        with torch.cuda.stream(third):
            mebibytes(256, 2)
    assert result.eq(1).all()


@pytest.mark.whole_card  # Other processes slow the driver, and its calls must end within 3 s.
@pytest.mark.parametrize(("cap", "max_pending"), [(4, "off"), (16, "2GiB")])
def test_a_host_that_runs_ahead_never_stalls(cap, max_pending):
    torch_pool.enable(max_pending=max_pending)
    side, busy = torch.cuda.Stream(), torch.cuda.current_stream()
    seen = mebibytes(1, 0)
    seen[:1].copy_(seen[-1:])
    waits = torch_pool.stats().host_waits
    with capped(cap * GIB), without_host_wait():
        for value in range(40):
            with torch.cuda.stream(side):
                tensor = mebibytes(512, value)
            busy.wait_stream(side)
            seen[value : value + 1].copy_(tensor[300 * MIB : 300 * MIB + 1])
            tensor.record_stream(busy)
            del tensor
        assert torch_pool.stats().pending_bytes > 0
    assert seen[:40].tolist() == list(range(40))
    assert torch.cuda.max_memory_reserved() <= 4 * GIB
    assert torch_pool.stats().host_waits == waits


@pytest.mark.parametrize("kind", ["green", "own"])
def test_the_default_stream_of_another_context(kind):
    program("other_context.py", kind, timeout=120)
