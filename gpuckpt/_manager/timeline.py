"""Tracks which step a manager is at, and follows each of its saves from the start to the pruning after it."""

import logging
import threading
import uuid
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from .._core.errors import CheckpointError, CheckpointExistsError, NaNError, StorageError, printable
from .._core.process import Latch, shielded
from .._interop.sources import recently_used
from .._write.pending import Observer, PendingSave, SaveReport, observed, take_failure
from .costs import Costs
from .directory import Anchor, RunDirectory
from .history import lineage_after
from .lineage import Lineage
from .maintenance import Maintenance, tolerated
from .policy import Retention
from .ranks import Ranks
from .stale import Evidence, Staleness

_log = logging.getLogger("gpuckpt")
# When deletions lag further behind, a save waits for them, or threads and old steps would pile up.
_MOST_PRUNINGS = 8


class Timeline:
    """Every rank has one, but only the leader changes the directory."""

    def __init__(self, directory: RunDirectory, retention: Retention, ranks: Ranks) -> None:
        self.directory, self.ranks, self._maintenance = directory, ranks, Maintenance(directory, retention)
        self.retention = retention
        self._lineage: Lineage | None = None  # found at the first save, and again after each restore
        self.current = -1  # the step that was last restored, or durably saved
        self.newest = -1  # the newest durable step, apart from those that were rolled back
        self.local = -1  # the step that was last restored from a local tier, or saved to it
        self._anchor: Anchor | None = None  # of `newest`
        self._rolled_back: frozenset[int] = frozenset()  # steps above a restored one, not yet set aside
        self.diverged: Observer | None = None  # the first to meet a NaN since the last restore
        self._prunings: dict[Latch, None] = {}  # the oldest first
        self._name = ""  # keeps its background collectives apart from those of other managers

    def saves(self) -> dict[PendingSave, Observer]:
        """This manager's saves that are running, or whose failure has not been raised yet."""
        return {p: seen for p, seen in observed() if getattr(seen, "timeline", None) is self}

    def _running(self) -> list["StepSave"]:
        return [own for own in self.saves().values() if isinstance(own, StepSave) and not own.over]

    def wait_for_saves(self) -> None:
        for pending in self.saves():
            pending._ended.wait()

    def wait(self) -> None:
        self.wait_for_saves()
        for pruning in self._prunings.copy():
            pruning.wait()

    def refresh(self) -> int:
        """Learn the newest step from the directory."""
        steps = self.directory.steps()
        if not steps:  # another tool's count, but not those above the one that was restored
            steps = [n for n in self.directory.foreign_steps() if self.current < 0 or n <= self.current]
        self.newest = max(set(steps) - self._rolled_back, default=-1)
        return self.newest

    def move_to(self, step: int, later: frozenset[int]) -> None:
        self.current, self.newest, self._rolled_back = step, step, later
        self._lineage, self._anchor, self.local = None, None, -1

    def is_rolled_back(self, step: int) -> bool:
        return step in self._rolled_back

    @property
    def is_rolling_back(self) -> bool:
        """Until a step of the new line is durable, a crash resumes the old one."""
        return bool(self._rolled_back)

    def anchor(self) -> Anchor:
        """The newest durable step. Only rank 0 knows its id."""
        if self._anchor is None:
            self._anchor = self.directory.anchor(self.newest if self.ranks.is_leader else -1)
        return self._anchor

    def anchors(self) -> list[Anchor]:
        """Each step that may be the newest after a crash."""
        running: list[Anchor] = [(own.step, own.id) for own in self._running()]  # first, as one may end
        return [self.anchor(), *running]

    def topic(self, what: str) -> str:
        """For collectives in the background. The first call is itself a collective."""
        self._name = self._name or self.ranks.broadcast(lambda: uuid.uuid4().hex)
        return f"{what} {self._name}"

    def lineage_at(self, step: int) -> Lineage:
        """What a save of this step records."""

        def find() -> dict[str, Any]:
            return lineage_after(self.directory, self.newest, restored=self.current == self.newest).to_json()

        self._lineage = self._lineage or Lineage.from_json(self.ranks.broadcast(find))
        return self._lineage.at(step, self.retention)

    def forget_divergence(self) -> None:
        """After a `NaNError` was raised and the loop restored, drop those of the saves that followed."""
        if self.diverged is not None and self.diverged not in self.saves().values():
            take_failure([pending for pending in self.saves() if isinstance(pending._error, NaNError)])
        self.diverged = None

    def is_new(self, step: int, *, saving: bool = False) -> bool:
        """False for the step just saved or restored. Any other old one is an error.

        With `saving`, the step just saved or restored is an error too if another job has gone beyond it.
        """
        running = [step_save.step for step_save in self._running()]  # first, since one may end meanwhile
        if step < self.local:
            raise self._too_late(step, self.local, is_own=True)
        if step == max([self.current, *running]) and not (saving and self.newest > step):
            return False
        if step <= (latest := max([self.newest, *running])):
            raise self._too_late(step, latest, is_own=latest <= max([self.current, *running]))
        return True

    def _too_late(self, step: int, latest: int, *, is_own: bool) -> CheckpointExistsError:
        advice = (
            "Steps must rise; to go back on purpose, call restore_latest(state, step=...)"
            if is_own
            else "Call restore_latest first and go on from its step, or use another directory"
        )
        where = printable(self.directory.run.store.path)
        return CheckpointExistsError(
            f"cannot save step {step}: {where} is already at step {latest}. {advice}"
        )

    def claim(self, step: int) -> None:
        """Become the run's writer, if `step` is still new once nobody else can write."""

        def check() -> int:
            self.refresh()
            self.is_new(step, saving=True)
            return self.newest

        def claim() -> tuple[int, str]:
            shielded(partial(self._maintenance.claim, check))
            return self.newest, uuid.uuid4().hex

        newest, name = self.ranks.broadcast(claim)
        if not self._name:  # otherwise saves are running, and know better
            self.newest, self._name = newest, name

    def claim_in_background(self, step: int) -> None:
        """As `claim`, for rank 0 alone, once later steps may be on their way."""

        def check() -> int:
            if (newest := max(set(self.directory.steps()) - self._rolled_back, default=-1)) > step:
                raise self._too_late(step, newest, is_own=False)
            return newest

        self._maintenance.claim(check)

    def release(self) -> None:
        self._maintenance.release()

    def make_way(self, step_save: "StepSave", *, keep_old: bool) -> None:
        """Set aside what stands where the save is to go. With `keep_old`, even the step that it replaces."""
        step = step_save.step
        for pruning in list(self._prunings.copy())[:-_MOST_PRUNINGS]:
            pruning.wait()
        if step in self._rolled_back:
            self.wait_for_saves()  # one of them may be moving it
        if not self.ranks.is_leader:
            return
        in_the_way = keep_old or step in self._rolled_back
        with suppress(StorageError):  # if it lasts, the save will tell of it
            in_the_way = in_the_way or self._maintenance.obstructed(step)
        if in_the_way:
            # Raising here would leave the other ranks waiting in the save, so let the save itself fail.
            with (
                nullcontext() if self.ranks.alone else tolerated(f"set aside {self.directory.run.path(step)}")
            ):
                shielded(partial(step_save.displace, self._maintenance))

    def finalize(self, step_save: "StepSave") -> str | None:
        """After a commit, make it the step that resumes. Return why its state is stale, if it is."""
        step = step_save.step

        def finalize() -> str | None:
            # Ascending, so that a crash on the way leaves the old line's last step to resume, as before.
            for old in sorted(self._rolled_back):
                self._maintenance.set_aside(old)
                self._rolled_back -= {old}
            self._maintenance.check_newest(step)
            fault, names = step_save.evidence
            if names and 0 <= self.current < step and self.directory.has(self.current):
                with tolerated(f"compare step {step} with the step before"):
                    before, after = map(self.directory.source, (self.current, step))
                    fault = step_save.staleness.compare(names, before, after)
            return fault

        self._maintenance.history.forget(step)
        recently_used.append(self.directory.run.path(step))
        self.newest, self._anchor = step, (step, step_save.id)
        self._rolled_back -= {step}
        fault = self.ranks.broadcast(finalize, self.topic("finalize"))
        self.current, self._rolled_back = step, frozenset()
        return fault

    def prune(self, lineage: Lineage, then: Callable[[], None], *, together: bool) -> None:
        """Delete old steps in the background. `together` lets the other ranks wait for that too."""
        newest, done = self.current, Latch()

        def prune() -> None:
            self._maintenance.prune(newest, lineage, {step_save.base for step_save in self._running()})

        def work() -> None:
            try:
                with tolerated(f"delete the old steps in {self.directory.run.store.path}"):
                    if together:
                        self.ranks.broadcast(prune, self.topic("prune"))
                    elif self.ranks.is_leader and not self._rolled_back:
                        prune()
            finally:
                then()
                del self._prunings[done]
                done.set()

        self._prunings[done] = None
        if (
            not threading.main_thread().is_alive()
        ):  # nothing would wait for a thread, and its end may abort Python
            return work()
        try:
            threading.Thread(target=work, name="gpuckpt-prune", daemon=False).start()
        except RuntimeError:  # the interpreter is exiting
            work()


class StepSave:
    """One save of a step. The `Saver` calls `walked` and `ended`, as on any observer."""

    def __init__(
        self,
        timeline: Timeline,
        step: int,
        base: int | None,
        staleness: Staleness,
        evidence: Evidence,
        costs: Costs,
        then: Callable[["StepSave"], None] | None,
    ) -> None:
        self.timeline, self.step, self.base, self.lineage = timeline, step, base, timeline.lineage_at(step)
        self.staleness, self.evidence = staleness, evidence
        self.id, self.work, self._costs, self._then = uuid.uuid4().hex, costs.begin(local=False), costs, then
        self.warning: str | None = None
        self.over = self.durable = False
        self.is_lasting = True  # whether a rule may keep it once there are newer steps
        self._lock = threading.Lock()
        self._put_back: Callable[[], None] | None = None

    def displace(self, maintenance: Maintenance) -> None:
        with self._lock:
            if not self.over and (name := maintenance.set_aside(self.step)):
                self._put_back = partial(maintenance.put_back, self.step, name)

    def finish(self) -> None:
        """Unless the save has committed, put back what was set aside for it."""
        with self._lock:
            put_back, self._put_back, self.over = self._put_back, None, True
            if put_back:
                put_back()

    def walked(self, tensors: list[Any]) -> None:
        self.warning = self.staleness.same_arrays(tensors)

    def ended(self, report: SaveReport | None, error: BaseException | None) -> BaseException | None:
        fault = None
        if report is not None:
            self._put_back = None
            try:
                fault = self.timeline.finalize(self)
                self.durable = True
                self._costs.saved(self.step, self.work, report, local=False)
            except Exception as failure:
                error = failure
        self.finish()
        if self._then:
            self._then(self)
        if fault:  # such a step supersedes no other, so nothing is deleted
            error = CheckpointError(f"step {self.step} is saved, but {fault}")
            _log.error("%s", error)
            self.work.end()
            return error
        if isinstance(error, NaNError):
            self.timeline.diverged = self.timeline.diverged or self
        if error is not None:
            _log.error(
                "could not save step %d: %s: %s", self.step, type(error).__name__, printable(str(error))
            )
        # After a failure too, or the base that was kept for this save would stay until the next.
        if self.durable or self.base not in (None, self.timeline.current):
            self.timeline.prune(self.lineage, self.work.end, together=self.durable)
        else:
            self.work.end()
        return error
