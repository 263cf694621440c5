"""Choosing tokens on the device, with different options in every row."""

import math

import numpy as np
import torch

from ..llm.options import Options
from .decoder import uses_kernels
from .grammar import Grammar
from .layout import Ints, to_device

# Lehmer's generator, for the few numbers that one token needs.
_MULTIPLIER, _MODULUS = 48_271, 2**31 - 1
# Below this, dividing the logits by a temperature can overflow.
_GREEDY_BELOW = 1e-5


class Sampler:
    """How one output's tokens are chosen. A token depends on the seed and its position, not on what shares its step."""

    def __init__(self, options: Options, seed: int, prompt: list[int], grammar: Grammar | None) -> None:
        self.options = options
        self.seed = seed
        self.grammar = grammar
        self.seen = set(prompt) if options.repetition_penalty != 1 else None
        self.needs_tokens = grammar is not None or self.seen is not None
        """Whether it must be told each token before it can choose the next."""

    def add(self, token: int) -> None:
        if self.seen is not None:
            self.seen.add(token)
        if self.grammar is not None:
            self.grammar.add(token)


def sample(logits: torch.Tensor, samplers: list[Sampler], positions: list[int]) -> torch.Tensor:
    """A token for each row. It may change the logits, and leaves the samplers as they are."""
    if any(sampler.needs_tokens for sampler in samplers):
        logits = logits.float()
        _penalize(logits, samplers)
        _constrain(logits, samplers)
    tokens = logits.argmax(-1)
    if rows := [row for row, sampler in enumerate(samplers) if sampler.options.temperature >= _GREEDY_BELOW]:
        device, options = logits.device, [samplers[row].options for row in rows]
        index = to_device(rows, device)
        temperatures = to_device([option.temperature for option in options], device, np.float32)
        probs = ((logits if len(rows) == len(logits) else logits[index]) / temperatures[:, None]).softmax(-1)
        states = to_device(_states([samplers[row].seed for row in rows], [positions[row] for row in rows]), device)
        tokens[index] = (draw_by_kernel if uses_kernels(device) else draw)(probs, _limits(probs, options), states)
    return tokens


def draw(probs: torch.Tensor, limits: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    """Sample each row among the tokens for which all likelier tokens together stay under the row's limit.

    Sorting a vocabulary is slow. So draw from all tokens and, if the one drawn is outside the limit, draw again
    from those likelier than it: what is left halves each time, and the distribution is exact.
    """
    kept = probs.cumsum(-1)
    targets = (states / _MODULUS).clamp(max=1 - 2**-23)[:, None] * kept[:, -1:]
    tokens = torch.searchsorted(kept, targets, right=True).clamp(max=probs.shape[1] - 1)
    likelier = probs * (probs > probs.gather(1, tokens))
    tokens, again = tokens[:, 0], likelier.sum(-1) >= limits
    if again.any():
        tokens[again] = draw(likelier[again], limits[again], states[again] * _MULTIPLIER % _MODULUS)
    return tokens


def draw_by_kernel(probs: torch.Tensor, limits: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    from . import kernels

    tokens = torch.empty_like(states)
    kernel = kernels.draw[(len(probs),)]
    kernel(probs.contiguous(), limits, states, tokens, probs.shape[1], 4096, _MULTIPLIER, _MODULUS, num_warps=8)
    return tokens


def _limits(probs: torch.Tensor, options: list[Options]) -> torch.Tensor:
    """`top_k` and then `top_p`, as one limit on probability."""
    device = probs.device
    limits = to_device([option.top_p if option.top_p < 1 else 2 for option in options], device, np.float32)
    if rows := [row for row, option in enumerate(options) if 0 < option.top_k < probs.shape[1]]:
        index, ks = to_device(rows, device), [options[row].top_k for row in rows]
        top, last = probs[index].topk(max(ks)).values, to_device(ks, device)[:, None] - 1
        mass, least = top.cumsum(-1).gather(1, last)[:, 0], top.gather(1, last)[:, 0]
        limits[index] = torch.minimum(limits[index] * mass, mass - least / 2)
    return limits.clamp(min=1e-30)  # the likeliest token is always in


def _states(seeds: list[int], positions: list[int]) -> Ints:
    """SplitMix64 of each seed, then of that and the position, as a state for Lehmer's generator."""
    mixed = np.zeros(len(seeds), np.uint64)
    for values in seeds, positions:
        mixed += np.array(values, np.int64).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return (mixed % np.uint64(_MODULUS - 1)).astype(np.int64) + 1


def _penalize(logits: torch.Tensor, samplers: list[Sampler]) -> None:
    seen = [np.fromiter(sampler.seen or (), np.int64) for sampler in samplers]
    rows = np.arange(len(seen)).repeat([len(tokens) for tokens in seen])
    at = to_device(rows, logits.device), to_device(np.concatenate(seen), logits.device)
    penalties = np.array([sampler.options.repetition_penalty for sampler in samplers]).clip(1e-20, 1e20)
    scores, factors = logits[at], to_device(penalties[rows], logits.device, np.float32)
    logits[at] = torch.where(scores < 0, scores * factors, scores / factors)


def _constrain(logits: torch.Tensor, samplers: list[Sampler]) -> None:
    masks = {row: sampler.grammar.allowed for row, sampler in enumerate(samplers) if sampler.grammar is not None}
    if masks:
        index = to_device(list(masks), logits.device)
        packed = to_device(
            np.stack([np.frombuffer(mask, np.uint8) for mask in masks.values()]), logits.device, np.uint8
        )
        bits = packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
        logits[index] = logits[index].masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)
