"""The cases that every device shares, on the simulated one, and what only that can show."""

import pytest
from memory_cases import *  # noqa: F403
from memory_cases import contents
from support import MIB, python

import torch_pool
from torch_pool import DevicePtr

pytestmark = pytest.mark.each_release


@pytest.fixture
def device():
    return torch_pool.SimulatedDevice("16GiB")


def test_a_copy_between_devices_goes_through_the_host(device):
    other = torch_pool.SimulatedDevice("1GiB")
    source, target = DevicePtr.alloc(65 * MIB, other), DevicePtr.alloc(65 * MIB, device)
    source.offset_bytes(64 * MIB - 2).copy_linear_from_host(b"seam")
    target.copy_linear_from_device(source)
    assert contents(target.offset_bytes(64 * MIB - 2), 4) == b"seam"
    with pytest.raises(ValueError, match="not on this one"):
        DevicePtr.alloc(1, device, torch_pool.CudaContext(other).create_stream())


def test_views_need_a_gpu(device):
    pointer = DevicePtr.alloc(4, device)
    for view in (pointer.as_tensor, pointer.__dlpack__, lambda: pointer.__cuda_array_interface__):
        with pytest.raises(torch_pool.WrongKindError, match="simulated"):
            view()


def test_every_error_has_the_one_base():
    names = [name for name in torch_pool.__all__ if name.endswith(("Error", "Exceeded"))]
    assert len(names) == 11
    assert all(issubclass(getattr(torch_pool, name), torch_pool.Error) for name in names)


def test_a_program_ends_silently_with_everything_alive_and_no_optional_library():
    code = """
    import sys
    from torch_pool import *
    context = CudaContext(device := SimulatedDevice("1GiB"))
    kept = [context.create_stream(), context.alloc_unified(1), MemoryPool("host", 1, device)]
    kept.append(context.alloc_pinned(4).numpy())
    DevicePtr.alloc(4, device).copy_linear_from_host_async(kept[-1], kept[0])
    print({"cupy", "numba", "matplotlib"} & sys.modules.keys())
    """
    result = python(code)
    assert result.stdout + result.stderr == "set()\n"
