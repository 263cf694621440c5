"""A step as arrays: one packed row of tokens, and where each one's keys and values live."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .pages import PAGE
from .scheduler import Chunk

Ints = NDArray[np.int64]


class Layout:
    """By token: `ids`, `positions` and cache `slots`. `reads` lists the tokens whose logits are wanted.

    By chunk: its `first` token in the row, its `count`, its `start` in its sequence, and where its sequence's pages
    begin in `table`.
    """

    def __init__(self, chunks: list[Chunk]) -> None:
        ids: list[int] = []
        table: list[int] = []
        numbers: list[int] = []
        for sequence, start, end, reads in chunks:
            numbers += len(ids), end - start, start, len(table), reads
            ids += sequence.tokens[start:end]
            table += sequence.pages
        self.first, self.count, self.start, self.table_at, read_counts = np.array(numbers).reshape(-1, 5).T
        self.ids, self.table = np.array(ids), np.array(table)
        self.positions = ranges(self.start, self.count)
        self.slots = self.slots_of(self.table_at.repeat(self.count), self.positions)
        self.reads = ranges(self.first + self.count - read_counts, read_counts)

    def slots_of(self, table_at: Ints, positions: Ints) -> Ints:
        pages: Ints = self.table[table_at + positions // PAGE]
        return pages * PAGE + positions % PAGE


def ranges(starts: Ints, counts: Ints) -> Ints:
    """Every `range(start, start + count)`, one after another."""
    shifts: Ints = starts - (counts.cumsum() - counts)
    return np.arange(int(counts.sum())) + shifts.repeat(counts)


def to_device(values: Any, device: torch.device, dtype: type = np.int64) -> torch.Tensor:
    """A tensor of the values, without waiting for what the GPU is running."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
