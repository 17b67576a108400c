"""Recurrent networks."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks.programs.program import Setup, Step, adamw, sgd, training


def lstm_cells(setup: Setup) -> Step:
    """A loop in Python makes hundreds of small activations, then the optimizer a few large ones."""
    words, batch, length = setup.size(200_000, 100), setup.size(128), setup.size(120, 4)
    embedding, cell, head = nn.Embedding(words, 512), nn.LSTMCell(512, 512), nn.Linear(512, 5)

    def loss() -> torch.Tensor:
        state = (setup.floats(batch, 512), setup.floats(batch, 512))
        for inputs in embedding(setup.integers(words, length, batch)).unbind():
            state = cell(inputs, state)
        return cross_entropy(head(state[0]), setup.integers(5, batch))

    return training(loss, adamw(nn.ModuleList([embedding, cell, head]).parameters()))


def lstm_language_model(setup: Setup) -> Step:
    """cuDNN's LSTM, which carries its state from one batch to the next."""
    words, batch, length = setup.size(33_000, 100), setup.size(80), setup.size(70, 4)
    embedding, head = nn.Embedding(words, 1024), nn.Linear(1024, words)
    lstm = nn.LSTM(1024, 1024, num_layers=2)
    state = [setup.floats(2, batch, 1024) for _ in range(2)]

    def loss() -> torch.Tensor:
        tokens = setup.integers(words, length, batch)
        outputs, last = lstm(embedding(tokens), tuple(state))
        state[:] = [each.detach() for each in last]
        return cross_entropy(head(outputs).flatten(0, 1), tokens.flatten())

    return training(loss, sgd(nn.ModuleList([embedding, lstm, head]).parameters()))


def gru_packed(setup: Setup) -> Step:
    """A tagger on packed sentences of varying length."""
    words, batch = setup.size(100_000, 100), setup.size(256)
    embedding, head = nn.Embedding(words, 300), nn.Linear(1024, 50)
    gru = nn.GRU(300, 512, num_layers=2, bidirectional=True)

    def loss() -> torch.Tensor:
        lengths = [setup.length(30) for _ in range(batch)]
        padded = embedding(setup.integers(words, max(lengths), batch))
        packed = nn.utils.rnn.pack_padded_sequence(padded, lengths, enforce_sorted=False)
        scores = head(gru(packed)[0].data)
        return cross_entropy(scores, setup.integers(50, len(scores)))

    return training(loss, adamw(nn.ModuleList([embedding, gru, head]).parameters()))
