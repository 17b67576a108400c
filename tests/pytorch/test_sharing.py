"""The names in the pickles of shared tensors."""

import pickle

import pytest
from support import PRETEND_GPU, needs_cuda_build, python
from torch.multiprocessing import reductions

from torch_pool._core import enabled

RELEASED_PICKLE = b"ctorch_pool._sharing\n_rebuild\n(I1\nI2\ntR."


@needs_cuda_build
def test_enabling_leaves_pickling_to_pytorch():
    code = """
from multiprocessing.reduction import ForkingPickler
before = dict(ForkingPickler._extra_reducers)
torch_pool.enable()
print(torch.Tensor in before, ForkingPickler._extra_reducers == before)
"""
    assert python(PRETEND_GPU + code).stdout == "True True\n"


def test_a_pickle_from_the_first_release_still_loads(monkeypatch):
    monkeypatch.setattr(reductions, "rebuild_cuda_tensor", lambda *arguments: arguments)
    with pytest.raises(RuntimeError, match="runs torch_pool, and this one does not"):
        pickle.loads(RELEASED_PICKLE)
    monkeypatch.setattr(enabled, "_enabled", True)
    assert pickle.loads(RELEASED_PICKLE) == (1, 2)
