"""One collective call: a few rounds, in each of which every rank sends to rank 0 and gets its answer.

The first failure on any rank ends the call on all of them. Each rank sends a heartbeat, and counts as dead
only when that stops, so a slow write may take longer than the group's timeout. A rank whose work has stopped
moving says so itself.
"""

import json
import logging
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import xxhash

from .._core import native
from .._core.errors import CheckpointError
from .._core.process import Latch
from .._core.progress import Activity
from .failures import decode_error, encode_error, name_ranks
from .store_client import PATIENCE, StoreClient

_COMMITTING = b"committing"
_HURRIED_SECONDS = 2
_log = logging.getLogger("gpuckpt")


def pack(message: object) -> bytes:
    return zlib.compress(json.dumps(message, separators=(",", ":")).encode(), 1)


def unpack(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))


class Collective:
    """It ends with `leave`, after `fail` if this rank met an error; a `with` does both."""

    def __init__(
        self, client: StoreClient, name: str, what: str, cancelled: Callable[[], bool] = bool
    ) -> None:
        self._client, self._name, self._what, self._cancelled = client, name, what, cancelled
        self.rank, self.size, self.is_leader = client.rank, client.size, client.rank == 0
        self.error: BaseException | None = None  # the failure that ended it
        self._committing = False
        self._used = {f"{name}/failure", f"{name}/texts"}
        self._others = range(1, self.size) if self.is_leader else range(1)
        self._period = min(client.timeout / 20, max(0.5, self.size / 200))
        self._last_beats = dict.fromkeys(self._others, (0, time.monotonic()))  # a count, and when it changed
        self._over = Latch()
        self._has_left = False
        self._waits = 0  # counts this rank's polls for the others, during which it is not stuck
        self._watched: Callable[[], Activity] | None = None
        self._last_move: tuple[object, float] = None, 0  # an activity's mark, and when it changed
        self._heartbeat = threading.Thread(target=self._beat, name="gpuckpt-heartbeat", daemon=True)
        self._has_heartbeat = True
        try:
            self._heartbeat.start()
        except RuntimeError:  # the interpreter is exiting
            self._has_heartbeat = False
        self._checked_at = time.monotonic()

    def _keys(self, kind: str) -> list[str]:
        keys = [f"{self._name}/{kind}/{rank}" for rank in range(self.size)]
        self._used.update(keys)
        return keys

    def _beat(self) -> None:
        while not self._over.wait(self._period):
            try:
                self._check_peers()
                self._check_progress()
            except CheckpointError as error:
                self.error = self.error or error

    @property
    def waits(self) -> int:
        """It rises for as long as this rank waits for the others."""
        return self._waits

    def watch(self, activity: Callable[[], Activity] | None) -> None:
        """From now on, fail the call if this rank's activity stops changing. Another thread asks for it."""
        self._watched, self._last_move = activity, (None, time.monotonic())

    @contextmanager
    def watching(self, activity: Callable[[], Activity]) -> Iterator[None]:
        self.watch(activity)
        try:
            yield
        finally:
            self.watch(None)

    def _check_progress(self) -> None:
        if (watched := self._watched) is None:
            return
        activity, now, seconds = watched(), time.monotonic(), PATIENCE * self._client.timeout
        if (mark := (activity.mark, self._waits)) != self._last_move[0] or native.is_compiling():
            self._last_move = mark, now
        elif now - self._last_move[1] > seconds:
            stuck = f"rank {self.rank} made no progress for {seconds:.3g} s of {self._what}"
            _log.error("%s: it waits for %s", stuck, activity.waits_for)
            self._publish_failure(CheckpointError(f"{stuck}: it waits for {activity.waits_for}"), None)
            # It may never come back, so rank 0 must not wait for it to leave.
            self._over.set()
            self._say_goodbye()

    def _say_goodbye(self) -> None:
        if not self.is_leader and not self._has_left and self._client.handshake():
            self._has_left = True
            self._client.set(f"{self._name}/left/{self.rank}", b"1")

    def _silent(self) -> list[int]:
        now, client = time.monotonic(), self._client
        if client.handshake():
            client.add(f"{self._name}/heartbeat/{self.rank}", 1)
            for rank in self._others:
                beats = client.add(f"{self._name}/heartbeat/{rank}", 0)
                if beats != self._last_beats[rank][0]:
                    self._last_beats[rank] = beats, now
        self._checked_at = now
        return self._overdue()

    def _overdue(self) -> list[int]:
        limit = self._checked_at - PATIENCE * self._client.timeout
        return [rank for rank in self._others if self._last_beats[rank][1] < limit]

    def _check_peers(self) -> None:
        silent = self._silent()
        self._poll_failure()
        if silent and self.error is None and not (self.is_leader and self._committing):
            seconds = PATIENCE * self._client.timeout
            error = CheckpointError(
                f"{name_ranks(silent)} gave no sign for {seconds:.3g} s of {self._what}: "
                "it has died, or did not make the same call with the same group"
            )
            self._publish_failure(error, None)

    def _poll_failure(self) -> None:
        if self.error is None and self._client.handshake():
            encoded = self._client.peek(f"{self._name}/failure")
            if encoded and encoded != _COMMITTING:
                self.error = self.error or decode_error(encoded)

    def _publish_failure(self, error: BaseException, rank: int | None) -> None:
        encoded = first = encode_error(error, rank)
        with suppress(CheckpointError):
            if self.is_leader and self._committing:
                self._client.set(f"{self._name}/failure", encoded)
            elif self._client.handshake():
                first = self._client.set_first(f"{self._name}/failure", encoded)
        self.error = self.error or (error if first in (encoded, _COMMITTING) else decode_error(first))

    def _wait(self, done: Callable[[], object]) -> None:
        def finished() -> object:
            self._waits += 1
            if not self._has_heartbeat and time.monotonic() > self._checked_at + self._period:
                self._check_peers()
            # If the answer is there, the round succeeded, even if a rank has failed since.
            if self._client.handshake() and done():
                return True
            self._poll_failure()
            if self.error is not None:
                raise self.error
            if self._cancelled():
                raise CheckpointError(f"{self._what} was interrupted")
            return False

        self._client.poll(finished)

    def exchange(self, kind: str, message: object, decide: Callable[[list[Any]], object]) -> Any:
        """Every rank's `message` goes to rank 0's `decide`, whose result comes back. Both are JSON."""
        client, answer = self._client, f"{self._name}/{kind}/0"
        if self.is_leader:
            _, *keys = self._keys(kind)
            self._wait(lambda: client.has(*keys))
            data = pack(decide(list(map(unpack, [pack(message), *client.get(*keys)]))))
            client.set(answer, data)
            return unpack(data)
        self._wait(lambda: True)
        client.set(f"{self._name}/{kind}/{self.rank}", pack(message))
        self._wait(lambda: client.has(answer))
        return unpack(client.get(answer)[0])

    def put_once(self, text: object) -> str:
        """Store a message under its hash, so that ranks with equal messages send it once. Return the hash."""
        data = pack(text)
        name = xxhash.xxh3_128_hexdigest(data)
        self._wait(lambda: True)
        if self._client.add(f"{self._name}/count/{name}", 1) == 1:
            self._client.set(f"{self._name}/text/{name}", data)
            # Listed, so that rank 0 deletes it even if this rank fails before the round.
            number = self._client.add(f"{self._name}/texts", 1)
            self._client.set(f"{self._name}/texts/{number}", name.encode())
        return name

    def fetch(self, name: str) -> Any:
        """For use in `decide`: what a rank stored with `put_once`."""
        return unpack(self._client.get(f"{self._name}/text/{name}")[0])

    def send(self, rank: int, data: bytes) -> None:
        """Hand bytes to one rank, and wait until it has them."""
        key = f"{self._name}/parcel/{self.rank}/{rank}"
        self._client.set(key, b"=" + data)  # a value that starts with a zero stands for fragments
        self._wait(lambda: not self._client.has(key))

    def receive(self, rank: int) -> bytes:
        key = f"{self._name}/parcel/{rank}/{self.rank}"
        self._wait(lambda: self._client.has(key))
        (data,) = self._client.get(key)
        self._client.delete(key)
        return data[1:]

    @contextmanager
    def as_group_error(self) -> Iterator[None]:
        """Report an error inside as a disagreement among the ranks, and not as this rank's failure."""
        try:
            yield
        except (CheckpointError, ValueError) as error:
            self._publish_failure(error, None)
            raise

    def begin_commit(self) -> None:
        """From here on only rank 0 can fail the call, so that no rank takes a commit for a failure."""
        self._committing = True
        encoded = self._client.set_first(f"{self._name}/failure", _COMMITTING)
        if encoded != _COMMITTING:
            self.error = self.error or decode_error(encoded)
            raise self.error

    def fail(self, error: BaseException) -> BaseException:
        """Tell the other ranks. Return what to raise, so that a gpuckpt error has one class on all."""
        if self.error is None:
            with suppress(Exception):
                if isinstance(error, Exception):
                    self._wait(lambda: True)
            self._publish_failure(error, self.rank)
        first = self.error or error
        if isinstance(error, CheckpointError) and (
            type(first) is not type(error) or type(first) is CheckpointError
        ):
            return first
        return error

    def leave(self, hurry: bool = False) -> None:
        """Rank 0 stays until the others have left, since it may host the store, and clears the keys."""
        self._over.set()
        if self._has_heartbeat:
            self._heartbeat.join()
        with suppress(CheckpointError):
            if self.is_leader:
                self._close(time.monotonic(), hurry)
            self._say_goodbye()

    def _close(self, since: float, hurry: bool) -> None:
        client, left = self._client, self._keys("left")

        def gone() -> bool:
            client.handshake()
            if time.monotonic() > self._checked_at + self._period:
                self._silent()
            dead = {0, *self._overdue()}
            if (hurry or self._cancelled()) and time.monotonic() > since + _HURRIED_SECONDS:
                return True
            return client.has(*(key for rank, key in enumerate(left) if rank not in dead))

        client.poll(gone)
        client.handshake()
        # Keep the keys: a rank that is only late must still find out how the call ended.
        if not client.has(*left[1:]):
            return
        self._keys("heartbeat")
        texts = [f"{self._name}/texts/{k + 1}" for k in range(client.add(f"{self._name}/texts", 0))]
        names = [name.decode() for name in map(client.peek, texts) if name]
        deposits = [f"{self._name}/{kind}/{name}" for name in names for kind in ("count", "text")]
        client.delete(*self._used, *texts, *deposits)

    def declare_rounds(self, *rounds: str) -> None:
        """Name the rounds, so that rank 0 clears their keys even if it fails before them."""
        for kind in rounds if self.is_leader else ():
            self._keys(kind)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        raised = error and self.fail(error)
        self.leave(hurry=not isinstance(error, Exception | None))
        if raised is not None and raised is not error:
            raise raised
