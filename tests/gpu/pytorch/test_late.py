"""Enabling torch_pool in a process that has used CUDA."""

import pytest
from gpu_support import program
from support import python

SCENARIOS = ["statistics", "budget", "old_tensors", "graphs_and_their_memory", "mem_pool"]
SCENARIOS += ["compiled", "training", "sharing", "during_a_capture"]
SCENARIOS += ["free_space_in_old_segments", "free_space_among_small_tensors"]
SCENARIOS += ["the_best_fit_of_both_allocators"]
USE = "import torch, torch_pool; tensor = torch.ones(8, device='cuda')\n"


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_what_came_before_keeps_working(scenario):
    assert program("late.py", scenario, timeout=300).stderr.count("Traceback") == 0


@pytest.mark.parametrize("scenario", ["old_tensors", "training"])
def test_after_expandable_segments(scenario):
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    assert program("late.py", scenario, env=env, timeout=300).stderr.count("Traceback") == 0


def test_another_allocator_is_refused_by_name_and_goes_on():
    code = """
try:
    torch_pool.enable()
except RuntimeError as error:
    print(error, torch_pool.is_enabled(), (tensor + 1).sum().item())
"""
    said = python(USE + code, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}).stdout
    assert "with the 'cudaMallocAsync' allocator" in said
    assert said.endswith("False 16.0\n")


def test_a_history_that_was_being_recorded_is_not_cut_short_in_silence():
    code = "torch.cuda.memory._record_memory_history(stacks='python'); torch_pool.enable()"
    assert "_record_memory_history() again" in python(USE + code).stderr


def test_a_prefetching_thread_goes_on():
    result = program("beside_threads.py", "late_enable_beside_a_prefetcher", timeout=300)
    assert "Traceback" not in result.stderr
