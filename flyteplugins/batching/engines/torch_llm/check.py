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
    """The stock model's logits for two short random sequences."""

    def __init__(self, model: Any) -> None:
        rng, vocab_size = random.Random(0), model.get_input_embeddings().weight.shape[0]
        self._sequences = [Sequence([rng.randrange(vocab_size // 2) for _ in range(n)], []) for n in (36, 19)]
        self._dtype = model.dtype
        self._logits = []
        for sequence, pages in zip(self._sequences, _PAGES, strict=True):
            sequence.pages = pages
            ids = torch.tensor([sequence.tokens], device=model.device)
            self._logits.append(model(input_ids=ids, use_cache=False).logits[0])

    def check(self, decoder: Decoder) -> None:
        ours: list[torch.Tensor] = []
        stock: list[torch.Tensor] = []
        for step in _STEPS:
            chunks = [Chunk(self._sequences[which], start, end, min(_READS, end - start)) for which, start, end in step]
            ours.append(decoder.logits(Layout(chunks)).clone())
            stock += [self._logits[which][max(start, end - _READS) : end] for which, start, end in step]
        if not agree(torch.cat(ours), torch.cat(stock), self._dtype):
            raise UnpageableError("its logits differ from the stock model's")


def agree(ours: torch.Tensor, stock: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether logits differ by no more than rounding in this dtype explains, for how widely they are spread."""
    ours, stock = ours.float(), stock.float()
    spread = (stock - stock.mean(-1, keepdim=True)).norm()
    return ours.shape == stock.shape and bool((ours - stock).norm() <= (1e-3 if dtype.itemsize > 2 else 0.15) * spread)
