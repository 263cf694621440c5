"""What `TorchLLM` is compared with, and how a generation run is timed."""

import asyncio
import importlib.util
import time

from benchmarks.chat_mix import output_tokens
from flyteplugins.batching import Row


def tokens_per_s(run, requests):
    """`run` gives each request's output tokens."""
    began = time.perf_counter()
    outputs = run(requests)
    took = time.perf_counter() - began
    assert [len(output) for output in outputs] == [wanted for _, wanted in requests]
    return output_tokens(requests) / took


def through(worker, **options):
    def run(requests):
        rows = [Row(prompt, max_tokens=wanted) for prompt, wanted in requests]
        return [completion.token_ids for completion in worker.map_sync(rows, ignore_eos=True, **options)]

    return run


def generate_padded(model, batch, streamer=None):
    """Each row stops at its own length, and the batch with its longest row."""
    import torch

    model.generation_config.eos_token_id = None
    width = max(len(prompt) for prompt, _ in batch)
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt, _ in batch], device=model.device)
    ends = torch.tensor([width + wanted for _, wanted in batch], device=model.device)
    out = model.generate(
        ids,
        attention_mask=(ids != 0).long(),
        do_sample=False,
        max_new_tokens=max(wanted for _, wanted in batch),
        pad_token_id=0,
        stopping_criteria=[lambda made, *_, **__: ends <= made.shape[1]],
        streamer=streamer,
    )
    return [row[width : width + wanted] for row, (_, wanted) in zip(out.tolist(), batch, strict=True)]


def padded_batches(model, size):
    """Flyte's documented pattern: its `TokenBatcher` in front of `generate`. Without flyte, the same batches."""

    async def infer(batch):
        return await asyncio.to_thread(generate_padded, model, batch)

    async def batched(requests):
        from flyte.extras import TokenBatcher

        async with TokenBatcher(infer, max_batch_size=size, target_batch_tokens=10**6) as batcher:
            return await asyncio.gather(*[await batcher.submit(r, estimated_tokens=len(r[0])) for r in requests])

    def run(requests):
        if importlib.util.find_spec("flyte"):
            return asyncio.run(batched(requests))
        return [row for at in range(0, len(requests), size) for row in generate_padded(model, requests[at : at + size])]

    return run
