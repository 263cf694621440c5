"""What batching itself costs, with a function that does nothing or only sleeps."""

import asyncio
import gc
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import batched
import flyte.extras

from flyteplugins.batching import BatchFunction, TokenBatcher, Worker

from .table import figure, heading, ratio

RECORDS = list(range(100_000))
ROUNDS = 3
CLIENTS, CALL_S = 16, 0.020


async def echo(batch):
    return batch


async def submit_and_gather(batcher):
    return await asyncio.gather(*[await batcher.submit(record) for record in RECORDS])


async def records_a_second(contenders):
    """The median of interleaved rounds, so that a slow spell hits every contender."""
    rates = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            gc.collect()
            began = time.perf_counter()
            results = await run()
            rates[name].append(len(RECORDS) / (time.perf_counter() - began))
            assert results == RECORDS
    return {name: statistics.median(each) for name, each in rates.items()}


async def lone_delay_ms(batcher):
    delays = []
    for record in range(30):
        await asyncio.sleep(0.01)
        began = time.perf_counter()
        await (await batcher.submit(record))
        delays.append(time.perf_counter() - began)
    return 1000 * statistics.median(delays)


async def share_of_ideal(batcher, rounds=100):
    async def client():
        for record in range(rounds):
            await (await batcher.submit(record))

    began = time.perf_counter()
    await asyncio.gather(*[client() for _ in range(CLIENTS)])
    return rounds * CALL_S / (time.perf_counter() - began)


def fixed_cost(batch):
    time.sleep(CALL_S)
    return batch


def threads_share_of_ideal(worker, rounds=100):
    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(lambda _: [worker.run_sync(record) for record in range(rounds)], range(CLIENTS)))
    return rounds * CALL_S / (time.perf_counter() - began)


async def measure():
    mixedbread = batched.aio.dynamically(echo, batch_size=256)
    worker = Worker(BatchFunction(lambda batch: batch))
    async with flyte.extras.TokenBatcher(echo) as extras, TokenBatcher(echo) as bare, worker:
        heading(f"{len(RECORDS):,} records through a function that does nothing")
        rates = await records_a_second(
            {
                "flyte.extras submit": lambda: submit_and_gather(extras),
                "TokenBatcher.submit": lambda: submit_and_gather(bare),
                "Worker.submit": lambda: submit_and_gather(worker),
                "mixedbread's batched": lambda: mixedbread(RECORDS),
                "Worker.map": lambda: worker.map(RECORDS),
            }
        )
        for name, rate in rates.items():
            figure(name, rate, "records/s")
        for name in ("TokenBatcher.submit", "Worker.submit"):
            ratio(f"{name} against flyte.extras", rates[name] / rates["flyte.extras submit"], at_least=3)
        ratio("Worker.map against batched", rates["Worker.map"] / rates["mixedbread's batched"], at_least=1)

        heading("A lone record's delay when idle")
        theirs, ours = await lone_delay_ms(extras), await lone_delay_ms(worker)
        figure("flyte.extras", theirs, "ms")
        figure("Worker", ours, "ms")
        ratio("shorter by", theirs / ours, at_least=50)

    heading(
        f"{CLIENTS} clients, one request after another, {CALL_S * 1000:.0f} ms a call: share of the ideal throughput"
    )
    async with flyte.extras.TokenBatcher(lambda batch: asyncio.to_thread(fixed_cost, batch)) as extras:
        ratio("flyte.extras", await share_of_ideal(extras, rounds=20))
    async with Worker(BatchFunction(fixed_cost)) as worker:
        ratio("Worker, async clients", await share_of_ideal(worker), at_least=0.9)
        ratio("Worker, threads", threads_share_of_ideal(worker), at_least=0.9)


def main():
    asyncio.run(measure())


if __name__ == "__main__":
    main()
