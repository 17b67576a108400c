"""Notices writes to a storage that has been copied, also those made through `.data`.

A tensor's count of changes misses those. So the storage gets PyTorch's copy-on-write mark, which
comes off whenever a pointer that allows writing is taken. Taking one is called a *touch* here.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

from torch_pool._loader.extension import native
from torch_pool._offloading.bus import Storage


class _Mark:
    """A storage has only one, so all its watches share it."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._touches = storage, 0

    def __del__(self) -> None:
        self._storage.data_ptr()  # Takes the mark off.

    def put_on(self) -> bool:
        """Returns whether it was there already."""
        return native().mark_storage(self._storage._cdata)

    def touches(self) -> int:
        """It is higher than at the last call if there has been one since."""
        self._touches += not self.put_on()
        return self._touches


_marks: weakref.WeakValueDictionary[int, _Mark] = weakref.WeakValueDictionary()


class Watch:
    """It keeps its storage alive."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._mark = _marks[storage._cdata] = _marks.get(storage._cdata) or _Mark(storage)
        self._touches = self._mark.touches()

    def is_touched(self) -> bool:
        """Since it was made."""
        return self._mark.touches() != self._touches

    @contextlib.contextmanager
    def looking_away(self) -> Iterator[None]:
        self._mark.touches()
        yield
        self._mark.put_on()
