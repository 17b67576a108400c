"""The debugging mode, for CPU tensors in the pool of a simulated device."""

import textwrap

import pytest
from support import PRETEND_GPU, ROOT, needs_cuda_build, python

import torch_pool

pytestmark = pytest.mark.each_release

START = """
import sys, torch, torch_pool
from cpu_tensors import checked_cpu_tensors_on
from planted_overruns import *
from torch_pool._loader.extension import native

def wait():
    native().check_all()
    torch.ones(1)

with checked_cpu_tensors_on(torch_pool.SimulatedDevice("1GiB"), sys.argv[1]):
"""


@pytest.fixture
def debugged(cpu_allocator):
    def run(code, *folders):
        path = f"import sys; sys.path += {[str(each) for each in (ROOT / 'tests', *folders)]}"
        body = textwrap.indent(textwrap.dedent(code), "    ")
        return python(path + START + body + "\nimport os; os._exit(0)", cpu_allocator)

    return run


@pytest.mark.usefixtures("slow")
def test_each_planted_overrun_is_caught_at_its_line(debugged, request):
    code = "for plant in OVERRUNS: check_ten_times(lambda: plant('cpu'), wait)"
    debugged(code, request.getfixturevalue("unseen_writes"))  # It compiles only if this runs.


def test_training_gets_the_same_results_and_a_bug_after_it_is_caught(debugged):
    training = """
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(16, 2, 32)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for length in (5, 9, 3):
        loss = model(torch.randn(length, 3, 16)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(loss.item().hex(), flush=True)
    """
    bugs = """
    wait()
    assert torch.empty(3).isnan().all() and torch.empty(2, dtype=torch.int16).tolist() == [-1, -1]
    for plant in (own_operator, backward_pass, kept_pointer):
        check_ten_times(lambda: plant("cpu"), wait)
    """
    assert debugged(training + bugs).stdout == python("\n    import torch" + training).stdout


@needs_cuda_build
def test_it_starts_without_starting_cuda_and_cannot_be_turned_off():
    code = """
    torch_pool.enable(debug="off")
    torch_pool.enable(debug="ON", offload="1GiB")
    torch_pool.enable(debug=True)
    print(torch.cuda.is_initialized(), torch.ones(2).sum().item())
    torch_pool.enable(debug=False)
    """
    result = python(PRETEND_GPU + textwrap.dedent(code), check=False)
    assert result.stdout == "False 2.0\n"
    assert "offload only spills" in result.stderr
    assert result.stderr.endswith(
        "debug cannot be turned off again; start the process without it\n"
    )


def test_it_is_no_setting_of_one_device():
    with pytest.raises(ValueError, match="debug covers every device"):
        torch_pool.guard(torch_pool.SimulatedDevice("1GiB")).configure(debug=True)
