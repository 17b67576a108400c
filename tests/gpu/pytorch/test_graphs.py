import threading

import pytest
import torch
from gpu_support import capped, gibibytes, mebibytes, program
from support import GIB, MIB, python

import torch_pool


def private_bytes():
    segments = torch.cuda.memory_snapshot()
    return sum(s["total_size"] for s in segments if tuple(s["segment_pool_id"]) != (0, 0))


def churn():
    """Make pages move in the main pool, and overwrite them all."""
    tensors = [mebibytes(64, 255) for _ in range(16)]
    del tensors[::2]
    mebibytes(700, 255)


def test_a_graph_replays_while_pages_move_and_its_output_outlives_it():
    before = private_bytes()
    source = torch.ones(16 * MIB, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = ((source + 1) * 2).repeat(3)[-source.numel() :] + 1
    for value in range(4):
        source.fill_(value)
        graph.replay()
        churn()
        torch.cuda.empty_cache()
        assert output.eq((value + 1) * 2 + 1).all()
    assert torch_pool.stats().pages_moved > 0
    del graph
    torch.cuda.empty_cache()
    churn()
    assert output.eq(9).all()
    assert private_bytes() - before <= output.nbytes + 16 * MIB
    del output
    torch.cuda.empty_cache()
    assert private_bytes() == before


@pytest.mark.parametrize("sizes", [(1, 2, 3, 4, 5), (3, 5, 1, 4, 2)])
def test_graphs_in_one_pool_hold_what_the_largest_needs(sizes):
    pool, graphs = torch.cuda.graph_pool_handle(), []
    results = torch.zeros(6, dtype=torch.uint8, device="cuda")
    for size in sizes:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool):
            results[size] = gibibytes(size).fill_(size)[-1]
    for graph in graphs:
        graph.replay()
    assert results.tolist() == [0, 1, 2, 3, 4, 5]
    assert 5 * GIB <= private_bytes() <= 5.05 * GIB


def test_a_capture_across_streams():
    source, side = torch.ones(4 * MIB, device="cuda"), torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = source * 2
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            from_side = doubled + 1
        doubled.record_stream(side)
        del doubled
        from_main = torch.full_like(source, 100)
        torch.cuda.current_stream().wait_stream(side)
        total = from_side + from_main
    graph.replay()
    assert total.eq(103).all()
    assert torch_pool.stats().pending_bytes == 0


def test_another_thread_maps_moves_and_unmaps_during_a_capture():
    def meddle():
        with torch.cuda.stream(other):
            kept.append(mebibytes(200))
            del kept[:4]
            kept.append(mebibytes(900))
            kept[-1].record_stream(torch.cuda.default_stream())
            del kept[-1]
            torch.cuda.empty_cache()

    other, source = torch.cuda.Stream(), torch.ones(MIB, device="cuda")
    with torch.cuda.stream(other):
        kept = [mebibytes(256) for _ in range(8)][::2]
        kept.append(mebibytes(1024))
    torch.cuda.synchronize()
    before = torch_pool.stats()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        first = source + 1
        thread = threading.Thread(target=meddle)
        thread.start()
        thread.join()
        second = first * 3
        graph.capture_end()
    graph.replay()
    assert second.eq(6).all()
    assert torch_pool.stats().pages_moved > before.pages_moved
    assert torch_pool.stats().pages_unmapped > before.pages_unmapped


def test_running_out_names_the_memory_that_graphs_keep():
    graph = torch.cuda.CUDAGraph()
    with capped(16 * GIB):
        with torch.cuda.graph(graph):
            gibibytes(10).zero_()
            with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
                gibibytes(17)
        with pytest.raises(torch.OutOfMemoryError, match=r"10\.00 GiB kept for CUDA graphs"):
            gibibytes(8)
        graph.replay()
        del graph
        assert gibibytes(15).fill_(1)[-1].item() == 1


def test_a_failed_capture_leaves_a_working_pool():
    assert program("failed_capture.py").stdout == "recovered\n"


def test_graphed_callables_train_like_eager_ones():
    def gradients(graphed):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Tanh()).cuda()
        batch = torch.randn(64, 512, device="cuda")
        call = torch.cuda.make_graphed_callables(model, (batch,)) if graphed else model
        call(batch).sum().backward()
        return [parameter.grad.clone() for parameter in model.parameters()]

    torch.testing.assert_close(gradients(True), gradients(False))


def test_five_thousand_graphs_with_a_pool_each():
    code = """
    import torch, torch_pool
    torch_pool.enable()
    source, kept = torch.ones(1024, device="cuda"), []
    source + 0
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for number in range(5000):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            kept.append((graph, source + number))
            graph.capture_end()
    for graph, _ in kept:
        graph.replay()
    print([output[-1].item() for _, output in kept] == list(range(1, 5001)))
    """
    assert python(code, timeout=300).stdout == "True\n"
