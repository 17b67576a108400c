"""Tests of offloading that run on a GPU and on the simulated device. Each place gives a `bench`."""

import gc
import itertools
import threading
import warnings

import offload_jobs as jobs
import pytest
import torch
from support import MIB
from torch.optim.optimizer import register_optimizer_step_post_hook

import torch_pool
from torch_pool._offloading.steps import Steps
from torch_pool._offloading.stopwatch import Stopwatch

pytestmark = [
    pytest.mark.filterwarnings("ignore:This job did not fit", "ignore:Using `torch.compile"),
    pytest.mark.filterwarnings("error:torch_pool stops offloading"),
]


class Bench:
    def __init__(self, where, device):
        self.where, self.device, self.guard = where, device, torch_pool.guard(device)

    def stats(self):
        return torch_pool.stats(self.device)

    def limit(self, size, offload="1GiB"):
        """Leave `size` bytes beside what is live now."""
        gc.collect()
        self.guard.empty_cache()
        self.guard.configure(offload=offload, budget=self.stats().held_bytes + int(size))

    def run(self, job):
        """The results of the steps, and the statistics after each."""
        torch.manual_seed(0)
        steps = [(result.item(), self.stats()) for result in job(self.where)]
        return [result for result, _ in steps], [stats for _, stats in steps]

    def compare(self, job, share):
        """Run it freely, and then in a share of what that took. Returns the second's statistics."""
        with torch_pool.track(device=self.device) as scope:
            expected, _ = self.run(job)
        gc.collect()  # What is left, such as a library's workspace, is no part of the job.
        self.limit(share * (scope.peak_bytes - self.stats().live_bytes))
        results, stats = self.run(job)
        assert results == expected
        assert all(each.held_bytes <= self.guard.budget for each in stats)
        return stats

    def close(self):
        self.guard.configure(offload="off", budget="off")


def has_hooks():
    return bool(torch.nn.modules.module._global_forward_hooks)


@pytest.mark.parametrize(
    "job",
    [
        jobs.many_activations,
        jobs.autocast,
        jobs.accumulation,
        jobs.changing_batches,
        jobs.some_checkpoints,
        jobs.reentrant_checkpoints,
        jobs.own_hooks,
        jobs.retained_graph,
        jobs.activations_changed_after_saving,
        jobs.activations_changed_long_after,
        jobs.function_transform_inside,
        jobs.closure,
        jobs.no_optimizer,
    ],
)
def test_activations_leave_and_the_results_stay(bench, job):
    stats = bench.compare(job, 0.75)
    assert stats[-1].offloaded_activation_bytes > 0
    assert stats[-1].spilled_bytes == 0


@pytest.mark.parametrize(
    "job", [jobs.much_state, jobs.fused_state, jobs.much_state_updated_at_once]
)
def test_optimizer_state_leaves_and_the_results_stay(bench, job):
    last = bench.compare(job, 0.8)[-1]
    assert last.offloaded_optimizer_bytes > 0
    assert last.offloaded_weight_bytes == 0


def test_state_leaves_in_place_of_activations_that_the_pass_waits_for(bench, monkeypatch):
    def job(where):
        return jobs.training(jobs.Stack(where, 512, 24), [1024] * 8)

    clock = itertools.count()  # Half of the time passes between the two marks of a wait.
    monkeypatch.setattr(Stopwatch, "mark", lambda self: jobs.Mark(next(clock)))
    stats = bench.compare(job, 0.75)
    assert stats[3].offloaded_optimizer_bytes < stats[-1].offloaded_optimizer_bytes
    assert stats[3].offloaded_activation_bytes > stats[-1].offloaded_activation_bytes


@pytest.mark.parametrize("name", ["Adadelta", "Adagrad", "Adamax", "NAdam", "RMSprop", "SGD"])
def test_a_step_in_pieces_moves_the_state_once_each_way(bench, name):
    def job(where):
        model = jobs.wide(where, 3)
        groups = [
            {"params": each.parameters(), "lr": 0.001 * at}
            for at, each in enumerate(model.blocks, 1)
        ]
        optimizer = getattr(torch.optim, name)(
            groups, **({"momentum": 0.9} if name == "SGD" else {})
        )
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        def backward(loss):
            # It is there at the peak, and leaves room for the step.
            _ballast = torch.empty(64 * MIB, dtype=torch.uint8, device=where)
            loss.backward()

        for result in jobs.training(model, [4] * 4, optimizer, backward):
            yield result
            schedule.step()

    last = bench.compare(job, 0.9)[-1]
    assert last.offload_step_bytes >= 2 * last.offloaded_optimizer_bytes > 0


@pytest.mark.parametrize(
    "job",
    [jobs.large_model, jobs.frozen_base, jobs.frozen_base_checkpointed, jobs.tied_weights],
)
def test_layers_are_fetched_and_the_results_stay(bench, job):
    last = bench.compare(job, 0.6)[-1]
    assert last.offload_step_bytes >= 0.9 * last.offloaded_weight_bytes > 0


@pytest.mark.parametrize(
    "job",
    [
        jobs.trained_weights,
        jobs.double_backward,
        jobs.weights_that_change_themselves,
        jobs.weights_that_change_now_and_then,
        jobs.updated_during_backward,
        jobs.saved_at_any_moment,
        jobs.teacher_and_average,
        jobs.compiled,
        jobs.compiled_whole,
    ],
)
def test_the_results_stay(bench, job):
    assert any(each.host_bytes for each in bench.compare(job, 0.6))


@pytest.mark.parametrize("job", [jobs.large_model, jobs.weights_behind_pointers])
def test_layers_that_do_not_change_are_not_written_back(bench, job):
    last = bench.compare(job, 0.6)[-1]
    assert 0 < last.offload_step_bytes < 1.5 * last.offloaded_weight_bytes


def test_a_job_that_fits_gets_no_hooks(bench):
    assert not any(each.host_bytes for each in bench.compare(jobs.much_state, 1.5))
    assert not has_hooks()


def test_only_the_overflow_moves(bench):
    last = bench.compare(jobs.many_activations, 0.9)[-1]
    assert 0 < last.offloaded_activation_bytes <= 24 * MIB
    assert last.offload_step_bytes == 2 * last.offloaded_activation_bytes


def test_a_small_batch_among_large_ones_sends_nothing(bench):
    bench.limit(80 * MIB)
    _, stats = bench.run(lambda where: jobs.training(jobs.deep(where), [8192] * 4 + [4096, 8192]))
    assert [each.offloaded_activation_bytes > 0 for each in stats[3:6]] == [True, False, True]


def test_a_lower_budget_is_met_by_sending_more_and_not_by_waiting(bench):
    bench.limit(95 * MIB)
    steps = jobs.training(jobs.deep(bench.where), [8192] * 6)
    for _ in range(4):
        next(steps)
    before = bench.stats()
    bench.guard.budget -= 20 * MIB
    next(steps)
    after = bench.stats()
    assert after.offloaded_activation_bytes >= before.offloaded_activation_bytes + 18 * MIB
    assert after.offload_step_bytes == 2 * after.offloaded_activation_bytes


def test_the_model_that_is_called_again_and_again_comes_to_the_device(bench):
    def watch(model, inputs, output):
        storages = [each.untyped_storage().data_ptr() for each in model.parameters()]
        on_host.append(sum(pool.on_host(storages)))

    def pipeline(where):
        models = [jobs.wide(where) for _ in range(3)]
        for model in models:
            model.register_forward_hook(watch)
        return jobs.inference(*models, calls=4)

    on_host = []
    pool = torch_pool._loader.extension.native().Offloading(bench.guard._core)
    bench.compare(pipeline, 0.5)
    assert on_host[-12:] == [0] * 12


@pytest.mark.parametrize("way", ["budget", "ballast"])
def test_memory_comes_back_within_two_steps(bench, way):
    bench.limit(112 * MIB)
    ballast = torch.empty(70 * MIB, dtype=torch.uint8, device=bench.where)
    steps = jobs.training(jobs.wide(bench.where, 3), [4] * 42)
    for _ in range(5):
        next(steps)
    assert bench.stats().offloaded_optimizer_bytes > 0
    if way == "budget":
        bench.guard.budget = None
    else:
        del ballast
    next(steps), next(steps)
    stats = bench.stats()
    assert stats.offloaded_optimizer_bytes + stats.spilled_bytes == 0
    with register_optimizer_step_post_hook(lambda *arguments: None):
        list(steps)
    assert (bench.stats().host_bytes, has_hooks()) == (0, False)


def test_offload_off_brings_memory_back_after_offloading_has_stopped(bench, monkeypatch):
    bench.limit(60 * MIB)
    steps = jobs.large_model(bench.where)
    for _ in range(3):
        next(steps)
    with monkeypatch.context() as patch:
        patch.setattr(Steps, "before_call", lambda *arguments: 1 / 0)
        with pytest.warns(UserWarning, match="stops offloading"):
            next(steps)
    assert bench.stats().host_bytes > 0
    bench.guard.configure(offload="off", budget="off")
    assert bench.stats().host_bytes == 0
    assert next(steps).isfinite()


def test_a_lower_budget_sheds_memory_at_once(bench):
    def job(where):
        steps = jobs.much_state(where)
        yield from (next(steps), next(steps))
        if bench.guard.budget:
            bench.guard.budget = bench.stats().live_bytes - 40 * MIB
            stats = bench.stats()
            assert stats.held_bytes <= bench.guard.budget
            assert stats.offloaded_optimizer_bytes >= 40 * MIB > stats.offloaded_weight_bytes
        yield from steps

    expected, _ = bench.run(job)
    bench.limit(500 * MIB)
    assert bench.run(job)[0] == expected


@pytest.mark.parametrize("is_early", [False, True])
def test_a_change_in_place_of_a_saved_tensor_still_raises(bench, is_early):
    def call(block, x):
        y = torch.exp(block(x) / 100)
        if is_spoiling and block is model.blocks[0]:
            y.add_(1) if is_early else kept.append(y)
        return y

    bench.limit(100 * MIB)
    is_spoiling, kept = False, []
    model = jobs.deep(bench.where, call=call)
    steps = jobs.training(model, 8192)
    for _ in range(4):
        next(steps)
    assert bench.stats().offloaded_activation_bytes > 0
    is_spoiling = True
    loss = model(jobs.batch(model, 8192)).sum()
    for each in kept:
        each.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("make", [jobs.deep, jobs.wide])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_an_error_in_mid_step_loses_nothing(bench, make, error):
    def fail(module, inputs):
        if error is KeyboardInterrupt:
            raise error
        torch.empty(1 << 40, device=bench.where)

    def job(where):
        model = make(where)
        rows = 8192 if make is jobs.deep else 4
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step, result in enumerate(jobs.training(model, rows, optimizer)):
            yield result
            if step == 3:
                with model.blocks[5].linear.register_forward_pre_hook(fail), pytest.raises(error):
                    model(jobs.batch(model, rows))

    bench.compare(job, 0.7)


def test_what_cannot_spill_has_others_make_way(bench):
    bench.limit(60 * MIB)
    first = torch.full([10 * MIB], 3.0, device=bench.where)
    with torch_pool.region("cannot spill"):
        second = torch.full([10 * MIB], 4.0, device=bench.where)
    assert (first[-1].item(), first[0].item(), second[-1].item()) == (3, 3, 4)
    assert bench.stats().host_bytes >= 20 * MIB


def test_past_the_limit_on_host_memory_comes_the_usual_error(bench):
    bench.limit(50 * MIB, offload="16MiB")
    with pytest.raises(torch.OutOfMemoryError):
        bench.run(jobs.much_state)
    assert bench.stats().host_bytes <= 16 * MIB


def test_threads_that_run_one_model_get_the_same_results(bench):
    def job(where):
        def serve():
            with torch.no_grad():
                results.extend(model(x).sum() for _ in range(4))

        model, results = jobs.wide(where, 24).eval(), []
        x = jobs.batch(model, 4)
        serve()
        threads = [threading.Thread(target=serve) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return results

    assert len(bench.compare(job, 0.6)) == 16


def test_two_passes_of_unequal_size_end(bench):
    def job(where):
        model = jobs.Stack(where, 64, 8)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(jobs.STEPS):
            loss = sum(model(jobs.batch(model, rows)).square().mean() for rows in (4096, 6144))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.detach()

    bench.compare(job, 0.5)


def test_a_model_larger_than_the_budget_loads_and_runs(bench):
    def job(where):
        model = jobs.wide(torch.device("meta"), 24).to_empty(device=where)
        for weight in model.parameters():
            weight.data.copy_(torch.randn(weight.shape) / 32)
        return jobs.inference(model)

    last = bench.compare(job, 0.6)[-1]
    assert last.offload_step_bytes >= 0.9 * last.offloaded_weight_bytes > 0


def test_the_report_counts_what_spills_in_every_step(bench):
    class Wasteful(torch.nn.Linear):
        def forward(self, x):
            torch.ones(48 * MIB, dtype=torch.uint8, device=x.device)
            return super().forward(x)

    model, x = Wasteful(8, 8, device=bench.where), torch.ones(8, device=bench.where)
    model(x)
    with warnings.catch_warnings(record=True) as heard, torch.no_grad():
        warnings.simplefilter("always")
        bench.limit(16 * MIB)
        for _ in range(8):
            model(x)
    assert 0 < bench.stats().offload_step_spilled_bytes <= 48 * MIB
    assert "of new tensors spilled" in str(heard[0].message)
    assert "MiB spilled and used on the host" in torch_pool.summary(bench.device)


def test_one_warning_and_the_summary_say_what_is_offloaded(bench):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        bench.limit(105 * MIB)
        steps = jobs.much_state(bench.where)
        for _ in range(jobs.STEPS):
            next(steps)
    [text] = [str(each.message) for each in heard]
    assert "of optimizer state" in text
    assert "optimizer state" in torch_pool.summary(bench.device)
