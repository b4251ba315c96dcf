"""What a call of the manager's `save` does: whether it saves, to which place, and with which options."""

import math
import warnings
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, cast

from .._api.save import Saver
from .._core.errors import CheckpointError, printable
from .._core.process import Owner, shielded
from .._write.options import SaveOptions
from .._write.pending import PendingSave, outstanding, raise_earlier_failure, take_failure
from .._write.request import BaseIfAny
from .costs import Costs
from .directory import RunDirectory, step_file
from .due import Due
from .generators import generators_file
from .lineage import Lineage
from .local.managed import ManagedTier
from .policy import Metrics, parse_metrics
from .replacing import plan_replacement
from .resume import Resumed
from .stale import Staleness
from .timeline import StepSave, Timeline


class Saving:
    def __init__(
        self,
        timeline: Timeline,
        due: Due,
        costs: Costs,
        saver: Saver,
        options: dict[str, Any],
        local: ManagedTier | None,
        *,
        incremental: bool,
    ) -> None:
        self._timeline, self._due, self._costs, self._saver, self._local = timeline, due, costs, saver, local
        self._directory, self._retention, self._ranks = timeline.directory, timeline.retention, timeline.ranks
        self._options, self._incremental, self._staleness = options, incremental, Staleness()
        self._metadata: dict[Any, Any] = {}  # of the step last saved or restored
        self._highest_seen: int | None = None  # a step above this is new, with no need to list
        self._last_called: int | None = None
        self._writer: Owner | None = None
        self.preempted = self._prepared = self._has_claimed = False

    @property
    def has_begun(self) -> bool:
        return self._writer is not None

    @property
    def is_here(self) -> bool:
        """False in a forked child of the writer, which has none of its threads."""
        return self._writer is None or self._writer.is_here

    def go_on_from(self, resumed: Resumed, step: int, directory: RunDirectory) -> None:
        """After a restore of this step, or of none, from the run directory or the local one."""
        self._highest_seen, self._last_called, self._staleness = step, step, Staleness()
        self._timeline.move_to(resumed.durable, resumed.later)
        self._timeline.forget_divergence()
        self._due.saved(self._age(resumed.durable))
        self._costs.restored(step, resumed.durable)
        if resumed.status is not None:
            self._metadata = dict(resumed.status.metadata)
            if evaluations := self._due.evaluations:
                evaluations.start_at(
                    step, scored=self._ranks.broadcast(partial(self._is_ranked, directory, step))
                )
        if self._local and self._local.go_on_from(resumed):
            self._writer = self._writer or Owner()
        if resumed.local and resumed.durable < 0 and not resumed.owed:
            # Or jobs that are each shorter than `every_seconds` would never save to the run directory.
            self._due.saved(math.inf)

    def call(
        self, step: int, state: object, metrics: object, metadata: object, force: bool
    ) -> PendingSave | None:
        is_repeat = step == self._last_called
        self._costs.enter(is_repeat=is_repeat)
        try:
            pending = self._save_if_due(step, state, metrics, metadata, force, is_repeat)
        finally:
            self._costs.leave()
        self._last_called = step  # a call that has raised may be made again
        return pending

    def _save_if_due(
        self, number: int, state: object, metrics: object, metadata: object, force: bool, is_repeat: bool
    ) -> PendingSave | None:
        new = (self._highest_seen is not None and number > self._highest_seen) or self._is_new(number)
        signalled, scheduled, scored = self._due.reasons(number, new, metrics, metadata)
        asked = force or scored
        if not new and (asked or signalled):
            self.wait()
            new = self._is_new(number)  # it is new again if its save has failed
        if new and not (asked or signalled or scheduled):
            # A second call for one step may come in the middle of the next, as gradients accumulate.
            if is_repeat or not self._is_extra_save_due(number):
                self._prepare(state)
                return None
            if self._local and not self._local.run_is_behind:
                self._save_locally(number, state, metadata)
                return None
        if new or asked:
            options = self._options_for(metadata, replacing=not new)
            numbers = self._gather_metrics(metrics, metadata, signalled)
            local = self._open_local(number) if new and not signalled else None
            if local is None:
                self._become_writer(number)
            if new:
                return self._save(number, state, numbers, options, signalled, local=local)
            best = self._retention.best
            if plan := plan_replacement(self._directory, self._ranks, number, state, numbers, best, force):
                options |= plan.options
                return self._save(number, state, plan.metrics, options, signalled, keep_old=plan.keep_old)
        if signalled:  # this step is durable already
            self._mark_preempted()
            self.raise_failure()
        else:
            self._prepare(state)
        return None

    def _is_extra_save_due(self, step: int) -> bool:
        """Whether `local_every` or the budget asks for a save. With a local tier, it is a local one."""
        budget, local, schedule = self._costs.budget, self._local, self._due.schedule
        if local and step <= self._timeline.local:
            return False
        if self._due.local_schedule.includes(step):
            return True
        if budget is None:
            return False
        steps_left = min(schedule.steps_left(step), self._due.local_schedule.steps_left(step))
        return budget.is_due(self._would_wait, steps_left, self._due.seconds_left)

    def _would_wait(self) -> bool:
        if self._local:
            return self._local.would_wait()
        return not all(pending.done() for pending in outstanding(self._saver._resources()))

    def _open_local(self, step: int) -> ManagedTier | None:
        """The local tier, if this step can go there."""
        if self._local is None:
            return None
        self._check_process()
        if not self._local.make_way(step):
            return None
        self._writer = self._writer or Owner()
        return self._local

    def _save_locally(self, step: int, state: object, metadata: object) -> None:
        options = self._options_for(metadata, replacing=False)
        if local := self._open_local(step):
            self._add_step_file(options, {}, self._timeline.lineage_at(step))
            local.save(step, state, options, None)
            self._highest_seen = max(step, self._highest_seen or 0)
            raise_earlier_failure(list(self._timeline.saves()), None)

    def _add_step_file(self, options: dict[str, Any], metrics: Metrics, lineage: Lineage) -> None:
        if self._ranks.is_leader:
            options["files"] = {**(options.get("files") or {}), **step_file(metrics, lineage)}

    def _prepare(self, state: object) -> None:
        """Make the buffers at the first call that is not due, when the optimizer has made its state."""
        if not self._prepared and self._writer is None:
            self._prepared = True
            with suppress(Exception):  # the state may not be whole yet, and a save would say so
                self._saver.prepare(state, **self._options)

    def _is_new(self, step: int) -> bool:
        def look_up() -> tuple[bool, int, float | None]:
            newest = self._timeline.refresh() if self._writer is None else self._timeline.newest
            return (
                self._timeline.is_new(step),
                newest,
                self._age(newest) if self._highest_seen is None else None,
            )

        new, newest, age = self._ranks.broadcast(look_up)
        self._highest_seen = max(newest, self._highest_seen or 0)
        self._due.saved(age)
        return new

    def _age(self, step: int) -> float | None:
        wanted = step >= 0 and self._due.schedule.seconds is not None and self._ranks.is_leader
        return self._directory.age(step) if wanted else None

    def _options_for(self, metadata: object, *, replacing: bool) -> dict[str, Any]:
        options = dict(self._options)
        if replacing and self._metadata:
            options["metadata"] = {**(options.get("metadata") or {}), **self._metadata}
        if metadata is not None:
            if not isinstance(metadata, Mapping):
                raise TypeError(f"metadata must be a dict, not {type(metadata).__name__}")
            options["metadata"] = {**(options.get("metadata") or {}), **metadata}
        return options

    def _gather_metrics(self, metrics: object, metadata: object, signalled: bool) -> Metrics:
        best = self._retention.best

        def local() -> dict[str, float]:
            numbers = {} if metrics is None else parse_metrics(metrics)
            score = best.score(metadata) if best else None
            return numbers if best is None or score is None else {best.metric: score} | numbers

        if not best:
            return local()
        # In a pipeline only the last stage knows the loss. The lowest rank with a value gives it.
        numbers: Metrics = self._ranks.reduce(local, lambda every: dict(ChainMap(*every)))
        # A misspelled name would rank no step, and have the best ones deleted.
        if numbers and best.metric not in numbers and not signalled:
            raise ValueError(
                f"keep_best ranks by {best.metric!r}, but metrics has only {list(numbers)}; pass that "
                "one, or no metrics for a step that is not to be ranked"
            )
        return numbers

    def _save(
        self,
        step: int,
        state: object,
        metrics: Metrics,
        options: dict[str, Any],
        signalled: bool,
        *,
        keep_old: bool = False,
        local: ManagedTier | None = None,
    ) -> PendingSave:
        timeline = self._timeline
        base = timeline.newest if self._incremental and timeline.newest >= 0 else None
        if base is not None:
            options["base"] = BaseIfAny(self._directory.run.path(base))
        evidence = self._staleness.look(step, state)
        then = self._local.after if self._local else None
        step_save = StepSave(timeline, step, base, self._staleness, evidence, self._costs, then)
        step_save.is_lasting = self._retention.may_keep(step, metrics)
        self._add_step_file(options, metrics, step_save.lineage)
        self._highest_seen = max(step, self._highest_seen or 0)
        try:
            if local:
                pending = local.save(step, state, options, step_save)
                assert pending is not None
            else:
                timeline.make_way(step_save, keep_old=keep_old)
                pending = self._saver._start(
                    self._directory.run.path(step),
                    state,
                    cast(SaveOptions, options),
                    block=signalled,
                    observer=step_save,
                    id=step_save.id,
                    joined_files=partial(generators_file, self._ranks),
                )
            if self._local:
                raise_earlier_failure(list(timeline.saves()), pending)
        finally:
            if step_save in timeline.saves().values() or step_save.durable:  # it has gone ahead
                self._due.saved(step_save.work.age)
                self._metadata = dict(options.get("metadata") or {})
                if self._local:
                    self._local.run_is_behind = False
            else:
                shielded(step_save.finish)
                step_save.work.end()
            if signalled and step_save.durable:
                self._mark_preempted()
        if step_save.warning:
            warnings.warn(step_save.warning, stacklevel=5)
        return pending

    def _check_process(self) -> None:
        if not self.is_here:
            where = printable(self._directory.run.store.path)
            raise CheckpointError(f"the manager that writes to {where} belongs to the parent process")

    def _become_writer(self, step: int) -> None:
        self._check_process()
        if not self._has_claimed:
            self._timeline.claim(step)
            self._writer, self._has_claimed = self._writer or Owner(), True

    def _mark_preempted(self) -> None:
        self.preempted, self._due.listener.heard = True, False

    def _is_ranked(self, directory: RunDirectory, step: int) -> bool:
        info, best = directory.info(step), self._retention.best
        return bool(info and best and best.rank({step: info.metrics}))

    def wait(self) -> None:
        if self.is_here:
            self._timeline.wait()

    def raise_failure(self) -> None:
        if failure := take_failure(list(self._timeline.saves())):
            raise failure
