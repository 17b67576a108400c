import sys

import pytest
from support import ROOT, run

from torch_pool._tracing.jobs import SHIPPED

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize("module", ["benchmarks.demo", "benchmarks"])
def test_without_a_gpu_the_traces_are_replayed_and_labelled(module):
    output = run(sys.executable, "-m", module, env=NO_GPU).stdout
    assert "simulated device" in output
    assert all(name in output for name in SHIPPED)


def test_the_gpu_tests_fail_without_a_gpu():
    command = [sys.executable, "-m", "pytest", "tests/gpu", "-p", "no:cacheprovider"]
    result = run(*command, env=NO_GPU, cwd=ROOT, check=False)
    assert result.returncode != 0
    assert "these tests need a GPU" in result.stdout + result.stderr
