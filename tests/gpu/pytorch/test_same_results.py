"""Scripts that never mention torch_pool give the same results with TORCH_POOL set."""

import json

from gpu_support import program


def under_both(installed, name):
    outputs = []
    for setting, backend in (("0", "native"), ("slack=0", "torch_pool")):
        env = installed["env"] | {"TORCH_POOL": setting}
        *lines, used = program(name, env=env, cwd=installed["cwd"]).stdout.splitlines()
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
