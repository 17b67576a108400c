import pytest
from gpu_support import program
from support import python


def test_siblings_share_tensors_and_the_sender_gets_the_memory_back():
    result = program("share.py", "siblings", timeout=300)
    assert result.stdout == "[0, 0]\n", result.stderr


@pytest.mark.whole_card
def test_empty_cache_frees_the_pages_that_a_receiver_has_dropped():
    result = program("share.py", "turns", timeout=300)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) >= 1000


@pytest.mark.parametrize(
    ("scenario", "cause"),
    [
        ("dead sender", "the sending process has exited"),
        ("stock receiver", "from a future version of torch"),
    ],
)
def test_an_unsuitable_peer_gives_an_error(scenario, cause):
    assert cause in program("share.py", scenario, timeout=300).stdout


def test_a_tensor_opens_while_its_sender_is_stopped():
    assert program("share.py", "stopped_sender", timeout=120).stdout == "1.0\n"


def test_memory_is_released_and_paused_while_a_receiver_that_holds_nothing_is_stopped():
    assert program("share.py", "stopped_receiver", timeout=120).stdout == "3.0\n"


def test_workers_that_are_forked_during_a_send_inherit_no_page():
    """Pages go 128 at a time. The driver may open a few files of its own meanwhile."""
    assert int(program("share.py", "forking_sender", timeout=120).stdout) < 8


def test_other_threads_run_while_the_keeper_is_stopped_and_a_killed_one_is_replaced():
    assert program("share.py", "stopped_keeper", timeout=120).stdout == "True\n2.0\n"


def test_a_sender_with_the_stock_allocator_is_understood():
    assert program("share.py", "stock sender", timeout=300).stdout == "1.0\n"


def test_a_shared_tensor_pickles_with_pytorchs_own_names():
    code = """
    import torch, torch_pool
    from multiprocessing.reduction import ForkingPickler
    torch_pool.enable()
    tensor = torch.ones(8, device="cuda")
    for each in (tensor, torch.nn.Parameter(tensor.clone())):
        pickled = bytes(ForkingPickler.dumps(each))
        print(b"rebuild_cuda_tensor" in pickled, b"torch_pool._" in pickled)
    """
    assert python(code).stdout == "True False\n" * 2
