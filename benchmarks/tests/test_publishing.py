from pathlib import Path

import pytest

from benchmarks.harness import publish
from benchmarks.harness.tables import spread


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_the_docs_show_the_stored_results(page: Path) -> None:
    text = page.read_text()
    assert "<!-- end -->" in text
    assert publish.filled_in(text, publish.load()) == text


def test_a_result_shows_its_spread() -> None:
    assert spread([1.0, 3.0, 2.5], 1) == "2.5 (1.0 to 3.0)"
    assert spread([1.01, 1.02], 1) == "1.0"
    assert spread([1.0, None], 1) == "out of memory"
