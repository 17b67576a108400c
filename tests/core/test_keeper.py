"""The keeper as a real process. Pipes stand in for pages, and this process for all the others."""

import os
import re
import resource
import select
import signal
import socket
import subprocess
from array import array

import pytest
from support import ROOT

from torch_pool._core import keeper
from torch_pool._core.keeper import (
    CLOSE,
    DROP,
    FETCH,
    HELLO,
    HOLD,
    IS_RECALLING,
    KEEP,
    LET_GO,
    OPEN,
    WHICH_ARE_DONE,
)

MOST_FILES = 512


class Line:
    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(60)
        self.socket.connect(path)

    def say(self, *words, descriptors=()):
        message = array("Q", words)
        if descriptors:
            socket.send_fds(self.socket, [message], descriptors)
        else:
            self.socket.send(message)

    def hear(self):
        return list(array("Q", self.socket.recv(1 << 16)))

    def ask(self, *words, descriptors=()):
        self.say(*words, descriptors=descriptors)
        return self.hear()

    def keep(self, name):
        """Returns a pipe that ends once the keeper has closed the page."""
        reading, writing = os.pipe()
        assert self.ask(KEEP, name, descriptors=[writing]) == [1]
        os.close(writing)
        return open(reading, "rb")


@pytest.fixture
def path(shared_folder):
    (shared_folder / "keeper").mkdir()
    return str(shared_folder / "keeper/socket")


@pytest.fixture
def sender(path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(path)
        listener.listen()
        line = Line(path)
        subprocess.run(
            keeper.command(),
            stdin=listener,
            check=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, MOST_FILES)),
        )
    with line.socket:
        yield line


@pytest.fixture
def other_process():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process.pid
        process.kill()


def holder(path, pid, name):
    receiver = Line(path)
    receiver.say(HELLO, pid)
    receiver.say(HOLD, name)
    assert receiver.ask(FETCH, name) == [1]
    return receiver


def test_both_languages_number_the_messages_alike():
    listed = re.findall(r"^  (\w+),", (ROOT / "csrc/share/messages.h").read_text(), re.M)
    assert [getattr(keeper, name.upper()) for name in listed] == list(range(LET_GO + 1))


def test_a_running_receiver_is_waited_for_and_a_stopped_one_is_not(sender, path, other_process):
    page = sender.keep(1)
    receiver = holder(path, other_process, 1)
    sender.say(DROP, 1)
    assert sender.ask(IS_RECALLING) == [1]
    assert page.read() == b""
    os.kill(other_process, signal.SIGSTOP)
    os.waitpid(other_process, os.WUNTRACED)
    assert sender.ask(IS_RECALLING) == [0]
    assert receiver.hear() == [1]


def test_only_the_receivers_of_a_page_hear_of_it(sender, path, other_process):
    _pages = sender.keep(1), sender.keep(2)
    receiver = holder(path, other_process, 1)
    sender.say(DROP, 2)
    assert sender.ask(IS_RECALLING) == [0]
    assert select.select([receiver.socket], [], [], 0)[0] == []


def test_a_silent_receiver_misses_no_recall(sender, path, other_process):
    receiver, names = Line(path), range(1, 2001)
    for name in names:
        sender.keep(name).close()
        receiver.say(HOLD, name)
        sender.say(DROP, name)
    heard = []
    while len(heard) < len(names):
        heard += receiver.hear()
        receiver.say(LET_GO)
    assert sorted(heard) == list(names)


def test_a_share_is_done_once_it_was_opened_after_its_sending_and_is_closed(sender, path):
    block, serial = 4096, 7
    first, second = Line(path), Line(path)
    assert sender.ask(WHICH_ARE_DONE, block, serial, 10) == [0]
    first.say(OPEN, block, serial, 20), second.say(OPEN, block, serial, 21)
    first.say(CLOSE, serial)
    assert sender.ask(WHICH_ARE_DONE, block, serial, 10) == [0]
    second.socket.close()
    questions = [block, serial, 10, block, serial, 30, block, serial + 1, 10]
    assert sender.ask(WHICH_ARE_DONE, *questions) == [1, 0, 0]


def test_it_refuses_pages_past_the_hard_limit_on_files_and_goes_on(sender, path):
    with open(os.devnull) as file:
        batches = [range(100 * at, 100 * at + 100) for at in range(3)]
        answers = [sender.ask(KEEP, *each, descriptors=[file.fileno()] * 100) for each in batches]
    assert answers == [[1], [1], [0]]
    assert [Line(path).ask(FETCH, name) for name in (199, 200)] == [[1], [0]]


def test_it_leaves_nothing_behind_when_the_sender_goes(sender, path):
    page = sender.keep(1)
    sender.socket.close()
    assert page.read() == b""
    assert not os.path.exists(os.path.dirname(path))
