import warnings

import pytest
from support import GIB, MIB

import torch_pool
from torch_pool._core.settings import (
    parse_assignments,
    parse_settings,
    settings_from_environment,
)
from torch_pool._core.sizes import Size, parse_duration, parse_share, parse_size
from torch_pool._loader.extension import native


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
        ("offload=1", "no unit.*1GiB.*`on` takes half"),
        ("budget=24", "budget: '24' has no unit.*24GiB"),
        ("reserve=24000", "24000MiB"),
        ("spill=8", "8GiB"),
        ("headroom=2", "2GiB"),
        ("max_pending=512", "no unit"),
        ("page_size=2", "no unit"),
        ("budget=1,5GiB", "A comma or a semicolon ends a setting"),
        ("trace=job.trace slak=1%", "did you mean 'slack'"),
        ("expandable_segments:True", "goes in PYTORCH_CUDA_ALLOC_CONF"),
        ("slack=1%,max_split_size_mb:128", "goes in PYTORCH_CUDA_ALLOC_CONF"),
        ("PAGESIZE=2MiB", "did you mean 'page_size'"),
        ("slack 1%", "NAME=VALUE"),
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


@pytest.mark.parametrize(
    "text",
    [
        "trace=job.trace;slack=1%;budget=20 GB",
        "trace:job.trace,slack:1%,budget:20GB",
        "trace: job.trace slack: 1% budget: 20 GB",
        "trace=job.trace slack = 1% budget=20 GB",
        "trace=job.trace:slack=1%:budget=20GB",
        "trace=job.trace\r\nslack=1%\r\nbudget=20GB\r\n",
        "TRACE=job.trace, Slack=1%, BUDGET=20gb;",
        "\"trace='job.trace',slack=1%,budget=20GB\"",
        "budget=1GiB,trace=job.trace,slack=1%,BUDGET=20GB",
    ],
)
def test_other_spellings_mean_the_same(monkeypatch, text):
    monkeypatch.setenv("TORCH_POOL", text)
    expected = parse_settings({"trace": "job.trace", "slack": 0.01, "budget": 20 * 10**9})
    assert settings_from_environment() == expected


@pytest.mark.parametrize("name", ["My Job.trace", "lr=0.1.trace", "12:30.trace"])
def test_a_files_name_stays_whole(tmp_path, name):
    assert parse_assignments([f"trace={tmp_path / name}"]) == {"trace": str(tmp_path / name)}


@pytest.mark.parametrize("name", ["budget", "reserve", "max_pending", "spill", "offload"])
@pytest.mark.parametrize("value", ["OFF", "false", "No", False, None])
def test_every_word_for_off(name, value):
    assert parse_settings({name: value}) == {name: None}


def test_a_small_size_needs_its_unit_wherever_it_is_part_of_a_device():
    device = torch_pool.SimulatedDevice("1GiB", max_pending="512B", headroom=0)
    guard = torch_pool.guard(device)
    calls = [torch_pool.SimulatedDevice, guard.start_watchdog]
    calls += [lambda n: torch_pool.reserve(n, device), lambda n: guard.configure(BUDGET=n)]
    for call in calls:
        with pytest.raises(ValueError, match="as in 24GiB"):
            call(24)


@pytest.mark.parametrize(
    ("name", "value", "mebibytes"),
    [("offload", "on", 64), ("offload", True, 64), ("offload", "25%", 32), ("spill", "On", 64)],
)
def test_host_memory_is_a_share_of_what_the_host_has(monkeypatch, name, value, mebibytes):
    monkeypatch.setattr(native(), "available_host_memory", lambda: 128 * MIB)
    device = torch_pool.SimulatedDevice("1GiB", headroom=0, **{name: value})
    with torch_pool.MemoryManager(device) as memory, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        memory.d_malloc(GIB)
        memory.d_malloc(mebibytes * MIB)
        with pytest.raises(torch_pool.OutOfMemoryError):
            memory.d_malloc(2 * MIB)
