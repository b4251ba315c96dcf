"""Everything that changes a run's directory, apart from the saves themselves.

It runs off the main thread, where no Ctrl-C or signal handler cuts in.
"""

import logging
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress

from .._core.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    printable,
)
from .._core.process import finalize
from .._read.root import inventory
from .._store import in_bucket
from .directory import RunDirectory
from .divergence import some_keys
from .history import History, Steps, before_divergence, deletable, metrics_of
from .lineage import Lineage
from .policy import Retention

_log = logging.getLogger("gpuckpt")
_SUSPICIOUS = 3  # equal steps in a row; two are common, as with a forced save at the end


@contextmanager
def tolerated(doing: str) -> Iterator[None]:
    """An old step that will not go is no reason to stop training. The next save tries again."""
    try:
        yield
    except Exception as error:
        _log.warning("could not %s: %s", printable(doing), printable(str(error)))


class Maintenance:
    """Locks the run, and deletes and sets aside its steps, one change at a time."""

    def __init__(self, directory: RunDirectory, retention: Retention) -> None:
        self._directory, self._run, self._retention = directory, directory.run, retention
        self._lock = threading.Lock()
        self.history = History(directory)
        self._previous = -1  # the newest step at the last look
        self._identical: dict[int, int] = {}  # the last steps with equal tensors, and their digest
        self._reported: dict[str, object] = {}
        self._needs_sweep, self._is_claimed = True, False
        self._existing: set[int] | None = None  # in a bucket, the steps that had files at the start
        # A manager that is dropped unclosed must not keep out the next one.
        finalize(self, self._run.unlock, at_exit=True)

    def claim(self, check: Callable[[], int]) -> None:
        """Take the lock and clear stale files, unless `check` raises. It returns the newest step."""
        with self._lock:
            if self._is_claimed:
                return
            self._directory.check_links()
            self._run.lock()
            with ExitStack() as on_failure:
                on_failure.callback(self._run.unlock)
                self._previous = newest = check()
                if newest < 0:  # a loop that asks `latest_step` never calls `restore_latest`
                    self._directory.check_nothing_is_lost()
                # In a bucket, a look before each save would add a round trip to the stall.
                if in_bucket(self._run.store):
                    self._existing = {step for step, _ in self._run.store.steps()}
                on_failure.pop_all()
            self._is_claimed = True
            self._needs_sweep = self._run.sweep(inventory, newest)

    def release(self) -> None:
        with self._lock:
            self._run.unlock()

    def obstructed(self, step: int) -> bool:
        return (self._existing is None or step in self._existing) and self._run.obstructed(step, inventory)

    def set_aside(self, step: int) -> str | None:
        with self._lock:
            return self._set_aside(step)

    def _set_aside(self, step: int) -> str | None:
        self.history.forget(step)
        try:
            name = self._run.set_aside(step, inventory)
        except CheckpointNotFoundError:
            return None
        _log.warning("moved step-%d in %s to %s", step, printable(self._run.store.path), name)
        return name

    def put_back(self, step: int, name: str) -> None:
        with self._lock, tolerated(f"move {name} back to {self._run.path(step)}"):
            self._run.put_back(step, name, inventory)

    def check_newest(self, step: int) -> None:
        """Raise if a later step has appeared. In a bucket no lock keeps a second writer out."""
        later: list[int] = []
        with suppress(CheckpointError):
            later = self._directory.steps(above=step)
        if later:
            raise CheckpointExistsError(
                f"step {step} was saved, but step {later[-1]} has appeared in "
                f"{printable(self._run.store.path)} and would resume instead: another job is writing there"
            )

    def prune(self, newest: int, lineage: Lineage, bases: Collection[int | None]) -> None:
        """Delete what is not kept, of the steps up to the durable `newest`. Saves are reading `bases`."""
        with self._lock:
            if self._needs_sweep:
                self._needs_sweep = self._run.sweep(inventory, newest)
            for step in self._deletable(newest, lineage):
                if step not in bases:
                    with tolerated(f"delete {self._run.path(step)}"):
                        self._delete(step)

    def _deletable(self, newest: int, lineage: Lineage) -> list[int]:
        # Where nothing is deleted, the last two steps are enough to report a divergence.
        listed = sorted({self._previous, newest}) if self._retention.keeps_all else self._directory.steps()
        steps, self._previous = [step for step in listed if 0 <= step <= newest], newest
        members = self.history.members(steps, lineage)
        self._report(newest, members, [step for step in steps if step not in members])
        return deletable(members, lineage, self._retention)

    def _report(self, newest: int, members: Steps, others: list[int]) -> None:
        """Log why steps stay that the rules alone would delete, and what is wrong with the newest."""
        where, retention = printable(self._run.store.path), self._retention
        if sound := before_divergence(members):
            last = max(sound)
            text = f"step {newest} in {where} holds NaN or infinity in {some_keys(sound[last])}"
            self._warn_once("nan", last, f"{text}; step {last} is the last from before that, and is kept")
        if others and not retention.keeps_all:
            text = f"the steps up to {others[-1]} in {where} are kept, since this job is not known to descend"
            self._warn_once("others", None, f"{text} from them; gpuckpt.remove deletes a step")
        if (
            (best := retention.best)
            and len(members) > (retention.last or 1)
            and not best.rank(metrics_of(members))
        ):
            text = f"keep_best ranks by {best.metric!r}, which no step in {where} has yet"
            self._warn_once("unranked", None, f"{text}; give it to save in metrics=")
        if (saved := members.get(newest)) and saved.contents is not None:
            self._identical = {step: same for step, same in self._identical.items() if same == saved.contents}
            self._identical[newest] = saved.contents
            if len(self._identical) >= _SUSPICIOUS:
                text = f"the last {_SUSPICIOUS} steps in {where} have the same tensors; if the loop rebinds"
                self._warn_once("alike", None, f"{text} them, build the state anew for each save")
                self._identical.clear()

    def _warn_once(self, topic: str, subject: object, text: str) -> None:
        """Log a topic again only when its subject changes, and not after every save."""
        if topic not in self._reported or self._reported[topic] != subject:
            self._reported[topic] = subject
            _log.warning("%s", text)

    def _delete(self, step: int) -> None:
        self.history.forget(step)
        try:
            with suppress(CheckpointNotFoundError):
                self._run.remove(step, inventory)
        except CorruptCheckpointError:
            # With its root unreadable, its files cannot be told from the user's.
            self._set_aside(step)
