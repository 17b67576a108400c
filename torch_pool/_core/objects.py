"""The only way in which the package searches Python's objects.

What `gc.get_objects()` and `gc.get_referents()` return may hold a tuple that another thread is
still building, and that thread then fails. csrc/python/object_search.cpp never hands one out.
"""

from typing import Any

from torch_pool._loader.extension import native


def instances_of(*classes: type) -> list[Any]:
    """All that exist, except those that `gc.freeze()` has set aside. Some may be half built."""
    return native().instances_of(list(classes))


def referents_of(item: object) -> list[object]:
    """What it refers to that may refer to more. A tuple that only it has is given as its items."""
    return native().referents_of(item)
