"""A manager's local tier: how its steps are tied to the run directory, at each save and at a resume."""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..._adapters.process import jax_job_rank, process_rank
from ..._api.save import Saver
from ..._core.errors import (
    CheckpointError,
    CheckpointExistsError,
    CorruptCheckpointError,
    NaNError,
    printable,
)
from ..._core.memo import lazy
from ..._core.process import shielded, spawn
from ..._store import open_store
from ..._write.pending import Observer, PendingSave, SaveReport, watch
from ..costs import Costs
from ..directory import RunDirectory
from ..generators import generators_file
from ..maintenance import tolerated
from ..pace import Work
from ..resume import Resumed
from ..stale import Evidence, Staleness
from ..timeline import StepSave, Timeline
from .folder import LocalFolder, Record
from .nodes import Nodes
from .promotion import promote
from .recovery import Found, LocalStep, find, gather
from .tier import LocalTier, Onward

_log = logging.getLogger("gpuckpt")


class ManagedTier:
    """Once a job has resumed, only background threads touch the run directory, which may be slow or gone."""

    def __init__(
        self,
        folder: str,
        group: object,
        directory: RunDirectory,
        timeline: Timeline,
        saver: Saver,
        costs: Costs,
    ) -> None:
        self.folder, self._group = LocalFolder(folder), group
        self._directory, self._timeline, self._saver, self._costs = directory, timeline, saver, costs
        self._tag, self._is_tagged, self._tagging = uuid.uuid4().hex, False, threading.Lock()
        self._passing: int | None = None  # an owed step that no rule would keep for long
        self._has_looked = False  # for this run's local steps
        self.run_is_behind = False
        """Whether the next local step must go to the run directory too."""

    @lazy
    def tier(self) -> LocalTier:
        # Each node would resume from the step that it happens to have.
        if self._group is None and (jax_job_rank() or process_rank()).size > 1:
            raise ValueError(
                "in a job of several ranks, local= needs group=, so that all resume from one step"
            )
        return LocalTier(Nodes(self.folder, self._group))

    def would_wait(self) -> bool:
        return "tier" in vars(self) and self.tier.would_wait(self._saver)

    def find(self) -> Found:
        run = self._directory.run
        return find(self.tier.nodes, run.store.path, run.read_tag)

    def go_on_from(self, resumed: Resumed) -> bool:
        """After a restore. Return whether that has made the manager a writer."""
        local, tier, self._has_looked = resumed.local, self.tier, True
        tier.reset(local.step if local else -1, [own.step for own in resumed.owed])
        # Anything but the newest local step is a step back, after which no later one may count.
        goes_on = local is not None and resumed.is_newest
        self._tag, self._is_tagged = local.record.tag if local and goes_on else uuid.uuid4().hex, goes_on
        last_due = max(step for step, _ in local.record.follows) if local else -1
        self.run_is_behind = bool(resumed.later) or (last_due > resumed.durable and last_due not in tier.owed)
        self._timeline.anchor()  # these two are read now, and kept
        self._timeline.lineage_at(0)
        # If the folder is taken, its job is alive and will put these steps in the run directory by itself.
        is_writer = bool(local and resumed.owed and self._open(local.step, quietly=True))
        for owed in resumed.owed if is_writer else ():
            self._promote(owed, tier.newest)
        self._timeline.local = tier.newest
        return is_writer

    def make_way(self, step: int) -> bool:
        """Whether a save can go through the tier. Every rank calls this."""
        if not threading.current_thread().is_alive():  # an exit handler, in which Python may start no thread
            return False
        if not self._has_looked:
            self._check_none_is_later(step)
        if step == self._timeline.local:
            # Now it is due in the run directory, and the local copy must say so, or a crash would lose it.
            self.tier.wait()
            if step in self.tier.owed:
                return False
            self.tier.reset(-1, self.tier.owed)
        return self._open(step)

    def _check_none_is_later(self, step: int) -> None:
        """For a job that has not resumed, since its first save deletes the local steps."""
        if (newest := max((own.step for own in self.find().steps), default=-1)) >= step:
            raise CheckpointExistsError(
                f"cannot save step {step}: {printable(self.folder.path)} has step {newest} of this run. Call "
                "restore_latest first and go on from its step, or delete that folder"
            )
        self._has_looked = True

    def _open(self, step: int, *, quietly: bool = False) -> bool:
        if not self.tier.is_open and self.tier.open(quietly=quietly):
            ranks, topic = self.tier.nodes.ranks, self._timeline.topic("tag")
            announce = partial(ranks.broadcast, partial(self._announce, step), topic)
            self._in_background(self._directory.run.store.path, _Chore(self._timeline), announce)
        return self.tier.is_open

    def _announce(self, step: int) -> None:
        """On rank 0: become the run's writer, and have it know this job's local steps."""
        with self._tagging:
            self._timeline.claim_in_background(step)
            if not self._is_tagged:
                self._directory.run.write_tag(self._tag.encode())
                self._is_tagged = True

    def _in_background(self, path: str, observer: Observer, work: Callable[[], Any]) -> None:
        """Do work in its turn among the saves to the run directory. If it commits, it returns the totals."""
        pending, resources = PendingSave(path, time.perf_counter(), observer), self._saver._resources()

        def run(earlier: list[Any]) -> None:
            error = None
            try:
                for latch in earlier:
                    latch.wait()
                if totals := work():
                    pending._mark_durable(*totals)
            except BaseException as failure:
                error = failure
            pending._end(error)

        shielded(lambda: spawn(partial(run, watch(pending, resources)), "gpuckpt-commit"))

    def _promote(self, owed: LocalStep, resumed_at: int) -> None:
        nodes, timeline, path = self.tier.nodes, self._timeline, self._directory.run.path(owed.step)
        with suppress(CheckpointError):  # the copy will tell what is missing
            gather(nodes, owed, data=False)
        step_save = StepSave(timeline, owed.step, None, Staleness(), Evidence(), self._costs, self.after)
        step_save.id = dict(owed.record.follows)[owed.step] or ""

        def make_way() -> None:
            self._announce(resumed_at)
            timeline.make_way(step_save, keep_old=False)

        def copy() -> tuple[int, int, int] | None:
            topic = timeline.topic("promote")
            nodes.ranks.broadcast(make_way, topic)
            try:
                return promote(nodes, owed, open_store(path, self._directory.storage_options), topic)
            except CorruptCheckpointError as error:
                if nodes.ranks.is_leader:
                    lost = "step %d never reached the run directory, and cannot be copied there: %s"
                    _log.warning(lost, owed.step, printable(str(error)))
                return None

        self._in_background(path, step_save, copy)

    def owe(self, step: int, *, lasting: bool) -> None:
        """Keep a local step until the run directory has it, or has a successor that would push it out."""
        still_owed = [n for n in self.tier.owed if n > self._timeline.newest and n != self._passing]
        self.tier.owed, self._passing = [*still_owed, step], None if lasting else step

    def after(self, step_save: StepSave) -> None:
        """A save to the run directory has ended. If its step is gone one day, someone has deleted it."""
        if step_save.durable and self._timeline.ranks.is_leader:
            with self._tagging, tolerated(f"note step {step_save.step} for the local tier"):
                if self._is_tagged:
                    self._directory.run.write_tag(f"{self._tag} {step_save.step}".encode())
        self.tidy()

    def tidy(self) -> None:
        if "tier" in vars(self):
            self.tier.tidy(self._timeline.newest)

    def save(
        self, step: int, state: object, options: dict[str, Any], onward: StepSave | None
    ) -> PendingSave | None:
        """Save locally, and from the same snapshot to the run directory if `onward` is given."""
        timeline, ranks, run = self._timeline, self.tier.nodes.ranks, self._directory.run
        follows = timeline.anchors() + ([(step, onward.id)] if onward else [])
        record = Record(run.store.path, self._tag, follows, onward is not None)

        following = None
        if onward is not None:
            # This waits for the earlier saves, so it cannot be left to the thread of one.
            if is_rolled_back := timeline.is_rolled_back(step):
                timeline.make_way(onward, keep_old=False)

            def prepare() -> None:
                if ranks.is_leader:
                    self._announce(step)
                if not is_rolled_back:
                    timeline.make_way(onward, keep_old=False)

            following = Onward(run.path(step), onward.id, onward, prepare)
        observer = _LocalStepSave(self, timeline, step, onward, self._costs)
        try:
            pending = self.tier.save(
                self._saver,
                step,
                state,
                options,
                record,
                observer,
                following,
                partial(generators_file, ranks),
            )
        except BaseException:
            observer.work.end()
            raise
        timeline.local = step
        return pending

    def close(self) -> None:
        self.folder.release()


class _Chore:
    """Observes work whose failure the manager raises as a save's."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline

    def walked(self, tensors: list[Any]) -> None:
        pass

    def ended(self, report: SaveReport | None, error: BaseException | None) -> BaseException | None:
        if error is not None:
            _log.error("the run directory cannot be written to: %s", printable(str(error)))
        return error


class _LocalStepSave(_Chore):
    def __init__(
        self, managed: ManagedTier, timeline: Timeline, step: int, onward: StepSave | None, costs: Costs
    ) -> None:
        super().__init__(timeline)
        self._managed, self._step, self._onward, self._costs = managed, step, onward, costs
        self.work: Work = costs.begin(local=True)

    def ended(self, report: SaveReport | None, error: BaseException | None) -> BaseException | None:
        if self._onward and report is not None:
            self._managed.owe(self._step, lasting=self._onward.is_lasting)
        error = self._managed.tier.ended(self._step, report, error)
        if self._onward:  # that save meets any other failure too, and reports it
            error = None
        if report is not None:
            resumes = not self.timeline.is_rolling_back
            self._costs.saved(self._step, self.work, report, local=True, resumes=resumes)
        elif error is not None:
            _log.error(
                "could not save step %d: %s: %s", self._step, type(error).__name__, printable(str(error))
            )
        if isinstance(error, NaNError):
            self.timeline.diverged = self.timeline.diverged or self
        self._managed.tidy()
        self.work.end()
        return error
