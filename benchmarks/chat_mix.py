"""The workload of the generation benchmarks."""

import math
import random

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_REQUESTS = 48
CPU_SLOTS = 32


def chat_mix(n, *, gpu=False, seed=0):
    """`n` pairs of (prompt's token ids, output length), to be run with end tokens ignored.

    Lengths are log-normal, with medians of 200 in and 100 out, and a quarter of that for a CPU. Prompts are random,
    so they share no prefix.
    """
    rng, shrink = random.Random(seed), 1 if gpu else 4

    def length(median, low, high):
        return int(min(max(rng.lognormvariate(math.log(median), 0.8), low), high)) // shrink

    return [([rng.randrange(1000, 30000) for _ in range(length(200, 16, 1024))], length(100, 8, 512)) for _ in range(n)]


def reworded(requests, seed):
    """The same lengths with other tokens, so that a second run finds nothing in a prefix cache."""
    rng = random.Random(f"reworded {seed}")
    return [([rng.randrange(1000, 30000) for _ in prompt], wanted) for prompt, wanted in requests]


def warm_up_mix(*, gpu=False):
    return [(prompt, 4) for prompt, _ in chat_mix(4, gpu=gpu, seed=1)]


def output_tokens(requests):
    return sum(wanted for _, wanted in requests)
