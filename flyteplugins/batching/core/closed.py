"""The closed drain: a batch is chosen when the engine can take it, not before."""

import asyncio
import logging
import math
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping, Set
from typing import Any

from ..errors import BrokenProcessError, CallTimeoutError, EngineError
from .entries import ENDED, Entry
from .faults import is_out_of_memory, poisons_cuda
from .pacing import MemoryBudget
from .queue import Queue
from .threads import Job

logger = logging.getLogger(__name__)

# One bad record wastes under two batches' worth of work. Past this many, the bad ones are too dense to bisect.
_MOST_WASTED_BATCHES = 4


class ClosedDrain:
    """Runs batches through `call`, and each result through `finish`, if given.

    With `mortal`, an `EngineError` or a poisoned CUDA context ends `run`; otherwise it only fails its batch.
    """

    def __init__(
        self,
        queue: Queue,
        call: Callable[[list[Entry]], Job],
        finish: Callable[[Entry, Any], Awaitable[Any]] | None = None,
        lanes: int = 1,
        mortal: bool = False,
    ) -> None:
        self._queue = queue
        self._settings = queue.settings
        self._call = call
        self._finish = finish
        self._lanes = lanes
        self._mortal = mortal
        self._memory = MemoryBudget(queue.settings.target_batch_cost)
        self._patience = queue.patience
        self._choosing = asyncio.Lock()
        self._finishing = asyncio.Semaphore(queue.settings.window)
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        """Drain until cancelled."""
        try:
            async with self._tasks:
                for _ in range(self._lanes):
                    self._tasks.create_task(self._run_lane())
        except ExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__

    async def _run_lane(self) -> None:
        while True:
            await self._run_batch(await self._next_batch())

    async def _next_batch(self) -> list[Entry]:
        queue, policy, settings = self._queue, self._queue.policy, self._settings
        give_up_at = math.inf
        async with self._choosing:
            while True:
                with queue.lock:
                    now, wake_at = time.monotonic(), None
                    leader = (
                        None if queue.paused else policy.leader(now - (0 if queue.closing else settings.max_wait_s))
                    )
                    if leader is not None:
                        give_up_at = min(give_up_at, now + settings.batch_timeout_s)
                        wake_at = give_up_at if queue.is_preparing else self._patience.until
                        if wake_at <= now or queue.closing or policy.is_full(leader):
                            batch = policy.take_batch(leader)
                            queue.start(batch)
                            return batch
                    elif policy.size and not queue.paused:
                        wake_at = policy.oldest_queued_at() + settings.max_wait_s
                await queue.runnable.wait(None if wake_at is None else wake_at - now)

    async def _run_batch(self, batch: list[Entry]) -> None:
        """Run a batch, in ever smaller parts while a part runs out of memory or hides a bad record."""
        parts, wasted = [batch], 0
        too_costly: list[int] = []
        one_is_too_large = False
        while parts:
            part = [entry for entry in parts.pop() if entry.state != ENDED]
            if not part or (error := await self._try(part)) is None:
                continue
            if out_of_memory := is_out_of_memory(error):
                traceback.clear_frames(error.__traceback__)  # its frames hold the tensors
                too_costly.append(self._queue.policy.cost_of(part))
                one_is_too_large |= len(part) == 1
            if (
                len(part) == 1
                or isinstance(error, EngineError)
                or not (out_of_memory or self._settings.isolate_failures)
            ):
                logger.log(
                    logging.DEBUG if len(part) == 1 else logging.ERROR, "%d records failed: %r", len(part), error
                )
                self._queue.fail(part, error)
                continue
            del error
            wasted += len(part)
            size = 1 if wasted > _MOST_WASTED_BATCHES * len(batch) else (len(part) + 1) // 2
            parts += reversed([part[start : start + size] for start in range(0, len(part), size)])
        if too_costly and not one_is_too_large:  # one huge record says nothing about what else fits
            self._memory.overflowed(min(too_costly))
        with self._queue.lock:
            self._queue.ledger.totals["out_of_memory"] += len(too_costly)
            self._queue.policy.budget = self._memory.value

    async def _try(self, batch: list[Entry]) -> Exception | None:
        """Make one call. Deliver its results, or return its error."""
        queue, cost, began = self._queue, self._queue.policy.cost_of(batch), time.monotonic()
        with queue.lock:
            padding = cost - sum([entry.cost for entry in batch])
            queue.ledger.called(batch, self._settings.max_batch_size, cost, padding)
            queue.ledger.work(+1)
        try:
            results = _one_each(await self._call(batch).within(self._settings.call_timeout_s), len(batch))
        except Exception as error:
            if self._mortal and _is_death(error):
                raise
            return CallTimeoutError(*error.args) if isinstance(error, BrokenProcessError) else error
        finally:
            with queue.lock:
                queue.ledger.work(-1)
        self._memory.fitted(cost)
        with queue.lock:
            now = time.monotonic()
            grace_s = min(self._settings.batch_timeout_s, (now - began) / 2)
            self._patience.answered(len({entry.request.sender for entry in batch}), now + grace_s)
        if self._finish is None:
            queue.finish(zip(batch, results, strict=True))
        else:
            for entry, result in zip(batch, results, strict=True):
                await self._finishing.acquire()
                self._tasks.create_task(self._finish_one(self._finish, entry, result))
        return None

    async def _finish_one(self, finish: Callable[[Entry, Any], Awaitable[Any]], entry: Entry, result: Any) -> None:
        try:
            if not entry.ended:
                self._queue.finish([(entry, await finish(entry, result))])
        except Exception as error:
            self._queue.fail([entry], error)
        finally:
            self._finishing.release()


def _is_death(error: Exception) -> bool:
    return poisons_cuda(error) or (isinstance(error, EngineError) and not isinstance(error, CallTimeoutError))


def _one_each(results: Any, count: int) -> list[Any]:
    # Each of these has a length, and would hand out its characters, keys or column names as if they were results.
    if (
        not hasattr(results, "__len__")
        or isinstance(results, str | bytes | Mapping | Set)
        or hasattr(results, "columns")
    ):
        raise TypeError(f"process_fn must return a list, an array or a tensor of results, not {type(results).__name__}")
    rows = list(results)
    if len(rows) != count:
        raise ValueError(f"process_fn returned {len(rows)} results for batch of {count} records")
    return rows
