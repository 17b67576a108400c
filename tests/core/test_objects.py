"""Searching Python's objects harms no other thread, wherever that thread gets its turn."""

import contextlib
import gc
import queue
import sys
import threading

import pytest
import torch
from support import needs_cuda_build

import torch_pool
from torch_pool._core.objects import instances_of, referents_of
from torch_pool._pytorch.install import _adopt_storages

pytestmark = pytest.mark.each_release


@contextlib.contextmanager
def at_each_chance(action):
    """Call it where another thread could run: after calls into C, and in each collection."""
    me, counts, acting = threading.get_ident(), {}, threading.Lock()

    def act():
        if threading.get_ident() == me and acting.acquire(blocking=False):
            action()
            acting.release()

    def after_call(frame, event, function):
        if event == "c_return":
            # For the sake of time, a function that is called often counts only now and then.
            count = counts[function.__name__] = counts.get(function.__name__, 0) + 1
            if count < 10 or count % 1000 == 0:
                act()

    def in_collection(phase, details):
        act()

    gc.callbacks.append(in_collection)
    sys.setprofile(after_call)
    try:
        yield
    finally:
        sys.setprofile(None)
        gc.callbacks.remove(in_collection)


class TupleBuilder(threading.Thread):
    """It always stands in the middle of a tuple, as a prefetcher does while it copies a batch."""

    def __init__(self):
        super().__init__()
        self.errors, self.finished = [], 0
        self._orders, self._waiting = queue.SimpleQueue(), queue.SimpleQueue()
        self._goes_on = True

    def __enter__(self):
        self.start()
        self._waiting.get()
        return self

    def __exit__(self, *error):
        self._orders.put(False)
        self.join()

    def finish_one(self):
        self._orders.put(True)
        self._waiting.get()

    def run(self):
        while self._goes_on:
            try:
                tuple(self._items())
                self.finished += 1
            except SystemError as error:
                self.errors.append(error)

    def _items(self):
        yield []
        self._waiting.put(None)
        self._goes_on = self._orders.get()


def explain():
    torch_pool.explain("cpu")


@pytest.mark.parametrize("search", [explain, pytest.param(_adopt_storages, marks=needs_cuda_build)])
def test_another_thread_finishes_its_tuples(search):
    _tensor = torch.ones(1)
    with TupleBuilder() as builder, at_each_chance(builder.finish_one):
        search()
    assert builder.errors == []
    assert builder.finished > 2


def test_a_tuple_with_one_owner_gets_no_second_reference():
    owner, counts = [(torch.ones(1 << 18), [])], set()
    with at_each_chance(lambda: counts.add(sys.getrefcount(owner[0]))):
        answer = torch_pool.explain("cpu")
    assert len(counts) == 1
    assert any(each.name.startswith("`owner`") for each in answer.owners)


def test_tuples_are_opened_to_any_depth_unless_they_are_shared():
    end = []
    shared, chain = (end,), [(end,)]
    for _ in range(100_000):
        chain[0] = (chain[0],)
    assert referents_of(chain) == [end]
    assert referents_of([shared, 1, "text"]) == [shared]
    assert referents_of(1) == []


def test_instances_are_found_by_their_real_class():
    class Kind:
        pass

    class Derived(Kind):
        pass

    class Pretender:
        __class__ = Kind

    made = [Kind(), Derived(), Pretender()]
    assert set(map(id, instances_of(Kind))) == set(map(id, made[:2]))
