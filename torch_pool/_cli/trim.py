"""`torch-pool trim PID`: ask a cooperating process for its idle memory."""

import argparse
import time

from torch_pool._cli.cards import Card, read_cards
from torch_pool._core.sizes import format_size

_PATIENCE_SECONDS = 10  # The process first waits for the work that it has queued.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pid", type=int, metavar="PID", help="as `torch-pool top` lists it")


def run(arguments: argparse.Namespace) -> int:
    pid = arguments.pid
    cards = _cards_of(pid)
    if not cards:
        raise ValueError(f"{pid} is not among the processes that `torch-pool top` lists")
    asked = {card.bell: card for card in cards if card.cooperates}
    if not asked:
        raise ValueError(f"process {pid} does not have cooperate=on")
    start = time.monotonic()
    for card in asked.values():
        card.ask_to_trim()
    while cards := [card for card in _cards_of(pid) if card.bell in asked]:
        if all(card.trim_began >= start for card in cards):
            released = format_size(sum(card.trimmed for card in cards))
            held = format_size(sum(card.held for card in cards))
            print(f"Process {pid} gave back {released}, and still holds {held}.")
            return 0
        if time.monotonic() - start > _PATIENCE_SECONDS or not all(c.answers for c in cards):
            raise RuntimeError(f"process {pid} did not answer; it is stopped, or its GPU is busy")
        time.sleep(0.01)
    print(f"Process {pid} has ended.")
    return 0


def _cards_of(pid: int) -> list[Card]:
    return [card for card in read_cards() if card.pid == pid]
