"""What the user docs show is on record, so that none of it changes by accident."""

from interface import describe, words_in_the_docs
from support import ROOT

import torch_pool


def test_the_record_has_the_names_that_the_docs_show_and_no_others():
    lines = (ROOT / "tests/data/interface.txt").read_text().splitlines()
    assert describe() == dict(line.split(": ", 1) for line in lines)


def test_the_docs_show_all_that_the_package_exports():
    assert set(torch_pool.__all__) - words_in_the_docs() == set()
