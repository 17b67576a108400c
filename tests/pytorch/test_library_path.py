import pytest
import torch
from support import needs_cuda_build

import torch_pool

pytestmark = pytest.mark.each_release


@needs_cuda_build
def test_pytorch_finds_both_functions():
    path = torch_pool.library_path()
    plugged = torch.cuda.memory.CUDAPluggableAllocator(path, "torch_pool_malloc", "torch_pool_free")
    assert plugged.allocator() is not None


def test_a_build_without_cuda_is_named(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(RuntimeError, match="built without CUDA"):
        torch_pool.library_path()
