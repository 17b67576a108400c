"""TORCH_POOL_STRESS_SECONDS runs the first for longer."""

import os
import re
import shutil
import sys

import pytest
from gpu_support import program
from support import ROOT, run

CLEAN = r"0 wrong of [1-9]\d+ checked; 0 bytes held at the end"


def test_every_feature_at_once():
    seconds = int(os.environ.get("TORCH_POOL_STRESS_SECONDS", "10"))
    output = program("stress.py", seconds, timeout=seconds + 600).stdout
    print(output)
    assert re.match(CLEAN, output)


def test_under_compute_sanitizer():
    if (sanitizer := shutil.which("compute-sanitizer")) is None:
        pytest.skip("needs compute-sanitizer")
    # The pool expects some calls to fail, such as those that find the device full. The
    # sanitizer's backtraces would keep Python's frames alive, and so their tensors.
    options = ["--error-exitcode=1", "--report-api-errors=no", "--show-backtrace=no"]
    output = run(
        sanitizer, *options, sys.executable, ROOT / "tests/gpu/programs/stress.py", 12
    ).stdout
    print(output)
    assert re.search(CLEAN, output)
    assert "ERROR SUMMARY: 0 errors" in output
