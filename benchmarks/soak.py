"""A million records from threads and loops, with failures and cancellations; then how time grows with scale."""

import asyncio
import logging
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from flyteplugins.batching import BatchFunction, EngineError, Row, Worker

from .table import figure, heading, ratio

CALLERS, ROUNDS, ROWS = 8, 500, 250
PATIENCE_S = 120
BAD, TOO_LARGE, HEAVY, FATAL = 1, 2, 3, 4


def fault_of(record):
    return {5_003: BAD, 10_007: TOO_LARGE, 15_013: HEAVY}.get(record % 20_000, FATAL if record % 250_000 == 7 else None)


def unreliable(batch, lane=0):
    faults = set(map(fault_of, batch))
    if FATAL in faults:
        raise EngineError("injected death")
    if TOO_LARGE in faults or (HEAVY in faults and len(batch) > 128):
        raise MemoryError
    if BAD in faults:
        raise KeyError
    return [(record, lane) for record in batch]


def judge(records, outcomes, lane):
    """Count how each record ended, and check that it is an ending this record could have."""
    endings = Counter()
    for record, outcome in zip(records, outcomes, strict=True):
        if not isinstance(outcome, EngineError | asyncio.CancelledError):
            error = {BAD: KeyError, TOO_LARGE: MemoryError}.get(fault_of(record))
            assert isinstance(outcome, error) if error else outcome == (record, lane), (record, outcome)
        endings[type(outcome).__name__ if isinstance(outcome, BaseException) else "result"] += 1
    return endings


async def submit_and_cancel(worker, records, rng, **options):
    futures = [await worker.submit(record, **options) for record in records]
    for future in rng.sample(futures, 5):
        future.cancel()
    return await asyncio.wait_for(asyncio.gather(*futures, return_exceptions=True), PATIENCE_S)


def call(worker, caller, memory):
    rng, endings = random.Random(caller), Counter()
    for turn in range(ROUNDS):
        first = (turn * CALLERS + caller) * ROWS
        records, options = range(first, first + ROWS), {"lane": rng.randrange(3), "exclusive": rng.random() < 0.02}
        try:
            if caller % 2:
                outcomes = asyncio.run(submit_and_cancel(worker, records, rng, **options))
            else:
                outcomes = worker.map_sync(records, return_exceptions=True, **options)
        except EngineError as error:
            outcomes = [error] * ROWS
        endings += judge(records, outcomes, options["lane"])
        memory.append(psutil.Process().memory_info().rss / 1e6)
    return endings


def soak():
    heading(f"Soak: {CALLERS * ROUNDS * ROWS:,} records from {CALLERS} threads, half of them on ever new loops")
    memory = []
    with Worker(BatchFunction(unreliable, cost=lambda record: 1)) as worker, ThreadPoolExecutor(CALLERS) as pool:
        endings = sum(pool.map(lambda caller: call(worker, caller, memory), range(CALLERS)), Counter())
    stats = worker.stats
    assert endings.total() == stats.total_submitted == stats.total_completed + stats.total_cancelled
    for ending, count in endings.most_common():
        print(f"  {ending:<64} {count:>12,} records")
    quarter = len(memory) // 4
    ratio("memory in the last quarter, against the first", max(memory[-quarter:]) / max(memory[:quarter]), at_most=1.1)


async def seconds_a_record(queue=5_000, callers=100, keys=100, rows_a_call=10):
    """Every caller has a backlog in every run, and calls are equally large, so only the one thing grows."""
    records = 200_000
    rows = [Row(index, lane=index // rows_a_call % keys) for index in range(records)]
    worker = Worker(BatchFunction(lambda batch, lane: batch), max_queue_size=queue, max_batch_size=rows_a_call)
    async with worker:
        began, share = time.perf_counter(), records // callers
        await asyncio.gather(*[worker.map(rows[start : start + share]) for start in range(0, records, share)])
        return (time.perf_counter() - began) / records


def scaling():
    heading("Time for each record at ten times the scale; 1 means that total time grows linearly")
    base = asyncio.run(seconds_a_record())
    figure("queue of 5,000, 100 callers, 100 keys", base * 1e6, "us")
    for name, size in {"queue": 50_000, "callers": 1_000, "keys": 1_000}.items():
        ratio(f"{name}: {size:,}", asyncio.run(seconds_a_record(**{name: size})) / base, at_most=1.5)


def main():
    logging.getLogger("flyteplugins.batching").setLevel(logging.CRITICAL)
    soak()
    scaling()


if __name__ == "__main__":
    main()
