"""Whom a view tells of the streams that use it. tests/gpu/by_hand/test_views.py has real races."""

import sys
import types
import weakref
from unittest import mock

import pytest
import torch
from memory_cases import used

import torch_pool
from torch_pool._by_hand import stream_use
from torch_pool._by_hand.stream_use import StreamUse

CURRENT, FOREIGN = 100, 200

pytestmark = pytest.mark.each_release


@pytest.fixture
def device(pretend_gpu, monkeypatch):
    monkeypatch.setattr(pretend_gpu, "current_stream", lambda: CURRENT)
    monkeypatch.setattr(stream_use, "_torch_stream", lambda handle, device: handle)
    return pretend_gpu


def streams_of(method):
    return {call.args[0] for call in method.call_args_list}


def test_a_borrowed_tensor_hears_of_the_stream(device):
    tensor = torch.ones(1)
    tensor.record_stream = mock.Mock()
    StreamUse(mock.Mock(), device, tensor).add_current_stream()
    assert streams_of(tensor.record_stream) == {CURRENT}


def test_borrowing_from_a_view_reaches_the_first_owner(device):
    first, view = StreamUse(mock.Mock(), device), torch.ones(4)
    first.attach_to(view)
    StreamUse(mock.Mock(), device, view[1:].detach()).add_current_stream()
    assert streams_of(first.core.use_on) == {CURRENT}


@pytest.mark.parametrize(
    ("handle", "noted", "kept_for"),
    [
        (None, {0}, set()),
        (1, {0}, set()),
        (-1, {0, CURRENT}, set()),
        (FOREIGN, {FOREIGN}, set()),
    ],
)
def test_the_stream_that_dlpack_names(device, handle, noted, kept_for):
    core = mock.Mock()
    use = StreamUse(core, device)
    use.add_dlpack_stream(handle)
    core.keep_for.assert_not_called()
    del use
    assert (streams_of(core.use_on), streams_of(core.keep_for)) == (noted, kept_for)


def test_cupys_stream_lives_until_it_has_been_looked_at(device, monkeypatch):
    class Stream:
        ptr = FOREIGN

    current = [Stream()]
    stream, alive = weakref.ref(current[0]), []
    cuda = types.SimpleNamespace(get_current_stream=lambda ordinal: current.pop())
    monkeypatch.setitem(sys.modules, "cupy.cuda", cuda)
    core = mock.Mock(keep_for=lambda handle: alive.append(stream() is not None))
    StreamUse(core, device).add_likely_streams()
    assert (alive, stream()) == ([True], None)


def test_memory_that_was_kept_for_a_stream_comes_back(device):
    pointer = torch_pool.DevicePtr.alloc("2MiB", 0)
    assert pointer.__cuda_array_interface__["data"] == (pointer.ptr, False)
    pointer._exported.add_dlpack_stream(FOREIGN)
    del pointer
    torch_pool.guard(0).empty_cache()
    assert used(0) == 0
