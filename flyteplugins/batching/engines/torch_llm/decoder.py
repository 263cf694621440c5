"""A model with a paged KV cache: a step goes in, and logits come out."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .attention import Attention, Shape
from .layout import Layout, to_device
from .pages import PAGE, pages_for
from .torch_attention import TorchAttention


@dataclass(frozen=True)
class Limits:
    """The most that a step can hold. `rows` bounds both its sequences and the logits that it reads."""

    tokens: int
    rows: int
    length: int


def uses_kernels(device: torch.device) -> bool:
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


def cache_dtype(model: Any) -> torch.dtype:
    return model.dtype if uses_kernels(model.device) else torch.float32


def page_bytes(model: Any, shape: Shape) -> int:
    return shape.layers * 2 * PAGE * shape.kv_heads * shape.dim * cache_dtype(model).itemsize


def new_decoder(model: Any, shape: Shape, limits: Limits, pages: int) -> "Decoder":
    return (KernelDecoder if uses_kernels(model.device) else Decoder)(model, shape, limits, pages)


class Decoder:
    """Runs each step at its own size, with attention in plain torch."""

    def __init__(self, model: Any, shape: Shape, limits: Limits, pages: int) -> None:
        self.model = model
        self.device: torch.device = model.device
        self.shape = shape
        self.limits = limits
        self.pages = pages
        size = shape.layers, 2, (pages + 1) * PAGE, shape.kv_heads, shape.dim
        self._cache = torch.empty(size, dtype=cache_dtype(model), device=self.device)

    def logits(self, layout: Layout, previous: torch.Tensor | None = None, adapted: Any = None) -> torch.Tensor:
        """A row for each of the layout's reads, good until the next call. `adapted` runs in the model's place.

        An id of `-1 - i` stands for `previous[i]`: a token that the last step chose and the host has not yet seen.
        """
        ids, positions, reads = (to_device(x, self.device) for x in (layout.ids, layout.positions, layout.reads))
        attention = TorchAttention(self._cache, self.shape, layout)
        # Not every matrix product takes an empty input.
        logits = _forward(
            adapted or self.model, _filled(ids, previous), positions, reads if len(reads) else 1, attention
        )
        return logits[: len(reads)]


class KernelDecoder(Decoder):
    """Attends by Triton kernels. A step of the base model is padded to the next size that has a graph."""

    def __init__(self, model: Any, shape: Shape, limits: Limits, pages: int) -> None:
        from .kernel_attention import StepBuffer

        super().__init__(model, shape, limits, pages)
        table = limits.rows * min(pages, pages_for(limits.length))
        self.step = StepBuffer(shape, limits.tokens, limits.rows, table, self.device)
        self.graphs: dict[int, Callable[[], torch.Tensor]] = {}
        """By rising size, functions that replay `forward` and return its logits."""

    def logits(self, layout: Layout, previous: torch.Tensor | None = None, adapted: Any = None) -> torch.Tensor:
        self.step.write(layout)
        ids = self.step.fields["ids"]
        ids.copy_(_filled(ids, previous))
        if self.graphs and adapted is None:
            logits = next(replay for size, replay in self.graphs.items() if size >= len(layout.ids))()
        else:
            logits = self.forward(adapted or self.model, len(layout.ids))
        return logits[: len(layout.reads)]

    def forward(self, model: Any, tokens: int) -> torch.Tensor:
        """Run the first tokens of the step buffer. Nothing here depends on what the buffer holds."""
        from .kernel_attention import KernelAttention

        ids, positions, reads = (self.step.fields[name][:tokens].long() for name in ("ids", "positions", "reads"))
        return _forward(model, ids, positions, reads, KernelAttention(self._cache, self.step))


def _filled(ids: torch.Tensor, previous: torch.Tensor | None) -> torch.Tensor:
    if previous is None or not len(previous):
        return ids
    return torch.where(ids < 0, previous[(-1 - ids).clamp(min=0)], ids)


def _forward(
    model: Any, ids: torch.Tensor, positions: torch.Tensor, reads: torch.Tensor | int, attention: Attention
) -> torch.Tensor:
    out = model(
        input_ids=ids[None],
        position_ids=positions[None],
        logits_to_keep=reads,
        use_cache=False,
        paged_attention=attention,
    )
    logits: torch.Tensor = out.logits[0]
    return logits
