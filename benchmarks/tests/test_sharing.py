import subprocess
import sys
from pathlib import Path

_CODE = """
import multiprocessing
from benchmarks.guard import sharing, tenants
sharing.measure(tenants.Simulated, multiprocessing.get_context("fork")).show()
"""


def test_every_case_runs_on_the_simulated_device() -> None:
    root = Path(__file__).resolve().parents[2]
    output = subprocess.check_output([sys.executable, "-c", _CODE], cwd=root, text=True)
    assert output.count("jobs that finish, of 4: [4]") == 2
    assert "out of memory" not in output
