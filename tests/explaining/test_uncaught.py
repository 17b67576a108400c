"""What follows an out-of-memory error that nothing catches. The CPU stands in for the GPU."""

import pytest
from support import PRETEND_GPU, needs_cuda_build, python

pytestmark = needs_cuda_build

START = (
    PRETEND_GPU
    + """
import sys, threading
from torch_pool._explaining import uncaught
explain = uncaught.explain_frames
uncaught.explain_frames = lambda device, frames: explain("cpu", frames)

def train(error=torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has")):
    history = [torch.ones(1 << 18) for _ in range(85)]
    raise error

def wrapped():
    try:
        train()
    except RuntimeError as error:
        raise ValueError("the trial failed") from error

sys.excepthook = lambda *error: print("the earlier hook", file=sys.stderr)
torch_pool.enable()
"""
)
ANSWER = "`history` in train(), a list of 85 tensors: 85.00 MiB"


@pytest.mark.parametrize("ending", ["train()", "wrapped()"])
def test_the_top_lines_follow_the_traceback(ending):
    result = python(START + ending, check=False)
    assert result.returncode == 1
    assert 0 <= result.stderr.index("the earlier hook") < result.stderr.index(ANSWER)


def test_a_job_that_outlives_the_thread_is_not_searched():
    watch = "sys.addaudithook(lambda event, _: event.startswith('gc.get_') and print(event))\n"
    result = python(START + watch + "threading.Thread(target=train).start()")
    assert result.stdout == ""
    assert result.stderr.endswith("torch_pool.explain() shows what holds the memory.\n")


def test_in_a_notebook(tmp_path):
    code = """
import sys
from IPython.core.interactiveshell import InteractiveShell
for cell in sys.argv[1:]:
    InteractiveShell.instance().run_cell(cell)
"""
    result = python(code, START, "train()", "1 / 0", "2", env={"IPYTHONDIR": str(tmp_path)})
    assert result.stderr.count(ANSWER) == 1


@pytest.mark.parametrize("ending", ["train(KeyError())", "try: train()\nexcept RuntimeError: pass"])
def test_other_errors_and_caught_ones_get_nothing(ending):
    assert "explain" not in python(START + ending, check=False).stderr
