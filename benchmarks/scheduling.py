"""Static, dynamic and continuous batching of the same requests, on the same engine with the same slots."""

import argparse
import asyncio
import contextlib
import itertools
import random
import statistics
import time

from benchmarks.chat_mix import CPU_MODEL, chat_mix, output_tokens, warm_up_mix
from benchmarks.generation_peers import through
from benchmarks.table import figure, heading
from flyteplugins.batching import DynamicBatcher, TorchLLM, Worker, traces

SLOTS = 8
REQUESTS = chat_mix(3 * SLOTS)
ARRIVALS_PER_S = 2, 4, 8
BATCHERS = {"static": {"min_batch_size": SLOTS, "max_wait_s": 3600}, "dynamic": {}, "continuous": None}


async def measure(worker, closed_batches, arrivals_per_s):
    """Output tokens a second, and the median time from a request's arrival to its first token."""

    async def first_token_at(request):
        began = time.perf_counter()
        with traces() as seen:
            await worker.run(request[0], max_tokens=request[1], ignore_eos=True)
        return began + seen[0].time_to_first_token_s

    async def whole_batch(batch):
        return await asyncio.gather(*map(first_token_at, batch))

    async def arrive(request, after_s):
        await asyncio.sleep(after_s)
        arrived = time.perf_counter()
        return await (first_token_at(request) if batcher is None else await batcher.submit(request)) - arrived

    rng = random.Random(0)
    arrivals = itertools.accumulate(rng.expovariate(arrivals_per_s) for _ in REQUESTS)
    batcher = None if closed_batches is None else DynamicBatcher(whole_batch, max_batch_size=SLOTS, **closed_batches)
    async with contextlib.nullcontext() if batcher is None else batcher:
        began = time.perf_counter()
        waits = await asyncio.gather(*map(arrive, REQUESTS, arrivals))
        return output_tokens(REQUESTS) / (time.perf_counter() - began), statistics.median(waits)


def plot(results, path):
    from matplotlib.figure import Figure

    picture = Figure(figsize=(9, 3.4), layout="constrained")
    titles = "Throughput (output tokens a second)", "Median time to first token (seconds)"
    for column, (axes, title) in enumerate(zip(picture.subplots(1, 2), titles, strict=True)):
        for (name, runs), marker in zip(results.items(), "s^o", strict=True):
            axes.plot(ARRIVALS_PER_S, [run[column] for run in runs], marker=marker, label=name)
        axes.set(title=title, xlabel="Requests arriving each second", xticks=ARRIVALS_PER_S, ylim=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    picture.axes[0].legend(frameon=False, loc="lower right")
    picture.savefig(path, dpi=110)


def main(path=None):
    heading(f"Ways of batching: {CPU_MODEL}, {SLOTS} slots, {len(REQUESTS)} requests of the chat mix at random times")
    results = {name: [] for name in BATCHERS}
    with Worker(TorchLLM(CPU_MODEL, device="cpu", prefix_cache=False), max_batch_size=SLOTS) as worker:
        through(worker)(warm_up_mix())
        for rate, name in itertools.product(ARRIVALS_PER_S, BATCHERS):
            throughput, wait_s = asyncio.run(measure(worker, BATCHERS[name], rate))
            results[name].append((throughput, wait_s))
            figure(f"{rate} requests/s, {name}", throughput, f"tokens/s, first token after {wait_s:.2f} s")
    if path:
        plot(results, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", help="where to save a picture of the results")
    main(parser.parse_args().plot)
