"""Embeddings from 32 callers, beside `flyte.extras` and sentence-transformers.

On a CPU the model is all-MiniLM-L6-v2. On a GPU it is a BERT-base shape with random weights, and nothing is downloaded.
Texts are paragraphs of Python's help topics, cut at 512 tokens. Tokenizing is timed too.
"""

import argparse
import asyncio
import functools
import importlib.util
import random
import tempfile
import time
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

from benchmarks.table import figure, heading, ratio
from flyteplugins.batching import TorchEmbedder, Worker

CALLERS = 32
PARAGRAPHS = [" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n") if len(part) > 20]
GPU = torch.cuda.is_available()


def corpus(count):
    rng = random.Random(0)
    return [f"{number} {rng.choice(PARAGRAPHS)}" for number in range(count)]


def save_model(folder, random_weights):
    if random_weights:
        tokenizer = transformers.BertTokenizer().train_new_from_iterator(PARAGRAPHS, 30_522, show_progress=False)
        transformers.BertModel(transformers.BertConfig()).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    model = SentenceTransformer(folder if random_weights else "sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    model.max_seq_length = 512
    model.save(f"{folder}/embedder", create_model_card=False)
    return f"{folder}/embedder"


async def from_callers(embed, texts):
    share = -(-len(texts) // CALLERS)
    parts = await asyncio.gather(*(embed(texts[start : start + share]) for start in range(0, len(texts), share)))
    return [vector for part in parts for vector in part]


async def with_flyte_extras(model, texts):
    from flyte.extras import Prompt, TokenBatcher

    async def process(batch):
        return list(await asyncio.to_thread(model.encode, [prompt.text for prompt in batch], batch_size=len(batch)))

    async def embed(part):
        return await asyncio.gather(*[await batcher.submit(Prompt(text)) for text in part])

    async with TokenBatcher(process) as batcher:
        return await from_callers(embed, texts)


def in_arrival_order(model, texts):
    """The batches that `flyte.extras` forms by default, with none of its overhead."""
    batches = [texts[start : start + 256] for start in range(0, len(texts), 256)]
    return [vector for batch in batches for vector in model.encode(batch, batch_size=len(batch))]


def best_rates(ways, texts, rounds, expected):
    """The ways take turns, so that a slow spell of the machine falls on all of them."""
    rates = dict.fromkeys(ways, 0.0)
    for run in ways.values():
        run(texts[: len(texts) // 16])
    for _ in range(rounds):
        for label, run in ways.items():
            began = time.perf_counter()
            vectors = run(texts)
            rates[label] = max(rates[label], len(texts) / (time.perf_counter() - began))
            assert len(vectors) == len(texts)
            np.testing.assert_allclose(vectors[: len(expected)], expected, atol=0.25 if GPU else 1e-4)
    for label, rate in rates.items():
        figure(label, rate, "texts/s")
    return rates.values()


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=50_000 if GPU else 512)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--random-weights", action="store_true", default=GPU)
    options = parser.parse_args(arguments)
    texts, dtype = corpus(options.texts), torch.bfloat16 if GPU else torch.float32
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile a plan for each shape of the peers' batches
    transformers.logging.disable_progress_bar()

    with tempfile.TemporaryDirectory() as scratch:
        folder = save_model(scratch, options.random_weights)
        peer = SentenceTransformer(folder, model_kwargs={"dtype": dtype})
        with Worker(TorchEmbedder(folder, dtype=dtype)) as worker:
            ways = {"Worker(TorchEmbedder)": lambda texts: asyncio.run(from_callers(worker.map, texts))}
            if importlib.util.find_spec("flyte"):
                ways["flyte.extras, in arrival order"] = lambda texts: asyncio.run(with_flyte_extras(peer, texts))
            else:
                ways["arrival order, 256 a batch (flyte is not installed)"] = functools.partial(in_arrival_order, peer)
            for size in (32, 128, 256, 512) if GPU else (8, 16, 32, 64):
                ways[f"sentence-transformers, batch size {size}"] = functools.partial(peer.encode, batch_size=size)

            heading(f"Embedding {len(texts):,} texts from {CALLERS} callers, on {peer.device}")
            ours, arrival, *encode = best_rates(ways, texts, options.rounds, expected=peer.encode(texts[:32]))
            figure("our padding", 100 * worker.stats.padding_waste, "%")
    ratio("against arrival order", ours / arrival, at_least=8)
    ratio("against sentence-transformers at its best batch size", ours / max(encode), at_least=4 if GPU else 1.3)


if __name__ == "__main__":
    main(None)
