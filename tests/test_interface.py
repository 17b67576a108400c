"""What has been released keeps working. Additions are fine."""

import itertools

import pytest
from interface import describe
from support import ROOT


def extends(released, current):
    """Whether a signature still takes every call that the released one took."""
    old, new = (list(filter(None, text[1:-1].split(", "))) for text in (released, current))
    old_order, new_order = (
        list(itertools.takewhile(lambda each: not each.startswith("*"), names))
        for names in (old, new)
    )
    return (
        new_order[: len(old_order)] == old_order
        and set(old) <= set(new)
        and all("=" in added or added.startswith("*") for added in set(new) - set(old))
    )


def still_holds(released, current):
    if released.startswith("(") and current.startswith("("):
        return extends(released, current)
    return released == current


def test_nothing_that_was_released_has_gone_or_changed():
    lines = (ROOT / "tests/data/interface.txt").read_text().splitlines()
    current = describe()
    broken = {
        name: f"was {released}, is {current.get(name, 'gone')}"
        for name, released in (line.split(": ", 1) for line in lines)
        if not still_holds(released, current.get(name, "gone"))
    }
    assert broken == {}


@pytest.mark.parametrize(
    ("current", "holds"),
    [
        ("(a, b=1, *, c=2)", True),
        ("(a, b=1, d=3, *, e=4, c=2, **more)", True),
        ("(a, d=3, b=1, *, c=2)", False),
        ("(a, b=2, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, b=1, *, c=2, d)", False),
        ("(a, b=1)", False),
        ("gone", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(current, holds):
    assert still_holds("(a, b=1, *, c=2)", current) == holds
