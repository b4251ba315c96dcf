"""Host staging: page-aligned buffers, drawn from a pool with a hard cap."""

import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Protocol, Self

import numpy as np

from . import budget
from .disk import BLOCK, round_up
from .native import address
from .process import PerProcess
from .source import Bytes
from .threads import take

BUFFER_BYTES = 32 << 20
READERS = 8
READ_BYTES = 4 << 20
READ_MEMORY = 128 << 20  # for all the buffers of a read
LEAST_HOST_MEMORY = 64 << 10
_LEAST_BUFFERS = 4


def aligned(size: int) -> Bytes:
    """A small zeroed buffer that direct I/O takes."""
    memory = np.zeros(size + BLOCK, np.uint8)
    start = -address(memory) % BLOCK
    return memory[start : start + size]


class HostBuffer:
    """Memory that is taken from the system only as it is touched."""

    def __init__(self, size: int) -> None:
        try:
            # Python's default is a shared mapping, which gets no huge pages.
            private = hasattr(mmap, "MAP_PRIVATE")
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE) if private else mmap.mmap(-1, size)
        except OSError as error:
            raise MemoryError(f"no memory for a staging buffer of {size:,} bytes: {error}") from error
        for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
            with suppress(AttributeError, OSError):
                memory.madvise(getattr(mmap, advice))
        self.bytes: Bytes = np.frombuffer(memory, np.uint8)
        self.address = address(self.bytes)
        # Set by whoever pins the buffer: how much of it is pinned, and how to undo that.
        self.pinned = 0
        self.unpin: Callable[[], object] | None = None

    def touch(self, size: int) -> None:
        """Have the system give it memory now. Its bytes stay as they are."""
        self.bytes[: size : mmap.PAGESIZE] |= 0

    def drop_pin(self) -> None:
        unpin, self.unpin, self.pinned = self.unpin, None, 0
        if unpin is not None:
            unpin()

    def free(self) -> None:
        self.drop_pin()
        self.bytes = np.empty(0, np.uint8)


def readers_for(room: int, least: int = READERS) -> int:
    """How many batches of `room` bytes to read at once: one for each core, and enough to keep a disk busy."""
    return max(1, min(max(least, budget.cores()), READ_MEMORY // max(room, READ_BYTES)))


# Touching and pinning new memory costs more than reading into it, so a read leaves its buffers to the next.
_kept = PerProcess(list[HostBuffer])


class ReadBuffers:
    """The buffers of one read: as many as are in use at once."""

    def __init__(self) -> None:
        self._kept = _kept.get()
        self._free: list[HostBuffer] = []

    @contextmanager
    def borrow(self, size: int) -> Iterator[HostBuffer]:
        buffer = take(self._free) or take(self._kept) or HostBuffer(READ_BYTES)
        if size > len(buffer.bytes):
            buffer.free()
            buffer = HostBuffer(round_up(size))
        try:
            yield buffer
        finally:
            self._free.append(buffer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for buffer in self._free:
            if len(buffer.bytes) == READ_BYTES and len(self._kept) < READ_MEMORY // READ_BYTES:
                self._kept.append(buffer)
            else:
                buffer.free()


class Buffers(Protocol):
    """Where a save gets its buffers. The methods are those of `HostPool`."""

    def acquire(self, most: int, *, block: bool, holds_some: Callable[[], bool]) -> list[HostBuffer]: ...

    def release(self, buffers: Sequence[HostBuffer]) -> None: ...

    def count_held(self, change: int) -> None: ...


class HostPool:
    """Grows to what the largest state needs, within the cap. Saves queue for its buffers."""

    def __init__(self, cap: int | None) -> None:
        self._cap = cap
        self._changed = threading.Condition()
        self._free: list[HostBuffer] = []
        self._made = self._allowed = self._users = self._held = self._scratch = 0
        self.buffer_bytes = BUFFER_BYTES
        self.buffer_bytes = min(BUFFER_BYTES, self.cap() // _LEAST_BUFFERS // BLOCK * BLOCK)

    def cap(self) -> int:
        if self._cap is not None:
            return self._cap
        ranks = budget.local_ranks()
        # What the pool holds counts as free, as does what the other ranks' pools presumably hold.
        share = (budget.free_memory() // ranks + self._made * self.buffer_bytes) // 2
        return max(share, BUFFER_BYTES)

    def allow(self, buffers: int, scratch: int = 0) -> int:
        """Let the pool grow to `buffers`, within the cap less `scratch` bytes. Return the buffers allowed."""
        if buffers > self._allowed or scratch > self._scratch:
            cap = self.cap()
            with self._changed:
                most = max(1, (cap - max(scratch, self._scratch)) // self.buffer_bytes)
                if scratch > self._scratch:
                    self._scratch, self._allowed = scratch, min(self._allowed, most)
                self._allowed = max(self._allowed, min(buffers, most))
                surplus = [self._free.pop() for _ in range(min(len(self._free), self._made - self._allowed))]
                self._made -= len(surplus)
                self._changed.notify_all()
            for buffer in surplus:
                buffer.free()
        return self._allowed

    @property
    def idle(self) -> int:
        return len(self._free)

    def make_room(self, buffers: int) -> bool:
        """Let the pool grow to so many beside those in use. False if the cap forbids that."""
        in_use = self._made - len(self._free)
        return not in_use or self.allow(in_use + buffers) >= in_use + buffers

    @property
    def is_deadlocked(self) -> bool:
        """Whether every buffer is held by a save that waits for another."""
        return self._held == self._made >= self._allowed

    def _new(self, most: int) -> list[HostBuffer]:
        """Call it with the lock."""
        buffers = [HostBuffer(self.buffer_bytes) for _ in range(min(most, self._allowed - self._made))]
        self._made += len(buffers)
        return buffers

    def grow(self, total: int, most: int) -> list[HostBuffer]:
        """Up to `most` new buffers, if there are fewer than `total`."""
        with self._changed:
            return self._new(min(most, total - self._made))

    def acquire(self, most: int, *, block: bool, holds_some: Callable[[], bool]) -> list[HostBuffer]:
        """Up to `most` buffers. None if waiting would deadlock: then the caller must write those it holds."""
        with self._changed:
            while not self._free and self._made >= self._allowed:
                if not block or (self.is_deadlocked and holds_some()):
                    return []
                self._changed.wait()
            # A GPU's windows come first, and pinning is slow.
            self._free.sort(key=attrgetter("pinned"), reverse=True)
            buffers = self._free[:most] + self._new(most - len(self._free))
            del self._free[:most]
            return buffers

    def count_held(self, change: int) -> None:
        """Count the buffers that come back only once their save has been given another."""
        with self._changed:
            self._held += change
            self._changed.notify_all()

    def release(self, buffers: Sequence[HostBuffer]) -> None:
        with self._changed:
            surplus = buffers[: max(0, self._made - self._allowed)]
            self._made -= len(surplus)
            self._free[:0] = buffers[len(surplus) :]
            self._changed.notify_all()
        for buffer in surplus:
            buffer.free()

    def join(self) -> None:
        with self._changed:
            self._users += 1

    def leave(self) -> None:
        """The last user to leave frees the memory."""
        with self._changed:
            self._users -= 1
            if self._users:
                return
            buffers, self._free, self._made, self._allowed, self._scratch = self._free, [], 0, 0, 0
        for buffer in buffers:
            buffer.free()
