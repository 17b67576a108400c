"""Values that were pickled under an earlier release still load."""

import pickle

import torch_pool


def as_first_released(value, module):
    now = type(value).__module__.encode()
    return pickle.dumps(value, protocol=0).replace(now, f"torch_pool.{module}".encode())


def test_values_load_under_the_names_of_their_first_modules():
    device = torch_pool.SimulatedDevice("1GiB")
    values = {
        "_stats": torch_pool.stats(device),
        "_guard": torch_pool.guard(device).stats(),
        "_pressure": next(iter(torch_pool.Pressure)),
        "_context": next(iter(torch_pool.ContextFlags)),
    }
    for module, value in values.items():
        assert pickle.loads(as_first_released(value, module)) == value
