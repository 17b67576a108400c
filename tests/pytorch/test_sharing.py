"""The names in the pickles of shared tensors."""

import pytest
from support import PRETEND_GPU, needs_cuda_build, python

pytestmark = pytest.mark.each_release


@needs_cuda_build
def test_enabling_leaves_pickling_to_pytorch():
    code = """
from multiprocessing.reduction import ForkingPickler
before = dict(ForkingPickler._extra_reducers)
torch_pool.enable()
print(torch.Tensor in before, ForkingPickler._extra_reducers == before)
"""
    assert python(PRETEND_GPU + code).stdout == "True True\n"
