"""The keeper: a small process that hands out the pages of the tensors that its parent has sent.

A page travels as a file descriptor, which only a running process can pass on. The sender may be
stopped when a receiver wants one, so it leaves them here. The keeper also recalls the pages that
the sender releases, and knows which tensors are still open. It never waits for anybody, and it
exits when the sender does.

This file runs as a script with nothing but the standard library. Its standard input is the socket
to listen on. `csrc/share/messages.h` describes the messages.
"""

from __future__ import annotations

import contextlib
import os
import resource
import select
import socket
import struct
import sys
import time
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable

KEEP, DROP, IS_RECALLING, WHICH_ARE_DONE, FETCH, HELLO, HOLD, OPEN, CLOSE, LET_GO = range(10)

_MOST_WORDS = 4096
_MOST_DESCRIPTORS = 128
_SECONDS_TO_LET_GO = 2
# A block whose opening is forgotten counts as still in use.
_MOST_BLOCKS = 1 << 16


def command() -> list[str]:
    """How to start a keeper. In a program that embeds Python, `sys.executable` is that program."""
    is_python = os.path.basename(sys.executable or "").startswith("python")
    return [sys.executable if is_python else "python3", "-S", __file__]


class _Peer:
    """One connection, and what the keeper knows of the process behind it."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection = connection
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.user = struct.unpack("iII", credentials)[1]
        self.pid = 0  # It says so itself, because some sandboxes get this credential wrong.
        self.pages: set[int] = set()
        self.views: Counter[int] = Counter()
        self._to_recall: list[int] = []
        self._asked_at: float | None = None

    def send(self, words: Iterable[int], descriptors: Iterable[int] = ()) -> None:
        """There is always room, because each message is read before the next is asked for."""
        numbers = array("i", descriptors)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers)] if numbers else []
        try:
            self.connection.sendmsg([array("Q", words)], rights)
        except OSError:
            with contextlib.suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)

    def recall(self, names: Iterable[int]) -> None:
        held = self.pages.intersection(names)
        self.pages -= held
        self._to_recall += held
        if self._asked_at is None:
            self.ask_for_more()

    def ask_for_more(self) -> None:
        names, self._to_recall = self._to_recall[:_MOST_WORDS], self._to_recall[_MOST_WORDS:]
        self._asked_at = time.monotonic() if names else None
        if names:
            self.send(names)

    def is_letting_go(self) -> bool:
        """Whether it owes pages, and is worth waiting for."""
        if self._asked_at is None or time.monotonic() > self._asked_at + _SECONDS_TO_LET_GO:
            return False
        try:
            with open(f"/proc/{self.pid}/stat", "rb") as file:
                return file.read().rpartition(b")")[2].split()[0] not in (b"T", b"t")
        except (OSError, IndexError):  # It is in another container, or has just exited.
            return True


class _Keeper:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._sender = _Peer(listener.accept()[0])
        self._receivers: dict[int, _Peer] = {}
        self._descriptors: dict[int, int] = {}
        self._opened: OrderedDict[int, tuple[int, int]] = OrderedDict()
        self._poll = select.poll()
        listener.setblocking(False)
        self._poll.register(listener, select.POLLIN)
        self._poll.register(self._sender.connection, select.POLLIN)

    def serve(self) -> None:
        while True:
            for number, _ in self._poll.poll():
                if number in self._receivers:
                    self._hear_receiver(number)
                elif number == self._listener.fileno():
                    self._accept()
                elif number == self._sender.connection.fileno() and not self._hear_sender():
                    return

    def _accept(self) -> None:
        while True:
            try:
                peer = _Peer(self._listener.accept()[0])
            except BlockingIOError:
                return
            if peer.user == os.geteuid():
                self._receivers[peer.connection.fileno()] = peer
                self._poll.register(peer.connection, select.POLLIN)

    def _hear_sender(self) -> bool:
        """False once it has exited."""
        try:
            message, descriptors, _, _ = socket.recv_fds(
                self._sender.connection, 8 * _MOST_WORDS, _MOST_DESCRIPTORS
            )
        except ConnectionError:
            return False
        if not message:
            return False
        kind, *words = array("Q", message)
        if kind == KEEP:
            self._sender.send([self._keep(words, descriptors)])
        elif kind == DROP:
            self._drop(words)
        elif kind == IS_RECALLING:
            self._sender.send([any(each.is_letting_go() for each in self._receivers.values())])
        elif kind == WHICH_ARE_DONE:
            self._sender.send(self._which_are_done(words))
        return True

    def _keep(self, names: list[int], descriptors: list[int]) -> bool:
        """Some descriptors stay free, for this call and for the receivers' connections."""
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 2 * _MOST_DESCRIPTORS
        if len(descriptors) < len(names) or len(self._descriptors) + len(names) > most:
            for each in descriptors:
                os.close(each)
            return False
        self._descriptors.update((name, descriptors[at]) for at, name in enumerate(names))
        return True

    def _drop(self, names: list[int]) -> None:
        for receiver in self._receivers.values():
            receiver.recall(names)
        for name in [name for name in names if name in self._descriptors]:
            os.close(self._descriptors.pop(name))

    def _which_are_done(self, words: list[int]) -> list[bool]:
        self._accept()
        for number in list(self._receivers):
            self._hear_receiver(number)
        in_use = {serial for each in self._receivers.values() for serial in each.views}
        done = []
        for at in range(0, len(words), 3):
            block, serial, sent_at = words[at : at + 3]
            opened_serial, opened_at = self._opened.get(block, (0, 0))
            done.append(opened_serial == serial and opened_at >= sent_at and serial not in in_use)
        return done

    def _hear_receiver(self, number: int) -> None:
        """Reads all that it has sent."""
        receiver = self._receivers[number]
        try:
            while message := receiver.connection.recv(8 * _MOST_WORDS):
                kind, *words = array("Q", message)
                self._follow(receiver, kind, words)
        except BlockingIOError:
            return
        except ConnectionResetError:  # This is reported once, ahead of its last messages.
            return self._hear_receiver(number)
        self._poll.unregister(number)
        self._receivers.pop(number).connection.close()

    def _follow(self, receiver: _Peer, kind: int, words: list[int]) -> None:
        if kind == OPEN:
            block, serial, when = words
            receiver.views[serial] += 1
            self._opened[block] = max(self._opened.pop(block, (0, 0)), (serial, when))
            if len(self._opened) > _MOST_BLOCKS:
                self._opened.popitem(last=False)
        elif kind == CLOSE:
            receiver.views[words[0]] -= 1
            if receiver.views[words[0]] == 0:
                del receiver.views[words[0]]
        elif kind == FETCH:
            has_all = all(name in self._descriptors for name in words)
            receiver.send([has_all], [self._descriptors[name] for name in words if has_all])
        elif kind == HELLO:
            receiver.pid = words[0]
        elif kind == HOLD:
            receiver.pages.update(words)
            receiver.recall(name for name in words if name not in self._descriptors)
        elif kind == LET_GO:
            receiver.ask_for_more()


def _main() -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for name in os.listdir("/proc/self/fd"):
        if int(name) > 2:
            with contextlib.suppress(OSError):
                os.close(int(name))
    # Neither the job's `wait()` nor its terminal's signals should concern this process.
    os.setsid()
    if os.fork() != 0:
        os._exit(0)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    listener = socket.socket(fileno=0)
    path = listener.getsockname()
    os.chdir(os.path.dirname(path))  # The job's folder may be on a disk that is to be unmounted.
    try:
        _Keeper(listener).serve()
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)
            os.rmdir(os.path.dirname(path))


if __name__ == "__main__":
    _main()
