"""Runs a trainer's saves, and the deletions and renames that must follow them, in order.

Trainers delete the old checkpoint as soon as they have asked for the new one. Here that waits for the commit.
"""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import gpuckpt

from .._core.budget import free_memory, local_ranks
from .._core.process import after_fork
from .._interop.sources import before_open
from .._write.options import PathLike, SaveOptions, check_save_options
from ._frequent import Frequent, Settings
from ._overlap import Overlap

_OPTIONS = ("chunks", "compression", "max_shard_bytes", "overlap", "pack_below", "progress", "reject_nan")
_log = logging.getLogger("gpuckpt")


def _spare() -> gpuckpt.Saver:
    """A second Saver. It names its caps, or it would share the first one's buffers and GPU memory."""
    least = 64 << 20
    return gpuckpt.Saver(host_memory=max(free_memory() // local_ranks() // 2, least), device_memory=least)


def _is_torn(error: BaseException) -> bool:
    """Whether tensors changed under an overlapped save. Other ranks hear only the error's class and text."""
    return isinstance(error, gpuckpt.CheckpointError) and "changed while overlap=True" in str(error)


class Queue:
    def __init__(self, saver: gpuckpt.Saver | None, options: Mapping[str, Any], settings: Settings) -> None:
        # Check now, since the first checkpoint may be hours away.
        if not isinstance(options, Mapping):
            raise TypeError(f"save_options takes a dict, not {type(options).__name__}")
        for name in options.keys() - set(_OPTIONS):
            raise TypeError(f"a trainer's saves have no option {name!r}; they take {', '.join(_OPTIONS)}")
        if (overlap := options.get("overlap")) not in (True, False, None):
            raise TypeError(f"a trainer's overlap takes True, False or None, not {overlap!r}")
        check_save_options(cast(SaveOptions, {**options, "overlap": False}))
        if saver is not None and not isinstance(saver, gpuckpt.Saver):
            raise TypeError(f"saver takes a gpuckpt.Saver, not {type(saver).__name__}")
        self._given, self._options, self.settings = saver, dict(options), settings
        self._reset()

    def _reset(self) -> None:
        self._savers: dict[bool, gpuckpt.Saver] = {}  # by whether it is the second, for a step's second save
        self._jobs: list[tuple[str, bool, Future[None]]] = []  # the path, whether it is a save, its end
        self._making: list[tuple[str, Future[None]]] = []  # the jobs that a reader of their path waits for
        self._failures: list[BaseException] = []
        self._may_delete = True  # false from a failure until it is raised and a new save commits
        self.frequent: Frequent | None = None  # during a training run, if the settings ask for it
        self.is_saving_locally = False
        self.start_training()
        _queues.add(self)

    def start_training(self) -> None:
        self.overlap = Overlap(self._options.get("overlap"))
        self._overlapped: list[Future[None]] = []  # overlapped saves that `torn` has not reported yet
        self._torn: list[BaseException] = []
        self._postponed: list[tuple[str, Callable[[], object]]] | None = None  # a list after a torn save

    def __reduce__(self) -> Any:
        return Queue, (
            self._given,
            self._options,
            self.settings,
        )  # launchers pickle the trainer for their workers

    @contextmanager
    def locally(self) -> Iterator[None]:
        """In this block, a save goes to the local tier, whatever its path."""
        self.is_saving_locally = True
        try:
            yield
        finally:
            self.is_saving_locally = False

    def is_busy(self) -> bool:
        """Whether the trainer's newest checkpoint may yet change. It raises a save's failure."""
        if self._failures:
            self.wait()
        return self._postponed is not None or not all(end.done() for _, _, end in self._jobs)

    def _saver(self, spare: bool) -> gpuckpt.Saver:
        if self._given is None and spare not in self._savers:
            self._savers[spare] = _spare() if spare else gpuckpt.Saver()
        return self._given or self._savers[spare]

    def save(self, path: str, state: object, *, block: bool, again: bool = False, **options: Any) -> None:
        """Start a save that overwrites. An earlier failure is raised only then, so it costs no save.

        `again` is for a second checkpoint of one step, which would stall for the whole write of the first.
        The user's own `overlap` option is for the caller to weigh, with `Overlap.allows`.
        """
        if self.frequent is None:
            self._save(path, state, block, again, options)
        elif self.is_saving_locally:
            self.frequent.save_locally(
                self._saver(False), state, {**self._options, **options, "overlap": False}
            )
        else:
            with self.frequent.trainers_save() as work:
                self._save(path, state, block, again, options).add_done_callback(lambda _: work.end())

    def _save(
        self, path: str, state: object, block: bool, again: bool, options: dict[str, Any]
    ) -> Future[None]:
        self._join([end for other, is_save, end in self._jobs if block or (other == path and not is_save)])
        overlap = not block and options.get("overlap", False)
        options = {**self._options, **options, "overwrite": True, "overlap": overlap}
        spare = again and not block and self._given is None and options.get("progress") is not True
        saver = self._saver(spare)
        if spare:
            options["progress"] = self._commit_in_turn(options.get("progress"))
        pending: gpuckpt.PendingSave | None = None
        try:
            if block:
                saver.save(path, state, **options)
            else:
                pending = saver.save_async(path, state, **options)
        except BaseException as error:
            if (pending := getattr(error, "pending", None)) is None:
                self._add(path, False, partial(setattr, self, "_may_delete", False))  # in its turn
                raise
            self.drain()
            if error not in self._failures + self._torn:  # of somebody else who uses this Saver
                self._failures.append(error)

        by_default = bool(overlap) and self.overlap.forced is None
        end = self._add(path, True, partial(self._commit, pending, by_default))
        self.hold_readers(path, end)
        if overlap and pending is not None:
            self.overlap.unfenced.append(pending)
        if by_default:
            self._overlapped.append(end)
        if block or self._failures:
            self.wait()
        return end

    def _commit(self, pending: gpuckpt.PendingSave | None, overlapped_by_default: bool) -> None:
        could_delete, self._may_delete = self._may_delete, False
        try:
            if pending is not None:
                pending.wait()
        except BaseException as error:
            if not (overlapped_by_default and _is_torn(error)):
                raise
            # The user did not ask for overlap, so it must not end the job.
            _log.warning("the checkpoint will be saved again, and overlap is off from now on: %s", error)
            self.overlap.switch_off("a save was torn")
            self._torn.append(error)
            self._postponed, self._may_delete = self._postponed or [], could_delete
        else:
            self._may_delete = not self._failures

    def torn(self, *, wait: bool) -> bool | None:
        """Whether a save that was overlapped by default has been torn. None while one is still running.

        If so, the caller saves again, and then calls `catch_up`. Until then nothing is deleted.
        """
        if not (wait or all(end.done() for end in self._overlapped)):
            return None
        self._join(self._overlapped)
        self._overlapped = []
        return self._postponed is not None

    def catch_up(self, *, skip: bool = False) -> None:
        """Queue again the work that followed a torn save, or `skip` it."""
        self.drain()
        postponed, self._postponed = self._postponed or [], None
        for path, action in () if skip else postponed:
            self.then(path, action)

    def _commit_in_turn(self, progress: Any) -> Callable[[int, int], None]:
        """Two Savers commit in any order, but `last.ckpt` may name the save before it as the best."""
        earlier = [end for _, is_save, end in self._jobs if is_save]

        def report(done: int, total: int) -> None:
            if done == total:  # as it is at the last call, just before the commit
                self._join(earlier)
            if progress:
                progress(done, total)

        return report

    def then(self, path: str, action: Callable[[], object]) -> Future[None]:
        """Have `action` change `path`, after all that came before, and only if all of that succeeded."""

        def act() -> None:
            if self._postponed is not None:
                self._postponed.append((path, action))
            elif self._may_delete:
                self._may_delete = False
                action()
                self._may_delete = True
            else:
                _log.warning("%r is left as it is, because of a failure before", path)

        return self._add(path, False, act)

    def hold_readers(self, path: str, end: Future[None]) -> None:
        """Until `end`, whoever opens `path` in this process waits."""
        self._making = [*(job for job in self._making if not job[1].done()), (path, end)]

    def _add(self, path: str, is_save: bool, work: Callable[[], None]) -> Future[None]:
        end: Future[None] = Future()
        running = [job for job in self._jobs if not job[2].done()]

        def run() -> None:
            try:
                self._join([earlier for _, _, earlier in running])
                work()
            except BaseException as error:
                # The process may end before anybody asks.
                _log.error("%r could not be %s: %s", path, "saved" if is_save else "cleared", error)
                error.add_note(f"This happened in the background, at {path!r}.")
                self._failures.append(error)
            finally:
                end.set_result(None)

        # A thread for each job holds no lock that a signal handler, which may save too, could meet.
        threading.Thread(target=run, name="gpuckpt-trainer").start()
        self._jobs = [*running, (path, is_save, end)]
        return end

    @staticmethod
    def _join(ends: list[Future[None]]) -> None:
        for end in ends:
            end.result()

    def drain(self, path: str | None = None) -> None:
        """Wait for the work on `path`, or for all. A failure is kept for the next `save` or `wait`."""
        self._join([end for other, _, end in self._jobs if path in (None, other)])

    def wait(self) -> None:
        self.drain()
        failures, self._failures = self._failures, []
        if failures:
            raise failures[0]

    def close(self) -> None:
        """As `wait`, and free the buffers until the next save."""
        self.catch_up(skip=True)
        self.overlap.fence()
        try:
            self.stop_frequent()
        finally:
            while self._savers:
                self._savers.popitem()[1].close()
            self.wait()

    def stop_frequent(self) -> None:
        frequent, self.frequent = self.frequent, None
        if frequent is not None:
            frequent.close()


_queues: weakref.WeakSet[Queue] = weakref.WeakSet()


def wait_for_all() -> None:
    for queue in list(_queues):
        queue.wait()


def _resolved(path: PathLike) -> str:
    text = os.fsdecode(path).removeprefix("file://")
    return text.rstrip("/") if "://" in text else os.path.realpath(os.path.expanduser(text))


def wait_for_path(path: PathLike) -> None:
    """Wait for the saves to this checkpoint or run. A trainer's save gives its caller nothing to wait on."""
    if threading.current_thread().name.startswith("gpuckpt"):  # it may be a part of such a save
        return
    for queue in list(_queues):
        for other, end in queue._making:
            if not end.done() and _resolved(path) in (_resolved(other), _resolved(os.path.dirname(other))):
                end.result()


def _forget_the_parents_work() -> None:
    for queue in list(_queues):
        queue._reset()


after_fork(_forget_the_parents_work)
before_open.append(wait_for_path)
