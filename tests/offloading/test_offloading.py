"""Real models, whose CPU tensors live in the pool of a simulated device."""

import gc

import offload_cases
import offload_jobs
import pytest
import torch
from cpu_tensors import cpu_tensors_on
from offload_cases import *  # noqa: F403
from offload_cases import Bench
from offload_libraries import *  # noqa: F403
from pause_cases import *  # noqa: F403
from recompute_cases import *  # noqa: F403

import torch_pool

pytestmark = [*offload_cases.pytestmark, pytest.mark.each_release]

# These cover each kind of memory and PyTorch's main ways to run a step. The others need --slow.
ALWAYS_RUN = {
    "test_activations_leave_and_the_results_stay[autocast]",
    "test_activations_leave_and_the_results_stay[some_checkpoints]",
    "test_activations_leave_and_the_results_stay[function_transform_inside]",
    "test_optimizer_state_leaves_and_the_results_stay[fused_state]",
    "test_layers_are_fetched_and_the_results_stay[tied_weights]",
    "test_the_results_stay[compiled_whole]",
    "test_the_results_stay[resized_storages]",
    "test_a_random_program_gets_the_same_results[0-on]",
    "test_recomputing_alone_gives_the_same_results[convolutions]",
    "test_recomputing_alone_gives_the_same_results[precision_that_changes]",
    "test_an_extension_finds_the_right_bytes[mutable]",
    "test_an_extension_finds_the_right_bytes[saved]",
    "test_a_source_may_change_before_the_backward_pass[pointer]",
    "test_a_source_may_change_before_the_backward_pass[resize]",
    "test_a_touch_of_a_discarded_tensor_raises_and_harms_nothing",
    "test_an_address_that_was_taken_stays_and_reads_right",
    "test_a_change_in_place_of_a_saved_tensor_still_raises[False]",
    "test_an_error_in_mid_step_loses_nothing[OutOfMemoryError-wide]",
    "test_distributed_data_parallel[wide]",
}


@pytest.fixture(autouse=True)
def _mostly_slow(request):
    if request.node.name not in ALWAYS_RUN:
        request.getfixturevalue("slow")


@pytest.fixture
def bench(cpu_allocator):
    device = torch_pool.SimulatedDevice("2GiB", headroom=0)
    with cpu_tensors_on(device, cpu_allocator):
        made = Bench(torch.device("cpu"), device)
        yield made
        made.close()
    gc.collect()
    made.guard.empty_cache()  # A gate keeps its device for good.


def test_replays_that_outgrow_the_budget_give_the_same_results(bench):
    bench.settings = {"offload": "off", "recompute": "on"}
    last = bench.compare(offload_jobs.many_activations, 0.2)[-1]
    assert last.recompute_step_bytes > last.dropped_bytes
