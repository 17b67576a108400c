import subprocess
import sys

from benchmarks.harness.publish import ROOT

_CODE = """
import multiprocessing
from benchmarks.guard import sharing, tenants
sharing.measure(tenants.Simulated, multiprocessing.get_context("fork")).show()
"""


def test_every_case_runs_on_the_simulated_device() -> None:
    output = subprocess.check_output([sys.executable, "-c", _CODE], cwd=ROOT, text=True)
    assert output.count("jobs that finish, of 4: [4]") == 2
    assert "out of memory" not in output
