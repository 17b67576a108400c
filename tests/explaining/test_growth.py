"""When the warning about growth comes, and what it says."""

import random

import pytest
from support import GIB, MIB, PRETEND_GPU, needs_cuda_build, python

from torch_pool._explaining.growth import GrowthWatch


def warnings_of(kept_at, steps, room=8 * GIB):
    """For a job with batches that vary, and a list of `kept_at(step)` bytes. By step."""
    batches = random.Random(0)
    kept, heard = 0, {}
    watch = GrowthWatch("GPU 0", lambda: room - kept)
    for step in range(1, steps + 1):
        kept = int(kept_at(step))
        if warning := watch.after_step(GIB + batches.randrange(64 * MIB) + kept):
            heard[step] = warning
    return heard


def test_one_warning_gives_the_rate_and_the_steps_left():
    ((step, warning),) = warnings_of(lambda step: step * 64 * MIB, 120).items()
    words = warning.split()
    assert float(words[words.index("by") + 1]) == pytest.approx(64, rel=0.05)
    assert int(words[words.index("about") + 1]) == pytest.approx(128 - step, rel=0.05)
    assert step < 64
    assert "torch_pool.explain()" in warning


@pytest.mark.parametrize(
    ("kept_at", "latest"),
    [
        (lambda step: step * MIB, 400),
        (lambda step: step // 100 * 100 * MIB, 3000),
        (lambda step: max(0, step - 5000) * 2 * MIB, 5400),
    ],
    ids=["slow", "at each epoch", "late"],
)
def test_other_leaks_are_found_in_good_time(kept_at, latest):
    (step,) = warnings_of(kept_at, 8000)
    assert step <= latest


@pytest.mark.parametrize(
    "kept_at",
    [
        lambda step: 0,
        lambda step: min(step, 30) * 128 * MIB,
        lambda step: min(step, 100) * 8 * MIB,
        lambda step: GIB * (1 - 0.98**step),
        lambda step: step % 100 * 8 * MIB,
        lambda step: step * 512,
    ],
    ids=["steady", "large cache", "long cache", "slowing", "emptied each epoch", "harmless"],
)
def test_what_levels_off_is_no_cause_for_a_warning(kept_at):
    assert warnings_of(kept_at, 20_000) == {}


JOB = """
import sys, warnings
from torch_pool._pytorch import growth_warning
history = []
torch_pool.enable(**eval(sys.argv[1]))
torch_pool._loader.extension.native().live_bytes = lambda: [len(history) << 20]
growth_warning._room = lambda device: eval(sys.argv[2])
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
sys.addaudithook(lambda event, _: event.startswith("gc.get_") and print(event))
for step in range(100):
    history.append(torch.ones(1 << 18))
    optimizer.step()
"""


@pytest.mark.each_release
@needs_cuda_build
@pytest.mark.parametrize(
    ("settings", "room", "heard"),
    [
        ("{}", "100 << 20", ["has grown by 1.00 MiB a step"]),
        ("{'growth_warning': 'off'}", "100 << 20", []),
        ("{}", "1 / 0", ["stops watching for growth"]),
    ],
)
def test_optimizer_steps_drive_it_and_it_never_searches_or_ends_a_job(settings, room, heard):
    result = python(PRETEND_GPU + JOB, settings, room)
    assert result.stdout == ""
    warnings = [line for line in result.stderr.splitlines() if "UserWarning" in line]
    assert len(warnings) == len(heard)
    assert all(words in warning for words, warning in zip(heard, warnings, strict=True))


@pytest.mark.each_release
@needs_cuda_build
def test_it_adds_no_graph_break_to_a_compiled_step():
    code = """
import sys
if sys.argv[1:]:
    torch_pool.enable()
weight = torch.ones(2, requires_grad=True)
weight.grad = torch.ones(2)
optimizer = torch.optim.SGD([weight], lr=0.5)
graphs = []
step = torch.compile(lambda: optimizer.step(), backend=lambda graph, _: graphs.append(1) or graph)
for _ in range(3):
    step()
print(weight.tolist(), len(graphs), sum(torch._dynamo.utils.counters["graph_break"].values()))
"""
    assert python(PRETEND_GPU + code, "on").stdout == python(PRETEND_GPU + code).stdout
