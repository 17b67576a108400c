"""The debugging mode cannot be turned off, so each test has a process of its own."""

import os
import re

import pytest
from gpu_support import enabled, printed_by_ranks, program
from support import ROOT, python

DEBUG = {"TORCH_POOL": "debug=on"}


@pytest.mark.parametrize("kind", ["overruns", "poison", "races", "correct"])
def test_each_planted_bug_is_caught_ten_times_and_nothing_else(kind, request):
    pytest.importorskip("cupy")
    folders = [ROOT, ROOT / "tests", os.environ.get("PYTHONPATH", ROOT)]
    if kind == "overruns":
        folders.append(request.getfixturevalue("unseen_writes"))
    env = {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    assert program("planted_bugs.py", kind, env=env).stdout == ""


def test_a_bug_that_nothing_waits_for_fails_the_process_as_it_ends():
    code = """
    import torch, torch_pool
    earlier = torch.ones(8, device="cuda")
    torch_pool.enable(debug=True)
    tensor = earlier + 1
    torch._C._dynamo.guards._reinterpret_tensor(tensor, (9,), (1,), 0).zero_()
    print("done")
    """
    result = python(code, check=False)
    assert (result.returncode, result.stdout) == (1, "done\n")
    assert "past the end of a tensor of 32 bytes" in result.stderr


def test_compiled_graphs_get_the_same_results():
    script = ROOT / "tests/gpu/programs/compiled.py"
    ours, stock = enabled(script, env=DEBUG), program("compiled.py")
    assert ours.stdout.splitlines() == [stock.stdout.splitlines()[0], "torch_pool"]


def test_two_ranks_get_the_same_results():
    def results(settings):
        ranks = printed_by_ranks(2, "--one-gpu", *scenarios, env={"TORCH_POOL": settings})
        return [rank[name] for rank in ranks for name in scenarios]

    scenarios = ["ddp", "fsdp", "captured_all_reduce"]
    assert results("debug=on") == results("0")


def test_the_example():
    result = enabled(ROOT / "examples/find_an_overrun.py", env=DEBUG, check=False)
    assert re.search(r"launched at \S+find_an_overrun.py:\d+ in add_one", result.stderr)


def test_libraries_do_not_fault_on_operands_at_the_end_of_the_pages():
    """In the normal mode. Nothing is mapped after the last page of a new private pool."""
    code = """
    import itertools, torch, torch_pool
    import torch.nn.functional as F
    torch_pool.enable()
    pools = [torch.cuda.MemPool() for _ in range(3)]
    ends = []
    for pool in pools:
        with torch.cuda.use_mem_pool(pool):
            ends.append(torch.zeros(4 << 20, dtype=torch.uint8, device="cuda"))
        [segment] = pool.snapshot()
        assert segment["address"] + segment["total_size"] == ends[-1].data_ptr() + (4 << 20)

    def last(dtype, *shapes):
        # Each ends in the last 512 bytes, where the allocator would put it.
        for end, shape in zip(ends, shapes):
            size = torch.Size(shape).numel() * dtype.itemsize
            yield end[-((size + 511) // 512 * 512) :][:size].view(dtype).view(shape)

    for dtype, n in itertools.product((torch.float32, torch.bfloat16), (1, 8, 31, 64, 136)):
        torch.addmm(*last(dtype, (128,), (n, 256), (256, 128)))
        torch.bmm(*last(dtype, (4, 64, n), (4, n, 64)))
        torch.mv(*last(dtype, (256, n), (n,)))
        F.conv2d(*last(dtype, (2, n, 16, 16), (32, n, 3, 3)), padding=1)
        F.conv2d(*last(dtype, (2, 256, n, 4), (256, 1, 3, 3)), padding=1, groups=256)
        F.scaled_dot_product_attention(*last(dtype, *[(2, 2, n, 64)] * 3))
        F.layer_norm(*last(dtype, (n, 256)), (256,))
        torch.sort(*last(dtype, (n, 256)))
        torch.fft.rfft(*last(torch.float32, (n, 128)))
    torch.cuda.synchronize()
    print("no fault")
    """
    assert python(code).stdout == "no fault\n"


def test_it_stays_off_if_another_setting_is_refused():
    code = """
    import pytest, torch, torch_pool
    torch_pool.enable()
    kept = torch.ones(8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch_pool.enable(debug=True, budget="1GiB", reserve="2GiB")
    torch_pool.enable(debug=False)
    torch_pool.enable(debug=True, recompute=True)
    print(torch.empty(8, device="cuda").isnan().all().item())
    """
    assert python(code).stdout == "True\n"
