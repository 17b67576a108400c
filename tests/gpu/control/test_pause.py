import sys

import pytest
import torch
from gpu_support import keep_busy, mebibytes
from support import MIB, ROOT, python, run

import torch_pool


@pytest.fixture(autouse=True)
def _no_host_memory_left():
    yield
    with torch_pool.region("clean up"):
        torch_pool.pause("clean up")
    torch_pool.resume(free_host_memory=True)


def test_the_example():
    output = run(sys.executable, ROOT / "examples/pause.py").stdout
    assert "another process's turn: 0 MiB" in output
    assert output.endswith("same answer: True\n")


def test_a_pause_waits_for_queued_work_and_keeps_every_size():
    sizes = [1, 777, MIB, 3 * MIB + 1, 70 * MIB]
    tensors = [torch.randint(100, (size,), device="cuda") for size in sizes]
    expected = [tensor.cpu() + 1 for tensor in tensors]
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy(0.3)
        torch._foreach_add_(tensors, 1)
    for _ in range(2):
        torch_pool.pause()
        assert torch.cuda.memory_reserved() == 0
        with pytest.raises(RuntimeError, match="cannot allocate while the pool is paused"):
            mebibytes(1)
        torch_pool.resume()
    assert all(torch.equal(a.cpu(), b) for a, b in zip(tensors, expected, strict=True))


def test_a_paused_tensor_can_be_read_and_written():
    with torch_pool.region("touched"):
        tensor = mebibytes(70, 1)
    torch_pool.pause("touched")
    tensor += 1
    assert "2, 2, 2" in repr(tensor)
    torch_pool.resume("touched")
    assert (tensor == 2).all()


def test_a_graph_captured_in_a_region_pauses_with_it():
    source, graph = torch.ones(16 * MIB, device="cuda"), torch.cuda.CUDAGraph()
    with torch_pool.region("graph"), torch.cuda.graph(graph):
        total = (source * 2).sum()
        with pytest.raises(torch_pool.PauseError, match="graph capture"):
            torch_pool.pause()
    assert torch_pool.pause("graph", keep=False) >= 64 * MIB
    source.fill_(4)
    torch_pool.resume("graph")
    graph.replay()
    assert total.item() == 128 * MIB


def test_a_graph_whose_memory_was_discarded_refuses_to_replay():
    graph, ones = torch.cuda.CUDAGraph(), torch.ones(MIB, device="cuda")
    with torch_pool.region("engine"), torch.cuda.graph(graph):
        result = ones + 1
    torch_pool.pause("engine", keep=False)
    try:
        with pytest.raises(torch_pool.PauseError, match="this graph is paused"):
            graph.replay()
    finally:
        torch_pool.resume("engine")
    graph.replay()
    assert result.min() == 2


def test_plain_memory_stays_and_a_warning_says_so():
    with torch_pool.plain_memory():
        plain = mebibytes(32, 1)
    with pytest.warns(UserWarning, match="32.00 MiB stays on GPU 0"):
        torch_pool.pause()
    torch_pool.resume()
    assert plain.all()


def test_compiled_outputs_survive_and_a_shared_tensor_refuses():
    code = """
    import pytest, torch, torch_pool
    torch_pool.enable()
    step = torch.compile(lambda x: x * 2 + 1, backend="cudagraphs")
    source = torch.ones(1 << 20, device="cuda")
    with torch.no_grad():
        for _ in range(4):
            output = step(source)
        torch_pool.pause(), torch_pool.resume()
        print(output.mean().item(), step(source + 1).mean().item())
    source.untyped_storage()._share_cuda_()
    with pytest.raises(torch_pool.PauseError, match="sent to another process"):
        torch_pool.pause()
    """
    assert python(code).stdout == "3.0 5.0\n"


def test_five_thousand_regions():
    code = """
    import torch, torch_pool
    torch_pool.enable()
    kept = []
    for number in range(5000):
        with torch_pool.region(f"region {number}"):
            kept.append(torch.full((1024,), number, device="cuda"))
    torch_pool.pause("region 4999"), torch_pool.resume("region 4999")
    print([tensor[-1].item() for tensor in kept] == list(range(5000)))
    """
    assert python(code, timeout=300).stdout == "True\n"


def test_the_workspaces_of_cublas_stay_out_of_regions():
    """Each stream's first product, that of the capture's stream too, happens in the region."""
    code = """
    import torch, torch_pool
    torch_pool.enable()
    # So long an inner dimension makes cuBLAS split the sum, in its workspace.
    left = torch.full((16, 65536), 1 / 64, dtype=torch.half, device="cuda")
    right = torch.ones(65536, 64, dtype=torch.half, device="cuda")
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch_pool.region("first"):
        kept = [left @ right]
        with torch.cuda.graph(first):
            kept.append(left @ right)
    with torch_pool.region("second"), torch.cuda.graph(second):
        product = left @ right
    torch_pool.pause("first", keep=False)
    second.replay()
    print([(each.cpu().float() - 1024).abs().max().item() < 8 for each in (product, left @ right)])
    """
    assert python(code).stdout == "[True, True]\n"


def test_the_random_state_of_graphs_stays_out_of_regions():
    """PyTorch allocates it at the first capture, and every graph that draws numbers shares it."""
    code = """
    import torch, torch_pool
    torch_pool.enable()
    source = torch.ones(4096, device="cuda")
    torch.rand_like(source * 2)
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch_pool.region("first"), torch.cuda.graph(first):
        kept = source * 2
    with torch.cuda.graph(second):
        noise = torch.rand_like(source)
    torch_pool.pause("first", keep=False)
    second.replay()
    earlier = noise.cpu()
    second.replay()
    print(0.4 < earlier.mean().item() < 0.6, torch.equal(earlier, noise.cpu()))
    """
    assert python(code).stdout == "True False\n"
