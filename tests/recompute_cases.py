"""Tests of recomputing, on a GPU and on the simulated device. As in offload_cases.py."""

import ctypes
import gc
import warnings

import offload_jobs as jobs
import pytest
import recompute_jobs
import torch
from offload_programs import KeptPointer
from support import MIB, ROOT, compile_against_torch

import torch_pool

ALONE = {"offload": "off", "recompute": "on"}
JOBS = [
    jobs.many_activations,
    jobs.autocast,
    jobs.accumulation,
    jobs.changing_batches,
    jobs.some_checkpoints,
    jobs.reentrant_checkpoints,
    jobs.retained_graph,
    jobs.double_backward,
    jobs.function_transform_inside,
    jobs.resized_storages,
    recompute_jobs.with_dropout,
    recompute_jobs.convolutions,
    recompute_jobs.precision_that_changes,
    recompute_jobs.small_weights_that_change_before_the_backward_pass,
    recompute_jobs.graphs_that_are_thrown_away,
    recompute_jobs.recurrent_state,
]


@pytest.fixture(scope="session")
def pointers(tmp_path_factory):
    output = tmp_path_factory.mktemp("pointers") / "pointers.so"
    library = ctypes.CDLL(str(compile_against_torch(ROOT / "tests/pointers.cpp", output)))
    for function in (library.mutable_pointer, library.const_pointer):
        function.argtypes, function.restype = [ctypes.c_void_p], ctypes.c_void_p
    return library


def through(address, like):
    """A tensor of its own over that address."""
    storage = torch._C._construct_storage_from_data_pointer(address, like.device, like.nbytes)
    return like.new_empty(0).set_(storage, 0, like.shape)


def may_only_send(bench, stats):
    """On a GPU the choice goes by measured times, and such small operators can lose to the bus."""
    return bench.where.type == "cuda" and any(each.offload_step_bytes for each in stats)


def gradients_of(loss, model):
    return torch.stack([each.sum() for each in torch.autograd.grad(loss, model.parameters())])


@pytest.mark.parametrize("job", JOBS)
def test_recomputing_alone_gives_the_same_results(bench, job):
    bench.settings = ALONE
    stats = bench.compare(job, 0.8)
    assert any(each.recompute_step_bytes for each in stats)
    assert not any(each.host_bytes for each in stats)


@pytest.mark.parametrize(
    "job",
    [
        *JOBS,
        jobs.own_hooks,
        jobs.activations_changed_after_saving,
        jobs.activations_changed_long_after,
    ],
)
def test_recomputing_beside_offloading_gives_the_same_results(bench, job):
    bench.settings["recompute"] = "auto"
    stats = bench.compare(job, 0.5)
    assert any(each.recompute_step_bytes for each in stats) or may_only_send(bench, stats)


@pytest.mark.parametrize("share", [0.7, 0.6, 0.5])
def test_a_graph_that_is_used_twice_fits_though_the_forecast_misleads(bench, share):
    bench.settings = ALONE
    assert bench.compare(jobs.retained_graph, share)[-1].recompute_step_bytes > 0


def test_only_the_overflow_is_recomputed_and_only_once(bench):
    bench.settings = ALONE
    last = bench.compare(jobs.many_activations, 0.85)[-1]
    assert 0 < last.recompute_step_bytes == last.dropped_bytes <= 30 * MIB


def test_casts_are_dropped_though_deterministic_algorithms_fill_them_first(bench):
    def job(where):
        model = jobs.deep(where, call=lambda block, x: block.norm(x).double().sin().float())
        return jobs.training(model, [8192] * 3)

    bench.settings = ALONE
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        assert max(each.dropped_bytes for each in bench.compare(job, 0.6)) > 36 * MIB
    finally:
        torch.use_deterministic_algorithms(was_on)


def test_a_short_batch_recomputes_nothing(bench):
    bench.limit(80 * MIB, **ALONE)
    rows = [8192] * 4 + [4096] * 3 + [8192] * 2
    _, stats = bench.run(lambda where: jobs.training(jobs.deep(where), rows))
    assert [stats[at].recompute_step_bytes > 0 for at in (3, 6, 8)] == [True, False, True]


def test_a_rare_long_batch_does_not_spill_again(bench):
    def train(*rows):
        return bench.run(lambda where: jobs.training(model, list(rows), optimizer))[1]

    bench.limit(40 * MIB, recompute="auto")
    model = jobs.Stack(bench.where, 128, 8)
    optimizer = torch.optim.SGD(model.parameters())
    assert train(2048, 2048, 6144)[-1].host_bytes > 0
    assert train(*[2048] * 40)[-1].host_bytes == 0
    stats = train(6144, 2048, 2048)
    assert any(each.recompute_step_bytes for each in stats) or may_only_send(bench, stats)
    assert not any(each.offload_step_spilled_bytes for each in stats)


def test_what_cannot_be_made_again_ends_in_the_usual_error(bench):
    def call(block, x):
        return x * torch.rand_like(x) + block.norm.weight * torch.rand_like(x)

    bench.limit(40 * MIB, **ALONE)
    with pytest.raises(torch.OutOfMemoryError):
        bench.run(lambda where: jobs.training(jobs.deep(where, call=call), 8192))


@pytest.mark.parametrize("way", ["operator", "pointer", "python", "resize"])
def test_a_source_may_change_before_the_backward_pass(bench, pointers, way):
    def change(shift):
        if way == "operator":
            shift.mul_(2)
        elif way == "pointer":
            through(pointers.mutable_pointer(shift._cdata), shift).mul_(2)
        elif way == "python":
            KeptPointer(shift).halve()
        else:
            shift.untyped_storage().resize_(0)
            shift.untyped_storage().resize_(shift.nbytes)
            shift.fill_(7)

    def job(where):
        model = jobs.deep(where, call=lambda block, x: x + (block.linear(x) + shift).sin())
        shift = torch.randn(8192, 64, device=where)
        address = torch._C._data_address(shift)
        loss = model(jobs.batch(model, 8192)).square().mean()
        dropped.append(bench.stats().dropped_bytes)
        bench.guard.budget = None
        change(shift)
        assert way == "resize" or torch._C._data_address(shift) == address
        loss.backward()
        return [block.linear.weight.grad.sum() for block in model.blocks]

    dropped = []
    expected, _ = bench.run(job)
    bench.limit(56 * MIB, **ALONE)
    assert bench.run(job)[0] == expected
    assert dropped[1] > 0


@pytest.mark.parametrize("way", ["mutable", "saved", "kept"])
def test_an_extension_finds_the_right_bytes(bench, pointers, way):
    class Squared(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            context.kept = x if way == "kept" else None
            return x * x

        @staticmethod
        def backward(context, gradient):
            if way == "mutable":
                x = context._raw_saved_tensors[0].data
                address = pointers.mutable_pointer(x._cdata)
            else:
                x = context.kept if way == "kept" else context.saved_tensors[0]
                address = pointers.const_pointer(x._cdata)
            return 2 * gradient * through(address, x)

    def call(block, x):
        return x + Squared.apply(block.linear(x).sin()) / 8 + block.norm(x).cos() / 8

    bench.settings = ALONE
    stats = bench.compare(lambda where: jobs.training(jobs.deep(where, call=call), [8192] * 3), 0.7)
    assert any(each.recompute_step_bytes for each in stats)


def test_a_graph_that_is_thrown_away_leaves_nothing_behind(bench):
    model = jobs.deep(bench.where)
    model(jobs.batch(model, 8))
    bench.limit(70 * MIB, **ALONE)
    before = bench.stats().live_bytes
    loss = model(jobs.batch(model, 8192)).sum()
    assert bench.stats().dropped_bytes > 0
    del loss
    gc.collect()
    bench.guard.empty_cache()
    assert bench.stats().live_bytes == before


@pytest.mark.parametrize("way", ["recompute=off", "unspill", "region"])
def test_dropped_tensors_outlast_a_change_in_mid_step(bench, way):
    model = jobs.deep(bench.where)
    x = jobs.batch(model, 8192)
    expected = gradients_of(model(x).square().mean(), model)
    bench.limit(70 * MIB, **ALONE)
    loss = model(x).square().mean()
    before = bench.stats()
    bench.guard.budget = None
    if way == "recompute=off":
        bench.guard.configure(recompute="off")
    elif way == "unspill":
        torch_pool.unspill(bench.device)
    else:
        with torch_pool.region("scratch"):
            torch_pool.unspill(bench.device)
        torch_pool.pause("scratch", keep=False, device=bench.device)
        torch_pool.resume("scratch", device=bench.device)
    assert bench.stats().live_bytes >= before.live_bytes + before.dropped_bytes - MIB > 80 * MIB
    assert torch.equal(gradients_of(loss, model), expected)


def test_the_warning_and_the_summary_say_what_is_recomputed(bench):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        bench.limit(80 * MIB, **ALONE)
        list(jobs.training(jobs.deep(bench.where), [8192] * 9))
    [text] = [str(each.message) for each in heard]
    assert ("It recomputed" in text, "host memory" in text) == (True, False)
    assert "recomputed in the last step" in torch_pool.summary(bench.device)
    assert bench.stats().recompute_step_microseconds > 0
