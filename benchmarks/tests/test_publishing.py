from pathlib import Path

import pytest

from benchmarks.harness import publish
from benchmarks.harness.tables import Table, spread


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_the_docs_show_the_stored_results(page: Path) -> None:
    text = page.read_text()
    assert "<!-- end -->" in text
    assert publish.filled_in(text, publish.load()) == text


def test_a_table_with_no_result_leaves_no_old_figures() -> None:
    page = "<!-- gone -->\n1.5\n<!-- end -->\n"
    assert publish.filled_in(page, {}) == "<!-- gone -->\n<!-- end -->\n"


def test_each_table_says_what_it_was_measured_on() -> None:
    rows = {"a": {"x": [1.0]}}
    tables = {key: Table("", rows, machine=f"the {key} GPU") for key in ("old", "new")}
    page = publish.filled_in("<!-- old -->\n<!-- end -->\n<!-- new -->\n<!-- end -->\n", tables)
    old, new, _ = page.split("<!-- end -->")
    assert "the old GPU" in old
    assert "the new GPU" in new


def test_a_result_shows_its_spread() -> None:
    assert spread([1.0, 3.0, 2.5], 1) == "2.5 (1.0 to 3.0)"
    assert spread([1.01, 1.02], 1) == "1.0"
    assert spread([1.0, None], 1) == "out of memory"


def test_a_failed_round_is_not_hidden_by_the_others() -> None:
    assert spread([1.0, "crashed"], 1) == "crashed"


def test_a_summary_says_when_it_leaves_out_failed_rows() -> None:
    table = Table("", {"a": {"x": [2.0]}, "b": {"x": ["crashed"]}}, 1, ["geometric mean"])
    assert "2.0 (1 of 2 ran)" in table.markdown()
