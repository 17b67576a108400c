import sys

import pytest
from support import ROOT, run

from benchmarks import publish
from benchmarks.tables import spread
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


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_the_docs_show_the_stored_results(page):
    text = page.read_text()
    assert "<!-- end -->" in text
    assert publish.filled_in(text, publish.load()) == text


def test_a_result_shows_its_spread():
    assert spread([1.0, 3.0, 2.5], 1) == "2.5 (1.0 to 3.0)"
    assert spread([1.01, 1.02], 1) == "1.0"
    assert spread([1.0, None], 1) == "out of memory"
