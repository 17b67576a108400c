"""Scripts that never mention torch_pool give the same results with TORCH_POOL set."""

import json
import os

import pytest
from gpu_support import program


def under_both(installed, *command):
    outputs = []
    for setting, backend in (("0", "native"), ("slack=0", "torch_pool")):
        env = installed["env"] | {"TORCH_POOL": setting}
        *lines, used = program(*command, env=env, cwd=installed["cwd"]).stdout.splitlines()
        assert used == backend
        outputs.append(lines)
    return outputs


def test_training_losses_are_equal_bit_for_bit(installed):
    stock, ours = under_both(installed, "train.py")
    assert len(set(stock)) == 25
    assert ours == stock


def test_reduce_overhead_records_no_more_graphs(installed):
    stock, ours = (json.loads(lines[0]) for lines in under_both(installed, "compiled.py"))
    assert stock["restores"] > 0
    assert ours == stock


@pytest.fixture(params=range(int(os.environ.get("TORCH_POOL_TEST_SEEDS", "1"))))
def random_program(request, installed):
    pytest.importorskip("cuda.bindings")

    def run(*sizes, **variables):
        env = installed["env"] | variables
        command = ("random_program.py", request.param, *sizes)
        result = program(*command, env=env, cwd=installed["cwd"], check=False)
        assert result.returncode == 0, (
            f"with {variables or 'the stock allocator'}:\n{result.stderr}"
        )
        return result.stdout.splitlines()

    return run


def test_a_random_program(random_program):
    *stock, sizes, _ = random_program()
    checks = [line.split() for line in stock]
    origins = {"tensor", "pool", "pinned", "external", "graph", "foreign", "loader", "survivor"}
    assert {origin for origin, *_ in checks} >= origins
    assert all(value == least == greatest for _, value, least, greatest in checks)
    for setting in ("slack=0", "1"):
        assert random_program(sizes, TORCH_POOL=setting) == [*stock, sizes, "torch_pool"]
    # This run begins on the stock allocator, whose layout differs each time, so it has no sizes.
    *late, _, backend = random_program("[]", ENABLE_LATE="1")
    assert (late, backend) == (stock, "torch_pool")


def test_a_random_program_still_fits_after_a_late_enable(random_program):
    *stock, sizes, _ = random_program(REPEATABLE="1")
    assert random_program(sizes, REPEATABLE="1", ENABLE_LATE="1") == [*stock, sizes, "torch_pool"]
