"""Real models, whose CPU tensors live in the pool of a simulated device."""

import ctypes
import gc
from pathlib import Path

import offload_cases
import pytest
import torch
from offload_cases import *  # noqa: F403
from offload_cases import Bench
from offload_libraries import *  # noqa: F403
from recompute_cases import *  # noqa: F403
from support import compile_against_torch

import torch_pool
from torch_pool._loader.extension import native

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
    "test_an_address_that_was_taken_stays_and_reads_right",
    "test_a_change_in_place_of_a_saved_tensor_still_raises[False]",
    "test_an_error_in_mid_step_loses_nothing[OutOfMemoryError-wide]",
    "test_distributed_data_parallel[wide]",
}

ALLOCATE = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
FREE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# PyTorch keeps a few tensors for good, so this outlives every test.
OWNERS = {}


@FREE
def free(address):
    OWNERS.pop(address).free(address)


@pytest.fixture(autouse=True)
def _mostly_slow(request):
    if request.node.name not in ALWAYS_RUN:
        request.getfixturevalue("slow")


@pytest.fixture(scope="session")
def route(tmp_path_factory):
    source = Path(__file__).with_name("cpu_allocator.cpp")
    library = compile_against_torch(source, tmp_path_factory.mktemp("allocator") / "cpu.so")
    return ctypes.CDLL(str(library)).route


@pytest.fixture
def bench(route):
    device = torch_pool.SimulatedDevice("2GiB", headroom=0)
    memory = native().MemoryManager(device._device.core)

    @ALLOCATE
    def allocate(size):
        try:
            address = memory.allocate(size, 0)
        except torch.OutOfMemoryError:
            return None
        OWNERS[address] = memory
        return address

    native().offload_cpu_tensors(device._device.core)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Its other threads would wait for the GIL to allocate.
    route(allocate, free)
    made = Bench(torch.device("cpu"), device)
    yield made
    made.close()
    route(None, free)
    torch.set_num_threads(threads)
    gc.collect()
    made.guard.empty_cache()  # A gate keeps its device for good.
