"""Who is asking: the unit of fairness and of abort."""

import asyncio
import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar


class Caller:
    """A Flyte task or a server's client: whatever it submits, from any task or thread, takes one turn."""

    def __init__(self) -> None:
        self.aborted = False
        self._cancels: set[Callable[[Caller], None]] = set()

    def enlist(self, cancel: Callable[["Caller"], None]) -> None:
        """A queue is about to take its records, which `cancel` withdraws."""
        self._cancels.add(cancel)
        if self.aborted:
            raise asyncio.CancelledError

    def abort(self) -> None:
        """Cancel its unfinished records on every batcher, and any that it submits later. Safe from any thread."""
        self.aborted = True
        for cancel in list(self._cancels):
            cancel(self)


current_caller: ContextVar[Hashable | None] = ContextVar("caller", default=None)


@contextlib.contextmanager
def acting_as(caller: Hashable) -> Iterator[None]:
    """Requests made inside the block belong to `caller`: a `Caller`, or any name if it never aborts."""
    token = current_caller.set(caller)
    try:
        yield
    finally:
        current_caller.reset(token)
