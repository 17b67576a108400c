"""The code in the guides runs as it is written."""

import pytest
from gpu_support import program
from support import ROOT

# The notebook's cells have a test of their own, and the other page's code needs PyTorch's tests.
PAGES = {
    page.name: blocks
    for page in sorted((ROOT / "docs").glob("*.md"))
    if (blocks := page.read_text().count("```python\n"))
    and page.name not in ("notebook.md", "developing.md")
}


@pytest.mark.parametrize("name", PAGES)
def test_the_code_of_a_guide_runs(name, tmp_path):
    page = ROOT / "docs" / name
    if "cupy." in page.read_text():
        pytest.importorskip("cupy")
        pytest.importorskip("numba_cuda")
    assert program("guide.py", page, cwd=tmp_path).stdout.count("ran a block") == PAGES[name]
