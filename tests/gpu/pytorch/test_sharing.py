import pytest
from gpu_support import program


def test_siblings_share_tensors_and_the_sender_gets_the_memory_back():
    result = program("share.py", "siblings", timeout=300)
    assert result.stdout == "[0, 0]\n", result.stderr


@pytest.mark.parametrize(
    ("scenario", "cause"),
    [
        ("dead sender", "the sending process has exited"),
        ("stock sender", "a process that does not run torch_pool"),
        ("stock receiver", "runs torch_pool, and this one does not"),
    ],
)
def test_an_unsuitable_peer_gives_a_clear_error(scenario, cause):
    assert cause in program("share.py", scenario, timeout=300).stdout
