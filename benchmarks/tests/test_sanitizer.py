import os
import subprocess
import sys

from benchmarks.harness.publish import ROOT

_SANITIZER = """#!/bin/sh
echo "no errors" > /dev/stderr
echo '{"dlrm": 2.5}'
"""
_CODE = """
from benchmarks.torch.debugging import SANITIZER, step_seconds
print(step_seconds(SANITIZER))
"""


def test_the_sanitizer_adds_to_a_log_and_does_not_empty_it(tmp_path):
    tool, log = tmp_path / "compute-sanitizer", tmp_path / "log"
    tool.write_text(_SANITIZER)
    tool.chmod(0o755)
    log.write_text("earlier results\n")
    with log.open("a") as file:
        output = subprocess.check_output(
            [sys.executable, "-c", _CODE],
            cwd=ROOT,
            env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
            stderr=file,
            text=True,
        )
    assert output == "{'dlrm': 2.5}\n"
    assert log.read_text().startswith("earlier results\n")
    assert log.read_text().endswith("no errors\n")
