"""Two saves from one snapshot: each buffer goes to a local save, and from there to the run directory's.

The first never waits for the second while the pool has buffers. The second succeeds without the first.
"""

import threading
from collections.abc import Callable, Sequence

from .._core.buffers import HostBuffer, HostPool
from .._core.errors import CheckpointError
from .writer import Writer

_DEADLOCK_SECONDS = 0.05


class Relay:
    """The buffers between the two saves. To the second it is the pool, and each buffer comes filled."""

    def __init__(self, pool: HostPool) -> None:
        self.pool, self.count_held, self.release = pool, pool.count_held, pool.release
        self.windows: dict[HostBuffer, int] = {}  # of the buffers that are on their way
        self.error: BaseException | None = None  # why the snapshot is not to be trusted
        self.is_abandoned = self._is_closed = False
        self._filled: list[HostBuffer] = []
        self._changed = threading.Condition()

    def pass_on(self, buffers: Sequence[HostBuffer]) -> None:
        with self._changed:
            wanted = [buffer for buffer in buffers if buffer in self.windows and not self.is_abandoned]
            self._filled += wanted
            self._changed.notify_all()
        self.pool.release([buffer for buffer in buffers if buffer not in wanted])

    def close(self) -> None:
        """The first save has ended."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def abandon(self) -> None:
        """The second save has ended."""
        with self._changed:
            self.is_abandoned, left, self._filled = True, self._filled, []
        self.pool.release(left)

    def acquire(self, most: int, *, block: bool, holds_some: Callable[[], bool]) -> list[HostBuffer]:
        with self._changed:
            while block and not self._filled and not (holds_some() and self.pool.is_deadlocked):
                if self._is_closed:
                    raise self.error or CheckpointError("the snapshot ended early")
                self._changed.wait(_DEADLOCK_SECONDS)
            buffers, self._filled = self._filled[:most], self._filled[most:]
        return buffers

    def feed(self, writer: Writer) -> None:
        """Take the place of the second save's snapshot."""
        left = len(writer.plan.windows)
        writer.start()
        while left and not writer.failed:
            for buffer in writer.acquire(left):
                window, left = self.windows.pop(buffer), left - 1
                writer.assign(window, [buffer])
                writer.deliver(range(window, window + 1))
        # A tensor that changed under an overlapped copy shows only at the end.
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or writer.failed)
        if self.error is not None:
            raise self.error


class RelayPool:
    """The pool as the first save sees it."""

    def __init__(self, relay: Relay) -> None:
        self.acquire, self.count_held, self.release = relay.pool.acquire, relay.count_held, relay.pass_on


class RelaySink:
    """The snapshot's `Sink`. It goes on for as long as either save wants the bytes."""

    def __init__(self, writer: Writer, relay: Relay, interrupted: Callable[[], bool]) -> None:
        self._writer, self._relay, self._interrupted = writer, relay, interrupted
        self.acquire, self.release, self.deliver = writer.acquire, writer.release, writer.deliver
        self.add_producer, self.remove_producer = writer.add_producer, writer.remove_producer
        if not writer.start_relaying() and writer.plan.windows:
            relay.error = writer.error

    @property
    def failed(self) -> bool:
        relay = self._relay
        return relay.error is not None or self._interrupted() or (relay.is_abandoned and self._writer.failed)

    def fail(self, error: BaseException) -> None:
        self._relay.error = self._relay.error or error
        self._writer.fail(error)

    def fail_torn(self, boxes: Sequence[int]) -> None:
        self.fail(self._writer.torn_error(boxes))

    def assign(self, first: int, buffers: Sequence[HostBuffer]) -> None:
        self._relay.windows.update((buffer, window) for window, buffer in enumerate(buffers, first))
        self._writer.assign(first, buffers)

    def start(self) -> int:
        return self._writer.start()
