"""Paged attention by Triton kernels, which read a step from one fixed buffer, so that graphs can replay them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from triton.runtime.errors import OutOfResources

from . import kernels
from .attention import Attention, Rule, Shape
from .layout import Ints, Layout, ranges, to_device
from .pages import PAGE


class Launch(NamedTuple):
    keys: int
    warps: int
    stages: int


# The first of each was tuned on an H200. The others are for less shared memory, or for larger heads.
DECODE_LAUNCHES = Launch(128, 4, 3), Launch(64, 4, 2), Launch(32, 4, 2), Launch(16, 4, 1)
PREFILL_LAUNCHES = Launch(32, 4, 2), Launch(16, 4, 1)


def tile(size: int) -> int:
    """The least size of a Triton block that holds this many."""
    return max(16, 1 << (size - 1).bit_length())


class StepBuffer:
    """A step on the device, padded with zeros: token 0 at position 0, written to page 0, and items of no tokens."""

    def __init__(self, shape: Shape, tokens: int, chunks: int, pages: int, device: torch.device) -> None:
        self.shape = shape
        self.group = shape.heads // shape.kv_heads
        self.max_chunks = chunks
        self.prefill_rows = max(64, tile(self.group))
        self.launches = {"decode": list(DECODE_LAUNCHES), "prefill": list(PREFILL_LAUNCHES)}
        sizes = {"ids": tokens, "positions": tokens, "slots": tokens, "reads": chunks}
        sizes |= {name: 4 * self.items(name, tokens) for name in self.launches} | {"table": pages}
        self._starts = dict(zip(sizes, np.cumsum([0, *sizes.values()]).tolist(), strict=False))
        self._buffer = torch.zeros(sum(sizes.values()), dtype=torch.int32, device=device)
        self.fields = dict(zip(sizes, self._buffer.split(list(sizes.values())), strict=True))

    def items(self, kind: str, tokens: int) -> int:
        """The most items that a step of this many tokens can have."""
        chunks = min(tokens, self.max_chunks)
        return chunks if kind == "decode" else chunks + tokens // (self.prefill_rows // self.group)

    def write(self, layout: Layout) -> None:
        chunks = np.stack([layout.first, layout.count, layout.start, layout.table_at], axis=1)
        fields = {name: getattr(layout, name) for name in ("ids", "positions", "slots", "reads", "table")}
        fields |= {"decode": chunks[layout.count == 1], "prefill": self._pieces(chunks[layout.count > 1])}
        host = np.zeros(self._starts["table"] + len(layout.table), np.int32)
        for name, values in fields.items():
            host[self._starts[name] :][: values.size] = values.ravel()
        self._buffer[: len(host)] = to_device(host, self._buffer.device, np.int32)

    def clear(self) -> None:
        self._buffer.zero_()

    def _pieces(self, chunks: Ints) -> Ints:
        """Cut chunks into items whose tokens and heads fill the rows of one program."""
        size = self.prefill_rows // self.group
        pieces = -(-chunks[:, 1] // size)
        skipped = ranges(np.zeros_like(pieces), pieces) * size
        items: Ints = chunks.repeat(pieces, axis=0) + skipped[:, None] * np.array([1, -1, 1, 0])
        items[:, 1] = np.minimum(items[:, 1], size)
        return items


class KernelAttention(Attention):
    def __init__(self, cache: torch.Tensor, step: StepBuffer) -> None:
        super().__init__(cache)
        self._step = step

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, rule: Rule
    ) -> torch.Tensor:
        step, shape, tokens = self._step, self._step.shape, len(q)
        q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q.to(v.dtype), k, v))
        sizes = {"KV_HEADS": shape.kv_heads, "DIM": shape.dim, "WIDTH": tile(shape.dim)}
        store = kernels.store[tokens, shape.kv_heads]
        store(k, v, keys, values, step.fields["slots"], *k.stride()[:2], *v.stride()[:2], **sizes)
        out = q.new_zeros(q.shape)  # padding must stay finite: a mixture of experts routes by it
        for kind, rows in ("decode", tile(step.group)), ("prefill", step.prefill_rows):
            _launch(
                kernels.attend[step.items(kind, tokens), shape.kv_heads],
                step.launches[kind],
                *(q, keys, values, out, step.fields[kind], step.fields["table"], *q.stride()[:2], rule.scale),
                WINDOW=rule.window or 0,
                SOFTCAP=rule.softcap or 0,
                GROUP=step.group,
                ROWS=rows,
                PAGE=PAGE,
                **sizes,
            )
        return out


def _launch(kernel: Any, launches: list[Launch], *arguments: Any, **constants: Any) -> None:
    """Run the first launch that the GPU has room for, and forget those before it."""
    while True:
        keys, warps, stages = launches[0]
        try:
            kernel(*arguments, **constants, COLS=keys, num_warps=warps, num_stages=stages)
            return
        except OutOfResources:
            if len(launches) == 1:
                raise
            del launches[0]
