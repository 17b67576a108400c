"""`explain()` in IPython."""

from support import python

SHELL = """
import sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in sys.argv[1:]:
    shell.run_cell(cell, store_history=True)
"""
START = "import torch, torch_pool; ipython = get_ipython()"
ASK = "print('ANSWER', torch_pool.explain('cpu').format().splitlines()[0])"
FAIL = """
def train():
    model = torch.nn.Linear(1024, 1024, bias=False)
    raise MemoryError
train()
"""


def answers(tmp_path, *cells):
    lines = python(SHELL, START, *cells, env={"IPYTHONDIR": str(tmp_path)}).stdout.splitlines()
    return [line.partition("ANSWER ")[2] for line in lines if "ANSWER " in line]


def test_the_results_of_cells_and_the_way_to_forget_them(tmp_path):
    shown = "torch.ones(1 << 20)"
    forget = ["%reset -f out", "get_ipython().user_ns_hidden.clear()"]
    cells = ["kept = " + shown, "kept", shown, shown, ASK, forget[0], ASK, forget[1], ASK]
    before, between, after = answers(tmp_path, *cells)
    assert between.startswith("The results of cells")
    assert before.startswith("The results of cells, in `Out` and `_`: 8.00 MiB of the 12.00 MiB")
    assert after.startswith("`kept`: 4.00 MiB of the 4.00 MiB")


def test_an_underscore_that_the_user_assigned_is_a_variable(tmp_path):
    (answer,) = answers(tmp_path, "1", "_ = torch.ones(1 << 20)", ASK)
    assert answer.startswith("`_`: 4.00 MiB")


def test_the_last_traceback_and_the_way_to_forget_it(tmp_path):
    before, after = answers(tmp_path, FAIL, ASK, "1/0", "import gc; gc.collect();", ASK)
    assert before.startswith("The frames of the last traceback: 4.00 MiB")
    assert "MiB" not in after
