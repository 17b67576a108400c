"""Tests of `explain_peak()` that run on the CPU and on a GPU. Each place gives a `device`."""

import gc
import sys
import threading
import weakref

import pytest
import torch
from planted_peaks import PEAKS, Stack, deep_model, peak_of, training
from support import MIB

import torch_pool


@pytest.fixture(autouse=True)
def _no_leftovers():
    for name in ("last_exc", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    gc.collect()


def mebibytes(size, device):
    return torch.ones(size * MIB, dtype=torch.uint8, device=device)


def large_rows(peak):
    return [(each.kind, each.bytes // MIB) for each in peak.owners if each.bytes >= MIB]


def by_kind(peak, kind):
    return sum(each.bytes for each in peak.owners if each.kind == kind)


@pytest.mark.parametrize("name", PEAKS)
def test_the_first_line_names_a_planted_peak_and_the_remedy_saves_what_it_says(device, name):
    build, opening, remedy = PEAKS[name]
    peak = peak_of(build(device), device)
    assert str(peak).startswith(opening)
    best = peak.remedies[0]
    assert best.name == remedy
    assert str(peak).splitlines()[-1].startswith(best.advice)
    gc.collect()
    mended = peak_of(build(device, is_mended=True), device)
    assert best.saved_bytes == pytest.approx(peak.live_bytes - mended.live_bytes, rel=0.1)


def test_it_gives_the_moment_and_adds_up_repeated_layers(device):
    peak = peak_of(deep_model(device), device)
    # Which of the last layer's nodes has the peak depends on the device's own temporaries.
    assert (peak.moment.phase, peak.moment.operator) == ("backward", "AddmmBackward0")
    layers = {"Stack.layers.15.down": 16, "Stack.layers.15.up": 15}[peak.moment.module]
    assert "planted_peaks.py" in peak.moment.line
    rows = {each.name: each for each in peak.owners}
    up = rows["activations saved in `Stack.layers[*].up`"]
    assert (up.bytes, up.tensors, up.detail) == (layers * MIB, layers, "float [1024, 256]")
    assert sum(each.bytes for each in peak.owners) == peak.live_bytes


def test_it_tells_weights_gradients_and_state_apart(device):
    model = Stack(256, 4).to(device)
    size = sum(each.nbytes for each in model.parameters())
    step = training(model, lambda: model(torch.ones(2, 256, device=device)).sum(), foreach=True)
    with torch_pool.explain_peak(device) as first:
        step()
    for peak in (first, peak_of(step, device)):
        assert (peak.moment.phase, peak.moment.optimizer) == ("optimizer", "AdamW")
        kinds = [by_kind(peak, kind) / size for kind in ("parameters", "gradients", "optimizer")]
        assert kinds == pytest.approx([1, 1, 2], rel=0.01)


def test_what_was_freed_before_the_peak_is_not_in_it(device):
    early, late = mebibytes(8, device), mebibytes(4, device)
    with torch_pool.explain_peak(device) as peak:
        del early
        mebibytes(16, device)
        del late
    rows = [row for row in large_rows(peak) if row[0] != "unattributed"]
    assert rows == [("temporary", 16), ("variable", 4)]


def test_a_block_that_ends_in_an_out_of_memory_error_is_explained(device):
    def call(layer, x):
        if layer is model.layers[5]:
            x.new_empty(1 << 58, dtype=torch.uint8)
        return layer(x)

    model = Stack(64, 8, call).to(device)
    with pytest.raises(RuntimeError, match="memory"), torch_pool.explain_peak(device) as peak:
        model(torch.ones(1024, 64, device=device))
    assert peak.ran_out
    assert (peak.moment.operator, peak.moment.module) == ("new_empty", "Stack")
    assert (peak.owners[0].name, peak.owners[0].bytes) == ("the request that failed", 1 << 58)
    assert by_kind(peak, "activations") == pytest.approx(5 * 2.5 * MIB, rel=0.05)
    assert "Memory ran out in the forward pass" in str(peak)


def test_an_error_that_the_block_survives_is_not_its_peak(device):
    with torch_pool.explain_peak(device) as peak:
        with pytest.raises(RuntimeError, match="memory"):
            torch.empty(1 << 58, dtype=torch.uint8, device=device)
        mebibytes(2, device)
    assert not peak.ran_out
    assert ("temporary", 2) in large_rows(peak)


def test_a_forward_pass_that_no_backward_pass_follows_is_named(device):
    model = Stack(64, 8).to(device)
    with torch_pool.explain_peak(device) as peak:
        model(torch.ones(1024, 64, device=device))
    assert "never came, as without torch.no_grad()" in peak.cause


def test_the_largest_batch_is_right_though_its_peak_is_elsewhere(device):
    peaks = {rows: peak_of(deep_model(device, rows=rows), device) for rows in (8, 16)}
    assert peaks[16].moment.phase == "optimizer"
    capacity = peaks[8].live_bytes + 60 * MIB
    rows = torch_pool.largest_batch(peaks, capacity)
    needs = [
        peak_of(deep_model(device, rows=n), device).live_bytes for n in (rows, rows * 21 // 20)
    ]
    assert needs[0] <= 1.02 * capacity < needs[1]
    assert torch_pool.largest_batch(peaks, "1MiB") == 0


def test_it_changes_no_result_and_keeps_nothing_alive(device):
    def run():
        torch.manual_seed(0)
        model = Stack(32, 2).to(device)
        training(model, lambda: model(torch.randn(8, 32, device=device)).square().sum())()
        return [each.sum().item() for each in model.parameters()], weakref.ref(model)

    expected, _ = run()
    with torch_pool.explain_peak(device) as peak:
        result, model = run()
    gc.collect()
    assert (result, model()) == (expected, None)
    assert peak.live_bytes > 0


def test_other_threads_may_allocate_free_and_explain_meanwhile(device):
    def elsewhere():
        handed.clear()
        peaks.append(peak_of(lambda: mebibytes(2, device), device))

    peaks = []
    with torch_pool.explain_peak(device) as peak:
        handed = [mebibytes(8, device)]
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
    assert ("temporary", 2) in large_rows(peaks[0])
    assert 8 in [size for _, size in large_rows(peak)]


def test_it_works_in_compiled_code_and_function_transforms(device):
    model = Stack(64, 4).to(device)
    x = torch.ones(1024, 64, device=device)
    compiled = torch.compile(model, backend="aot_eager")
    peak = peak_of(training(model, lambda: compiled(x).sum()), device)
    assert peak.cause == "activations saved for the backward pass"
    slopes = torch.vmap(torch.func.grad(lambda row: model(row).sum()))
    assert peak_of(lambda: slopes(x), device).live_bytes > 8 * MIB
