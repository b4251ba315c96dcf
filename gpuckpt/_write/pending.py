"""A save in flight, and the list of such saves that makes sure that no failure goes unreported."""

import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import takewhile
from typing import Any, Protocol

from .._core.errors import CheckpointError, printable
from .._core.process import EXIT, Latch, Owner, after_fork


@dataclass(frozen=True)
class SaveReport:
    """What a finished save wrote, and how long it took.

    Attributes:
        path: Where the checkpoint is.
        tensors: How many tensors it holds.
        nbytes: The tensors' bytes. A tensor under several keys counts once.
        bytes_written: What went to storage, with the metadata. `compression` and `base` make it less.
        stall_seconds: The time that the caller spent in the call.
        total_seconds: The time from the call until the checkpoint was durable.

    Example:
        ```python
        import numpy as np
        import gpuckpt

        report = gpuckpt.save("step-1", np.ones(1_000_000))
        print(f"{report.nbytes / report.total_seconds / 1e9:.2f} GB/s")
        ```
    """

    path: str
    tensors: int
    nbytes: int
    bytes_written: int
    stall_seconds: float
    total_seconds: float


class Observer(Protocol):
    """Callbacks by which a `CheckpointManager` follows one of its saves."""

    def walked(self, tensors: list[Any]) -> None:
        """Called on the caller's thread, with the state's own tensor objects."""

    def ended(self, report: SaveReport | None, error: BaseException | None) -> BaseException | None:
        """Called before `wait` returns. Returns the error to report, if any, and never raises.

        There is a report if it committed. One that was interrupted before that has neither.
        """


class PendingSave(Future[SaveReport]):
    """A save that is running in the background, as `save_async` returns it.

    It is a `concurrent.futures.Future` that cannot be cancelled, so `concurrent.futures.wait` and
    `asyncio.wrap_future` take it too.

    Example:
        ```python
        import numpy as np
        import gpuckpt

        pending = gpuckpt.save_async("step-1", np.ones(1000))
        report = pending.wait(timeout=600)
        assert pending.done() and report.tensors == 1
        ```
    """

    # The outcome is kept here, behind a latch, because Ctrl-C can leave the base class's lock held. The base
    # class only notifies its own waiters and the callbacks.
    def __init__(self, path: str, started: float, observer: Observer | None = None) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._path, self._started, self._observer = path, started, observer
        self._owner = Owner()
        self._ended = Latch()
        self._awaited = False  # true while the save's own call is waiting, and would raise its failure
        self._error: BaseException | None = None
        self._tensors = self._nbytes = self._bytes_written = 0
        self._stall = self._total = 0.0
        self._committed = False
        self._fences: list[Latch] = []

    def __repr__(self) -> str:
        status = "running" if not self.done() else "failed" if self._error else "durable"
        return f"<PendingSave {self._path!r}: {status}>"

    def done(self) -> bool:
        """Whether the save has ended, well or not. `wait` tells which."""
        return self._ended.is_set

    def wait(self, timeout: float | timedelta | None = None) -> SaveReport:
        """Wait until the checkpoint is durable.

        Args:
            timeout: The longest to wait, in seconds. By default there is no limit.

        Returns:
            What was written, and how long it took.

        Raises:
            TimeoutError: The time ran out. The save goes on.
            CheckpointError: The save failed. The subclass says why.
        """
        self.exception(timeout)
        if self._error is not None:
            raise self._error
        return self._report()

    def result(self, timeout: float | timedelta | None = None) -> SaveReport:
        """A future's name for [`wait`][gpuckpt.PendingSave.wait]."""
        return self.wait(timeout)

    def exception(self, timeout: float | timedelta | None = None) -> BaseException | None:
        """Wait as `wait` does, but return the failure. It then counts as reported.

        Args:
            timeout: The longest to wait, in seconds. By default there is no limit.

        Returns:
            The error, or None if the checkpoint is durable.

        Raises:
            TimeoutError: The time ran out. The save goes on.
        """
        timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not self.done():
            if not self._owner.is_here:
                raise CheckpointError(f"the save to {printable(self._path)} belongs to the parent process")
            if not self._ended.wait(timeout):
                raise TimeoutError(f"the save to {printable(self._path)} is still running after {timeout} s")
        if self._error is not None:
            _outstanding.pop(self, None)
        return self._error

    def add_done_callback(self, fn: Callable[["PendingSave"], object]) -> None:
        """Have `fn(pending)` called once the save has ended, well or not.

        The save's own thread calls it, and `wait` may return first. If the save has ended already, it is
        called now. What it raises is logged. A failure counts as reported only if `fn` asks for the outcome.

        Args:
            fn: It is given this object.

        Example:
            ```python
            import queue
            import gpuckpt

            durable = queue.Queue()
            pending = gpuckpt.save_async("step-1", {"step": 1})
            pending.add_done_callback(lambda done: durable.put(done.result().path))
            assert durable.get().endswith("step-1")
            ```
        """
        if self.done():
            super().exception()  # the base class learns of the end a moment later
        super().add_done_callback(fn)  # type: ignore[arg-type]

    def fence(self) -> None:
        """Wait until an overlapped save has read its tensors, so that they may be written to.

        The `step` of any PyTorch optimizer does this by itself. Call it before a write of any other kind.
        It returns at once for a save without `overlap`, and does not wait for the checkpoint to be written
        unless host staging is full.

        Example:
            ```python
            import torch
            import gpuckpt

            weights = torch.nn.Parameter(torch.ones(1000))
            pending = gpuckpt.save_async("step-5", weights, overlap=True)
            weights.square().sum().backward()  # only reads them
            pending.fence()
            with torch.no_grad():
                weights -= 0.01 * weights.grad
            ```
        """
        if self._owner.is_here:
            for latch in self._fences:
                latch.wait()

    def _mark_return(self) -> None:
        self._stall = time.perf_counter() - self._started

    def _mark_durable(self, tensors: int, nbytes: int, bytes_written: int) -> None:
        self._tensors, self._nbytes, self._bytes_written = tensors, nbytes, bytes_written
        self._committed = True

    def _report(self) -> SaveReport:
        total = max(self._total, self._stall)
        return SaveReport(self._path, self._tensors, self._nbytes, self._bytes_written, self._stall, total)

    def _take_error(self) -> BaseException:
        """For a call that raises the failure itself, and so never returns this object."""
        error, self._error = self._error, None
        _outstanding.pop(self, None)
        assert error is not None
        return error

    def _end(self, error: BaseException | None) -> None:
        self._total = time.perf_counter() - self._started
        if self._observer is not None:
            error = self._observer.ended(self._report() if self._committed else None, error)
        self._error = error
        if error is None:
            _outstanding.pop(self, None)
        self._ended.set()
        if error is None:
            self.set_result(self._report())
        else:
            self.set_exception(CheckpointError("the save failed"))  # the real one would form a cycle here


# This process's saves that are running, or whose failure has not been reported, each with its Saver's
# resources.
_outstanding: dict[PendingSave, object] = {}


def outstanding(owner: object) -> list[PendingSave]:
    return [pending for pending, own in _outstanding.copy().items() if own is owner]


def observed() -> list[tuple[PendingSave, Observer]]:
    return [(pending, pending._observer) for pending in _outstanding.copy() if pending._observer is not None]


def running() -> list[PendingSave]:
    return [pending for pending in _outstanding.copy() if not pending.done()]


def watch(pending: PendingSave, owner: object) -> list[Latch]:
    """Register a save. Return a latch for each that must commit first: its Saver's, and any to its path."""
    _outstanding[pending] = owner
    EXIT.arm()
    before = takewhile(lambda entry: entry[0] is not pending, _outstanding.copy().items())
    return [other._ended for other, own in before if own is owner or other._path == pending._path]


def take_failure(saves: list[PendingSave]) -> BaseException | None:
    """The first unreported failure among these, with a note about each other. All then count as reported."""
    ended = [pending for pending in saves if pending.done() and not pending._awaited]
    failed = [(p._path, p._error) for p in ended if p._error and _outstanding.pop(p, None) is not None]
    if not failed:
        return None
    (path, first), *others = failed
    first.add_note(printable(f"This is the failure of the background save to {path}."))
    for path, error in others:
        first.add_note(printable(f"The save to {path} failed too: {type(error).__name__}: {error}"))
    return first


def raise_earlier_failure(saves: list[PendingSave], new: PendingSave | None) -> None:
    """For a call that has just started a save, and would return `new`."""
    if failure := take_failure([earlier for earlier in saves if earlier is not new]):
        vars(failure)["pending"] = new
        failure.add_note("The save that raised it has gone ahead: it is this error's `.pending`.")
        raise failure


def _await_at_exit() -> bool:
    """Wait for every save, and print the unreported failures. Return whether there were any."""
    with suppress(KeyboardInterrupt):
        for pending in list(_outstanding):
            pending._ended.wait()
    lost = list(_outstanding)
    _outstanding.clear()
    for pending in lost:
        if pending._error is None:
            text = f"gpuckpt: the save to {printable(pending._path)} was interrupted before it was durable\n"
        else:
            text = f"gpuckpt: the save to {printable(pending._path)} failed, and nothing waited for it:\n"
            text += "".join(traceback.format_exception(pending._error))
        with suppress(Exception):  # stderr may be closed; the status must be set all the same
            sys.stderr.write(text)
    return bool(lost)


EXIT.on(_await_at_exit)
after_fork(_outstanding.clear)
