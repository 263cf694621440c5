"""The check at load that our way of running a model gives the stock model's logits."""

import random
from typing import Any

import torch

from .attention import UnpageableError
from .decoder import Decoder, Limits
from .layout import Layout
from .scheduler import Chunk, Sequence

CHECK_LIMITS = Limits(tokens=64, rows=16, length=48)
CHECK_PAGES = 6

# Two sequences packed together, as (sequence, start, end): whole and resumed chunks, and single tokens.
_STEPS = [(0, 0, 21), (1, 0, 17)], [(1, 17, 18), (0, 21, 35)], [(0, 35, 36), (1, 18, 19)]
_PAGES = [5, 2, 3], [4, 1]
_READS = 4


class Reference:
    """The stock model's logits for two short random sequences, and how far rounding alone moves them."""

    def __init__(self, model: Any) -> None:
        rng, embeddings = random.Random(0), model.get_input_embeddings()
        self._sequences = [Sequence(rng.choices(range(len(embeddings.weight) // 2), k=n), []) for n in (36, 19)]
        for sequence, pages in zip(self._sequences, _PAGES, strict=True):
            sequence.pages = pages
        self._logits = self._stock_logits(model)
        # In 16 bits that ranges from 1% to over 10% with the model, so no one tolerance would do.
        with embeddings.register_forward_hook(lambda _, inputs, out: _nudged(out)):
            rounding = distance(self._stock_logits(model), self._logits)
        self._tolerance = min(max(4 * rounding, 1e-3), 0.5)

    def check(self, decoder: Decoder) -> None:
        logits = []
        for step in _STEPS:
            chunks = [Chunk(self._sequences[which], start, end, min(_READS, end - start)) for which, start, end in step]
            logits.append(decoder.logits(Layout(chunks)).clone())
        if not distance(torch.cat(logits), self._logits) <= self._tolerance:
            raise UnpageableError("its logits differ from the stock model's")

    def _stock_logits(self, model: Any) -> torch.Tensor:
        prompts = (torch.tensor([sequence.tokens], device=model.device) for sequence in self._sequences)
        logits = [model(input_ids=ids, use_cache=False).logits[0] for ids in prompts]
        return torch.cat([logits[which][max(start, end - _READS) : end] for s in _STEPS for which, start, end in s])


def distance(ours: torch.Tensor, stock: torch.Tensor) -> float:
    """How much logits differ, as a share of how widely they are spread."""
    ours, stock = ours.float(), stock.float()
    return float((ours - stock).norm() / (stock - stock.mean(-1, keepdim=True)).norm().clamp(min=1e-20))


def _nudged(x: torch.Tensor) -> torch.Tensor:
    """Every other element, changed in its last bit."""
    return x + x * torch.finfo(x.dtype).eps * (torch.arange(x.shape[-1], device=x.device) % 2).to(x.dtype)
