"""Many tasks embed a corpus, then a reranker orders the nearest passages. Both models share each pod.

flyte run --local examples/search.py main --query "Why does the sea rise and fall?"
"""

import asyncio

import numpy as np

from flyteplugins.batching import TorchClassifier, TorchEmbedder, Worker, worker_environment, worker_task

embedder = Worker(TorchEmbedder("sentence-transformers/all-MiniLM-L6-v2"), name="embedder")
reranker = Worker(TorchClassifier("cross-encoder/ms-marco-MiniLM-L6-v2"), name="reranker")
env = worker_environment("search", embedder, reranker)

SHARDS = [
    ["Bread rises because yeast gives off carbon dioxide.", "Sea salt is made by evaporating sea water."],
    ["The sea rises and falls in tides because the Moon's gravity pulls on it.", "The Moon has almost no air."],
    ["Leaves fall in autumn to save the tree water.", "Most waves at sea are raised by the wind."],
    ["Prices rise when demand outgrows supply.", "The Pacific is the largest ocean."],
]


@worker_task(env, embedder, retries=2)
async def embed(texts: list[str]) -> list[list[float]]:
    return [vector.tolist() for vector in await embedder.map(texts)]


@worker_task(env, reranker, retries=2)
async def rerank(query: str, passages: list[str]) -> list[str]:
    results = await reranker.map([(query, passage) for passage in passages])
    return [passages[index] for index in np.argsort([-result.score for result in results])]


@env.task
async def main(query: str = "Why does the sea rise and fall?", nearest: int = 3) -> list[str]:
    (query_vector,), *shard_vectors = await asyncio.gather(embed([query]), *(embed(shard) for shard in SHARDS))
    corpus = [passage for shard in SHARDS for passage in shard]
    similarities = np.concatenate(shard_vectors) @ query_vector  # this model's vectors have length 1

    ranked = await rerank(query, [corpus[index] for index in np.argsort(-similarities)[:nearest]])
    for place, passage in enumerate(ranked, 1):
        print(f"{place}. {passage}")
    return ranked
