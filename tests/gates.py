"""Batch functions that a test can watch and hold."""

import asyncio
import threading

PATIENCE_S = 30


class Gate:
    """Echoes each batch and remembers it. While the gate is shut, a call waits at it."""

    def __init__(self, shut=False):
        self.batches = []
        self._passes = threading.Semaphore(0)
        self._shut = shut

    def __call__(self, batch, **options):
        self.batches.append(list(batch))
        if self._shut:
            assert self._passes.acquire(timeout=PATIENCE_S)
        return batch

    async def process(self, batch):
        return await asyncio.to_thread(self, batch)

    def let_one_through(self):
        self._passes.release()

    def open(self):
        self._shut = False
        self._passes.release(100)

    async def reached(self, calls=1):
        await until(lambda: len(self.batches) >= calls)

    @property
    def sizes(self):
        return [len(batch) for batch in self.batches]

    @property
    def records(self):
        return [record for batch in self.batches for record in batch]


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():
            await asyncio.sleep(0.001)


async def settle():
    """Let everything that is ready on this loop run."""
    for _ in range(30):
        await asyncio.sleep(0)


async def results_of(batcher, records, **options):
    futures = [await batcher.submit(record, **options) for record in records]
    return await asyncio.gather(*futures, return_exceptions=True)
