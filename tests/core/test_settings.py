import pytest
from support import GIB, MIB

from torch_pool._core.settings import (
    parse_assignments,
    parse_settings,
    settings_from_environment,
)
from torch_pool._core.sizes import Size, parse_duration, parse_share, parse_size


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("20GiB", 20 * GIB),
        ("20 GB", 20 * 10**9),
        ("20g", 20 * GIB),
        ("1.5gib", 3 * GIB // 2),
        (" 512Mi ", 512 * MIB),
        (".5T", 512 * GIB),
        ("80%", 8 * GIB),
        ("80 %", 8 * GIB),
        ("1_024", 1024),
        (4096, 4096),
        (2e9, 2 * 10**9),
        (0, 0),
    ],
)
def test_sizes_as_people_type_them(typed, expected):
    assert parse_size(typed).of(10 * GIB) == expected


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("", "not an amount"),
        ("GiB", "not an amount"),
        ("1,5GiB", "not an amount"),
        (float("nan"), "not an amount"),
        (True, "not an amount"),
        ([1], "not an amount"),
        ("-1GiB", "negative"),
        ("20 gigs", "unknown unit"),
        (0.8, "add a unit"),
        ("101%", "more than 100%"),
        ("1e30", "larger than any device"),
    ],
)
def test_bad_sizes_name_the_cause(typed, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        parse_size(typed)


def test_shares():
    assert parse_share("1%") == parse_share(0.01) == parse_share("0.01") == 0.01
    with pytest.raises(ValueError, match="ambiguous"):
        parse_share(1)
    with pytest.raises(ValueError, match="not a share"):
        parse_share("1GiB")


@pytest.mark.parametrize(
    ("typed", "seconds"), [(90, 90), ("1.5 s", 1.5), ("500ms", 0.5), ("2min", 120), ("inf", 1e999)]
)
def test_durations(typed, seconds):
    assert parse_duration(typed) == seconds


def test_text_and_arguments_give_the_same_settings():
    typed = parse_assignments([" slack = 1%, page_size=2MiB,", "max_pending=10%,fences=off"])
    given = {"slack": 0.01, "page_size": 2 * MIB, "max_pending": "10%", "fences": False}
    assert typed == parse_settings(given)
    assert typed["max_pending"] == Size(share=0.1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("slak=1%", "did you mean 'slack'"),
        ("PAGESIZE=2MiB", "did you mean 'page_size'"),
        ("slack:1%", "NAME=VALUE"),
        ("page_size=2MB", "page_size: .* multiple of 2MiB"),
        ("page_size=0", "multiple of 2MiB"),
        ("page_size=5%", "multiple of 2MiB"),
        ("on_oom=wait", "did you mean"),
        ("oom_timeout=3days", "use ms, s, min or h"),
        ("fences=maybe", "neither on nor off"),
    ],
)
def test_bad_settings_name_the_cause(monkeypatch, text, cause):
    monkeypatch.setenv("TORCH_POOL", text)
    with pytest.raises(ValueError, match=f"TORCH_POOL: .*{cause}"):
        settings_from_environment()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", None),
        ("0", None),
        ("Off", None),
        ("1", {}),
        ("true", {}),
        ("slack=0", {"slack": 0}),
        ("slack=auto", {"slack": None}),
    ],
)
def test_the_variable_as_a_switch(monkeypatch, text, expected):
    monkeypatch.setenv("TORCH_POOL", text)
    assert settings_from_environment() == expected
