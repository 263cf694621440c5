"""The hosts of this process."""

from __future__ import annotations

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .host import Host

_EXIT_TIMEOUT_S = 2.0


class _Registry:
    """A host lives as long as a worker refers to it or its engine is in use. A forked child starts with none."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.pid = os.getpid()
        self.loading: set[Host] = set()
        self._lock = threading.Lock()
        self._hosts: weakref.WeakValueDictionary[Hashable, Host] = weakref.WeakValueDictionary()
        self._in_use: dict[Hashable, Host] = {}

    def find(self, key: Hashable, build: Callable[[], Host]) -> Host:
        with self._lock:
            host = self._hosts.get(key)
            if host is None:
                host = self._hosts[key] = build()
            return host

    def enter(self, host: Host) -> Host:
        """Mark `host` as its engine's one host, unless another is. Return whichever is."""
        with self._lock:
            return self._in_use.setdefault(host.identity, host)

    def leave(self, host: Host) -> None:
        with self._lock:
            if self._in_use.get(host.identity) is host:
                del self._in_use[host.identity]

    def hosts(self) -> list[Host]:
        with self._lock:
            return list(self._hosts.values())

    def wind_down(self) -> None:
        """Give running calls a moment to end: a thread that is inside torch when Python exits aborts the process."""
        queues = [host.queue for host in self.hosts() if host.state == "ready"]
        for queue in queues:
            queue.cancel_where(lambda _: True)
        deadline = time.monotonic() + _EXIT_TIMEOUT_S
        while any(queue.ledger.is_busy for queue in queues) and time.monotonic() < deadline:
            time.sleep(0.01)


registry = _Registry()
atexit.register(registry.wind_down)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=registry.reset)
