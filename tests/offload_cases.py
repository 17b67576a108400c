"""Tests of offloading that run on a GPU and on the simulated device. Each place gives a `bench`."""

import gc
import threading
import warnings

import offload_jobs as jobs
import offload_programs
import pytest
import torch
from support import MIB

import torch_pool

pytestmark = [pytest.mark.filterwarnings("ignore:This job did not fit")]


class Bench:
    def __init__(self, where, device):
        self.where, self.device, self.guard = where, device, torch_pool.guard(device)
        self.settings = {"offload": "1GiB", "recompute": "off"}

    def stats(self):
        return torch_pool.stats(self.device)

    def limit(self, size, **settings):
        """Leave `size` bytes beside what is live now."""
        gc.collect()
        self.guard.empty_cache()
        budget = self.stats().held_bytes + int(size)
        self.guard.configure(**self.settings | settings, budget=budget)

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
        self.guard.configure(offload="off", recompute="auto", budget="off")
        torch.compiler.reset()  # Its caches keep a job's tensors, which later tests would count.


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
        jobs.compiled,
        jobs.sparse_gradients,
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


def test_it_needs_neither_modules_nor_optimizers(bench):
    last = bench.compare(jobs.own_optimizer, 0.8)[-1]
    assert last.offloaded_optimizer_bytes > last.offloaded_weight_bytes
    assert last.offload_step_spilled_bytes == 0


def test_a_cache_that_is_made_anew_in_each_step_leaves_only_in_part(bench):
    last = bench.compare(jobs.growing_cache, 0.7)[-1]
    assert 10 * MIB < last.offloaded_activation_bytes < 30 * MIB
    assert last.offload_step_spilled_bytes == 0


def test_a_weight_that_is_read_once_is_read_in_place(bench):
    last = bench.compare(lambda where: jobs.inference(jobs.wide(where, 24), rows=1), 0.6)[-1]
    assert last.offload_step_in_place_bytes == last.offloaded_weight_bytes > 0
    assert (last.offload_step_bytes, last.offload_step_in_place_operator) == (0, "aten::addmm")


def test_only_the_slice_that_is_used_is_fetched(bench):
    def job(where):
        data, model = torch.randn(48, 512, 1024, device=where), jobs.wide(where, 2)
        with torch.no_grad():
            yield from (model(data[at % 48]).sum() for at in range(0, 80, 7))

    stats = bench.compare(job, 0.6)
    assert stats[-1].host_bytes > 32 * MIB
    assert 0 < max(each.offload_step_fetched_bytes for each in stats[5:]) <= 12 * MIB


@pytest.mark.parametrize("recompute", ["on", "off"])
@pytest.mark.parametrize("seed", range(6))
def test_a_random_program_gets_the_same_results(bench, seed, recompute):
    def job(where):
        return offload_programs.Program(where, seed).steps()

    with torch_pool.track(device=bench.device) as scope:
        expected, _ = bench.run(job)
    for share in (0.75, 0.45):
        bench.close()
        gc.collect()
        size = share * (scope.peak_bytes - bench.stats().live_bytes)
        bench.limit(size, offload="4GiB", recompute=recompute)
        results, stats = bench.run(job)
        assert results == expected
        assert any(each.offload_step_fetched_bytes for each in stats)
        assert any(each.recompute_step_bytes for each in stats) == (recompute == "on")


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
        jobs.compiled_whole,
        jobs.compiled_autograd,
        jobs.weight_listed_twice,
        jobs.cache_keyed_by_address,
        jobs.resized_storages,
    ],
)
def test_the_results_stay(bench, job):
    stats = bench.compare(job, 0.6)
    # Both stay at zero in a job that only spills.
    assert any(each.offload_step_bytes or each.offload_step_in_place_bytes for each in stats)


@pytest.mark.parametrize("job", [jobs.large_model, jobs.weights_behind_pointers])
def test_layers_that_do_not_change_are_not_written_back(bench, job):
    last = bench.compare(job, 0.6)[-1]
    assert 0 < last.offload_step_bytes < 1.5 * last.offloaded_weight_bytes


def test_a_job_that_fits_uses_no_host_memory(bench):
    assert not any(each.host_bytes for each in bench.compare(jobs.much_state, 1.5))


def test_only_the_overflow_moves(bench):
    last = bench.compare(jobs.many_activations, 0.9)[-1]
    assert 0 < last.offloaded_activation_bytes <= 24 * MIB
    assert last.offload_step_bytes == 2 * last.offloaded_activation_bytes


def test_a_small_batch_among_large_ones_sends_nothing(bench):
    bench.limit(80 * MIB)
    rows = [8192] * 4 + [4096] * 3 + [8192] * 2
    _, stats = bench.run(lambda where: jobs.training(jobs.deep(where), rows))
    # Offloading's own steps need not end where the optimizer's do.
    assert [stats[at].offload_step_bytes > 0 for at in (3, 6, 8)] == [True, False, True]


def test_a_lower_budget_is_met_by_sending_more_and_not_by_waiting(bench):
    bench.limit(95 * MIB)
    steps = jobs.training(jobs.deep(bench.where), [8192] * 9)
    for _ in range(4):
        next(steps)
    bench.guard.budget -= 20 * MIB
    for _ in range(5):
        next(steps)
    after = bench.stats()
    assert after.offloaded_activation_bytes >= 25 * MIB  # It needs 100 MiB, and has 75.
    assert after.offload_step_bytes == 2 * after.offloaded_activation_bytes


@pytest.mark.parametrize("way", ["budget", "ballast"])
def test_memory_comes_back_within_three_steps(bench, way):
    bench.limit(100 * MIB)
    ballast = torch.zeros(60 * MIB, dtype=torch.uint8, device=bench.where)
    steps = jobs.training(jobs.wide(bench.where, 3), [4] * 44)
    for _ in range(5):
        next(steps)
    assert bench.stats().offloaded_weight_bytes > 0
    if way == "budget":
        bench.guard.budget = None
    else:
        del ballast
    next(steps), next(steps), next(steps)
    stats = bench.stats()
    assert stats.offloaded_weight_bytes + stats.offloaded_optimizer_bytes + stats.spilled_bytes == 0
    list(steps)
    assert bench.stats().host_bytes == 0


@pytest.mark.parametrize("way", ["offload=off", "unspill"])
def test_all_comes_back_in_mid_step_when_asked(bench, way):
    model = jobs.deep(bench.where)
    x = jobs.batch(model, 8192)
    expected = torch.autograd.grad(model(x).square().mean(), model.parameters())
    bench.limit(40 * MIB)
    loss = model(x).square().mean()
    assert bench.stats().offloaded_activation_bytes > 0
    bench.guard.budget = None
    bench.guard.configure(offload="off") if way == "offload=off" else torch_pool.unspill(
        bench.device
    )
    assert bench.stats().host_bytes == 0
    assert all(map(torch.equal, torch.autograd.grad(loss, model.parameters()), expected))


def test_a_lower_budget_sheds_memory_at_once(bench):
    def job(where):
        steps = jobs.much_state(where)
        yield from (next(steps), next(steps))
        if bench.guard.budget:
            bench.guard.budget = bench.stats().live_bytes - 40 * MIB
            stats = bench.stats()
            assert stats.held_bytes <= bench.guard.budget
            assert stats.host_bytes >= 40 * MIB
        yield from steps

    expected, _ = bench.run(job)
    bench.limit(500 * MIB)
    assert bench.run(job)[0] == expected


def test_a_tensor_on_the_host_is_still_itself(bench):
    bench.limit(40 * MIB)
    weights = [torch.full((1024, 1024), at, device=bench.where) for at in range(8)]
    assert bench.stats().offloaded_weight_bytes > 0
    for at, weight in enumerate(weights):
        alias = torch.ones_like(weight).set_(weight)
        assert alias.is_set_to(weight)
        assert (alias.add_(1).min().item(), weight.max().item()) == (at + 1, at + 1)


def test_a_custom_operator_gets_the_real_address(bench):
    def job(where):
        def call(block, x):
            return block(x) + torch.ops.offload_test.prepared(block.linear.weight, x)

        prepared.clear()
        yield from jobs.inference(jobs.wide(where, 24, call=call))
        yield torch.tensor(len(prepared))

    def prepare(weight, x):
        return prepared.setdefault(torch._C._data_address(weight), weight.sum(1)).clone()

    prepared = {}
    with torch.library._scoped_library("offload_test", "DEF") as library:
        library.define("prepared(Tensor weight, Tensor x) -> Tensor")
        library.impl("prepared", prepare, "CompositeExplicitAutograd")
        assert any(each.offload_step_fetched_bytes for each in bench.compare(job, 0.6))


def test_an_address_that_was_taken_stays_and_reads_right(bench):
    def call(block, x):
        y = block(x)
        if block in model.blocks[::4]:
            kept.append((y, y.data_ptr(), y.sum().item()))
        return y

    bench.limit(50 * MIB)
    model = jobs.deep(bench.where, call=call)
    for _ in range(4):
        kept = []
        loss = model(jobs.batch(model, 8192)).sum()
        assert all(torch._C._data_address(y) == address for y, address, _ in kept)
        loss.backward()
        assert all(y.data_ptr() == address and y.sum() == total for y, address, total in kept)
    assert bench.stats().offloaded_activation_bytes > 0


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
        x = jobs.batch(model, jobs.ROWS)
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


def test_the_report_names_the_operator_that_spills_and_a_remedy_that_works(bench):
    def step(chunks):
        with torch.no_grad():
            for part, wanted in zip(x.chunk(chunks), labels.chunk(chunks), strict=True):
                torch.nn.functional.cross_entropy(head(part), wanted)

    # It overflows by more than the workspaces of cuBLAS, which could make way instead.
    head, x = torch.nn.Linear(8, 8192, device=bench.where), torch.ones(3072, 8, device=bench.where)
    labels = torch.zeros(3072, dtype=torch.long, device=bench.where)
    step(1)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        bench.limit(104 * MIB)
        for _ in range(16):
            step(1)
    stats, summary = bench.stats(), torch_pool.summary(bench.device)
    assert 0 < stats.offload_step_spilled_bytes <= stats.offload_step_in_place_bytes
    assert "chunks of tokens" in stats.offload_remedy
    for text in (str(heard[0].message), summary):
        assert all(each in text for each in (stats.offload_step_in_place_operator, "spilled"))
        assert stats.offload_remedy in text
    for _ in range(4):
        step(8)
    assert bench.stats().offload_step_in_place_bytes == 0


def test_one_warning_and_the_summary_say_what_is_offloaded(bench):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        bench.limit(105 * MIB)
        steps = jobs.training(jobs.wide(bench.where), [4] * 9)
        for _ in range(9):
            next(steps)
    [text] = [str(each.message) for each in heard]
    assert "of optimizer state" in text
    assert "optimizer state" in torch_pool.summary(bench.device)
