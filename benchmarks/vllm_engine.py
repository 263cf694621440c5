"""`Worker(VLLM)` on the chat mix, beside vLLM's bare async engine and `flyte.extras` with `LLM.generate`.

It needs vLLM: `make bench-vllm` runs it on the CPU build. All three engines are loaded at once, with equal limits, and
take turns on four times as many requests as slots.
"""

import argparse
import asyncio
import gc
import time
import uuid

import torch

from benchmarks.chat_mix import CPU_MODEL, CPU_SLOTS, chat_mix, output_tokens, reworded, warm_up_mix
from benchmarks.table import figure, heading, ratio
from benchmarks.vllm_setup import set_vllm_environment
from flyteplugins.batching import VLLM, Row, Worker

GPU = torch.cuda.device_count() > 0


def sampling(wanted):
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    return SamplingParams(max_tokens=wanted, temperature=0, ignore_eos=True, output_kind=RequestOutputKind.FINAL_ONLY)


async def with_worker(worker, requests):
    return await worker.map([Row(prompt, max_tokens=wanted) for prompt, wanted in requests], ignore_eos=True)


async def with_bare_engine(engine, requests):
    from vllm.inputs import tokens_input

    async def complete(prompt, wanted):
        (result,) = [each async for each in engine.generate(tokens_input(prompt), sampling(wanted), uuid.uuid4().hex)]
        return result.outputs[0]

    return await asyncio.gather(*(complete(*request) for request in requests))


async def with_flyte_extras(llm, slots, requests):
    from flyte.extras import TokenBatcher

    async def process(batch):
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in batch]
        results = await asyncio.to_thread(llm.generate, prompts, [sampling(n) for _, n in batch], use_tqdm=False)
        return [result.outputs[0] for result in results]

    async with TokenBatcher(process, max_batch_size=slots) as batcher:  # at a cost of 1 each, every batch is full
        return await asyncio.gather(*[await batcher.submit(request, estimated_tokens=1) for request in requests])


async def compare(model, slots, rounds):
    from vllm import LLM, AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    arguments = {"max_model_len": 2048, "max_num_seqs": slots, "max_num_batched_tokens": 8192 if GPU else 2048}
    if GPU:
        arguments |= {"gpu_memory_utilization": 0.3}
    else:
        arguments |= {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 1 << 30}
    requests = chat_mix(4 * slots, gpu=GPU)
    async with Worker(VLLM(model, **arguments)) as worker:
        bare = AsyncLLM.from_engine_args(AsyncEngineArgs(model, disable_log_stats=True, **arguments))
        llm = LLM(model, **arguments)
        ways = {
            "Worker(VLLM)": lambda requests: with_worker(worker, requests),
            "vLLM's async engine, given everything at once": lambda requests: with_bare_engine(bare, requests),
            "flyte.extras.TokenBatcher + LLM.generate": lambda requests: with_flyte_extras(llm, slots, requests),
        }
        try:
            rates = await best_rates(ways, requests, rounds)
        finally:
            bare.shutdown()

    heading(
        f"vLLM: {len(requests)} requests of the chat mix in {slots} slots, {model}, on the {'GPU' if GPU else 'CPU'}"
    )
    for label, rate in rates.items():
        figure(label, rate, "output tokens/s")
    ours, everything_at_once, closed_batches = rates.values()
    ratio("against the bare async engine", ours / everything_at_once, at_least=0.97)
    ratio("against flyte.extras", ours / closed_batches, at_least=1.25)


async def best_rates(ways, requests, rounds):
    rates = dict.fromkeys(ways, 0.0)
    for run in ways.values():
        await run(warm_up_mix(gpu=GPU))
    for turn in range(rounds):
        for label, run in ways.items():
            fresh = reworded(requests, turn)
            began = time.perf_counter()
            results = await run(fresh)
            rates[label] = max(rates[label], output_tokens(fresh) / (time.perf_counter() - began))
            assert [len(result.token_ids) for result in results] == [wanted for _, wanted in fresh]
    return rates


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=CPU_MODEL)
    parser.add_argument("--slots", type=int, default=256 if GPU else CPU_SLOTS)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args(arguments)
    set_vllm_environment(gpu=GPU)
    asyncio.run(compare(options.model, options.slots, options.rounds))
    gc.collect()  # an engine that lives until Python exits prints a traceback then


if __name__ == "__main__":
    main(None)
