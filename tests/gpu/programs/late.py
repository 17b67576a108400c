"""Uses CUDA, and only then enables torch_pool. The argument names the scenario."""

import sys
import threading

import pytest
import torch
import torch.multiprocessing

import torch_pool

MIB = 1 << 20


def ones(mebibytes):
    return torch.ones(mebibytes * MIB, dtype=torch.uint8, device="cuda")


def in_pool():
    return torch_pool.stats().live_bytes // MIB


def statistics():
    old, idle = ones(100), ones(300)
    del idle
    torch_pool.enable()
    assert torch.cuda.memory_reserved() == torch_pool.stats().inherited_bytes == 100 * MIB
    assert torch.cuda.max_memory_allocated() == 400 * MIB
    torch.cuda.reset_peak_memory_stats()
    new = ones(60)
    assert (in_pool(), torch.cuda.memory_allocated()) == (60, 160 * MIB)
    live = [each["address"] for each in torch.cuda.memory_snapshot() if each["allocated_size"]]
    assert sorted(live) == sorted([old.data_ptr(), new.data_ptr()])
    assert str(torch_pool.explain()).startswith("`old` in statistics()")
    torch.cuda.memory._record_memory_history(stacks="python")
    del old
    _newer = ones(80)
    assert torch.cuda.max_memory_allocated() == 160 * MIB
    history = torch.cuda.memory._snapshot()["device_traces"][0]
    changes = [each for each in history if each["action"] in ("alloc", "free_requested")]
    assert [each["size"] // MIB for each in changes] == [100, 80]
    torch.cuda.empty_cache()
    assert torch_pool.stats().inherited_bytes == 0


def budget():
    total = torch.cuda.get_device_properties(0).total_memory
    old = ones(600)
    torch.cuda.set_per_process_memory_fraction(1024 * MIB / total)
    torch_pool.enable()
    with pytest.raises(torch.OutOfMemoryError, match=r"before enable\(\) hold another 600.00 MiB"):
        ones(600)
    assert ones(400).all()
    del old
    assert ones(1000).all()


def free_space_in_old_segments():
    """The stock allocator fits all of this, because it puts `early` beside `kept`."""
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(3072 * MIB / total)
    ones(2048)
    kept = ones(30)
    torch_pool.enable()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        early, beside, late = ones(900), ones(1100), ones(1000)
        assert (in_pool(), torch.cuda.memory_allocated()) == (1000, 3030 * MIB)
        assert all(each[-1] == 1 for each in (kept, early, beside, late))
        del early, beside, late
        torch.cuda.empty_cache()  # Or `early` would split the block of `late`, on any allocator.
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.stream(torch.cuda.Stream()):
        ones(800)
    ones(1500)
    assert torch.cuda.max_memory_allocated() == 1530 * MIB
    del kept
    assert ones(3000)[-1] == 1


def the_best_fit_of_both_allocators():
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(1700 * MIB / total)
    ones(600)
    _kept = ones(100)
    torch_pool.enable()
    ones(1000)
    _in_the_gap, _in_the_pool = ones(400), ones(1000)
    assert in_pool() == 1000


def free_space_among_small_tensors():
    total = torch.cuda.get_device_properties(0).total_memory
    kept = [ones(1) for _ in range(400)][::2]
    torch.cuda.set_per_process_memory_fraction(501 * MIB / total)
    torch_pool.enable()
    kept += [ones(1) for _ in range(190)]
    assert ones(90)[-1] == 1
    kept += [ones(1) for _ in range(110)]


def old_tensors():
    resized, lent, raw = ones(4), ones(64), torch.cuda.caching_allocator_alloc(MIB)
    pinned, side = torch.ones(MIB, pin_memory=True), torch.cuda.Stream()
    torch_pool.enable()
    resized.resize_(40 * MIB)
    assert in_pool() == 40
    assert resized[: 4 * MIB].all()
    torch.cuda.caching_allocator_delete(raw)
    assert pinned.to("cuda", non_blocking=True).all()
    with torch.cuda.stream(side):
        copy = lent + 0
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(500_000_000)
        copy.copy_(lent)
    lent.record_stream(side)
    del lent
    counters = torch.cuda.memory_stats()
    assert counters["active_bytes.all.current"] - torch.cuda.memory_allocated() == 64 * MIB
    torch.cuda.empty_cache()
    assert copy.all()
    assert torch_pool.stats().inherited_bytes == 0


def capture(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        return graph, work()


def graphs():
    source, side = ones(8), torch.cuda.Stream()
    dropped = [ones(8)]
    dropped[0].record_stream(side)
    first, doubled = capture(lambda: source * 2)
    torch_pool.enable()
    second, tripled = capture(lambda: doubled + source, pool=first.pool())
    assert in_pool() == 0

    def free_an_old_tensor_too():
        side.wait_stream(torch.cuda.current_stream())
        dropped.clear()
        torch.cuda.current_stream().wait_stream(side)
        return tripled + source

    third, result = capture(free_an_old_tensor_too)
    assert in_pool() == 8
    source.fill_(5)
    torch.cuda.empty_cache()
    for graph in (first, second, third):
        graph.replay()
    assert result.eq(20).all()


def graphs_and_their_memory():
    graphs()
    torch.cuda.empty_cache()
    assert torch_pool.stats().inherited_bytes <= 2 * MIB  # The random generator's state.


def mem_pool():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        old = ones(30)
    torch_pool.enable()
    with torch.cuda.use_mem_pool(pool):
        new = ones(30)
    assert (in_pool(), pool.use_count()) == (0, 1)
    assert sum(each["allocated_size"] for each in pool.snapshot()) == 60 * MIB
    del old, new, pool
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def compiled():
    """The graphs' pool gets a new branch while an output from before is alive."""
    first = torch.compile(lambda x: x * 2, backend="cudagraphs")
    second = torch.compile(lambda x: x + 1, backend="cudagraphs")
    source = torch.ones(MIB, device="cuda")
    for _ in range(2):
        torch.compiler.cudagraph_mark_step_begin()
        doubled = first(source)
    torch_pool.enable()
    for _ in range(4):
        assert second(doubled).eq(3).all()
        torch.compiler.cudagraph_mark_step_begin()
        doubled = first(source)


def train(enable_at):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Dropout()).cuda()
    optimizer, losses = torch.optim.Adam(model.parameters()), []
    for step in range(8):
        loss = model(torch.randn(64, 512, device="cuda")).square().mean()
        if step == enable_at:
            torch_pool.enable()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def training():
    assert train(None) == train(4)
    assert torch_pool.stats().peak_live_bytes > 0


def receive(tensors):
    torch_pool.enable()
    for tensor in tensors.get():
        tensor.add_(1)
    torch.cuda.synchronize()


def sharing():
    old = ones(8)
    torch_pool.enable()
    new, context = ones(8), torch.multiprocessing.get_context("spawn")
    tensors = context.SimpleQueue()
    receiver = context.Process(target=receive, args=(tensors,))
    receiver.start()
    tensors.put([old, new])
    receiver.join()
    assert (old + new).eq(4).all()


def during_a_capture():
    source, refusals = ones(1), []

    def try_to_enable():
        with pytest.raises(RuntimeError, match="while a CUDA graph is being captured") as refusal:
            torch_pool.enable()
        refusals.append(refusal)

    def work():
        try_to_enable()
        thread = threading.Thread(target=try_to_enable)
        thread.start()
        thread.join()
        return source + 1

    graph, result = capture(work)
    assert (len(refusals), torch_pool.is_enabled()) == (2, False)
    torch_pool.enable()
    graph.replay()
    assert result.eq(2).all()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
