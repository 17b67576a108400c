"""The cells of docs/notebook.md, in a real kernel that has run out of memory already."""

import re

import pytest
from support import ROOT

CELLS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/notebook.md").read_text(), re.DOTALL)
FAIL = """
import torch
def train():
    batch = torch.ones(1 << 28, device="cuda")
    torch.empty(1 << 40, device="cuda")
train()
"""


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    """Gives a cell's status, and all that it showed by type."""
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import start_new_kernel

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager, client = start_new_kernel(cwd=str(ROOT))

    def run(code):
        shown = {"text/plain": ""}

        def collect(message):
            shown.update(message["content"].get("data", {}))
            shown["text/plain"] += message["content"].get("text", "")

        reply = client.execute_interactive(code, output_hook=collect, timeout=300)
        print(shown["text/plain"])
        return reply["content"]["status"], shown

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_the_guide_does_what_it_says(run_cell):
    assert run_cell(FAIL)[0] == "error"
    statuses, shown = zip(*map(run_cell, CELLS), strict=True)
    assert set(statuses) == {"ok"}
    first, grown, shrunk = (each["text/plain"].splitlines()[0] for each in shown[1:4])
    assert first.startswith("The frames of the last traceback: 1.00 GiB")
    assert "<table>" in shown[1]["text/html"]
    assert "graph" in grown
    assert "`losses`" in grown
    assert "`losses`" not in shrunk
    assert shown[-1]["text/plain"] == "torch.Size([4096])"
    status, failure = run_cell("train()")
    assert status == "error"
    assert "What holds the memory" in failure["text/plain"]
    run_cell("1/0")
    _, after = run_cell("import gc; gc.collect(); torch_pool.explain()")
    assert "GiB" not in after["text/plain"]
