"""The host buffers that one save has out of the pool."""

import threading
from collections.abc import Callable, Sequence

from .._core.buffers import Buffers, HostBuffer


class BufferQuota:
    """At most `most` buffers at a time.

    With a base, a buffer is *held* until the rest of its file has been hashed, which may take more buffers.
    `waiting` is called before each wait for a buffer. `stuck` is called when that wait could never end,
    since every buffer is held, and must have this save's held buffers written.
    """

    def __init__(
        self, pool: Buffers, most: int, waiting: Callable[[], object], stuck: Callable[[], None]
    ) -> None:
        self._pool, self._most, self._waiting, self._stuck = pool, most, waiting, stuck
        self._changed = threading.Condition()
        self._out = self._held = self._producers = 0

    def _take(self, most: int, block: bool) -> list[HostBuffer]:
        with self._changed:
            if block:
                self._changed.wait_for(lambda: self._out < self._most or self._held == self._out)
            most = min(most, self._most - self._out)
            self._out += most
        buffers: list[HostBuffer] = []
        try:
            if most:
                buffers = self._pool.acquire(most, block=block, holds_some=lambda: self._held > 0)
        finally:
            self._count_back(most - len(buffers))
        return buffers

    def acquire(self, most: int, *, block: bool) -> list[HostBuffer]:
        if not (buffers := self._take(most, False)) and block:
            self._waiting()
            while not (buffers := self._take(most, True)):
                self._stuck()
        return buffers

    def _count_back(self, count: int) -> None:
        if count:
            with self._changed:
                self._out -= count
                self._changed.notify_all()

    def release(self, buffers: Sequence[HostBuffer]) -> None:
        self._pool.release(buffers)
        self._count_back(len(buffers))

    def count_held(self, change: int) -> None:
        with self._changed:
            self._held += change
            self._pool.count_held(change)
            self._changed.notify_all()

    def count_producers(self, change: int) -> None:
        """Count the threads that may still ask for buffers after the snapshot's call has returned."""
        with self._changed:
            self._producers += change
            self._changed.notify_all()

    def wait(self) -> None:
        """Until every buffer is back, and no more will be asked for."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._out == self._held and not self._producers)
                if not self._out:
                    return
            self._stuck()  # a save that failed never brings the windows that the held ones wait for
