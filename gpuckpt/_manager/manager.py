"""`CheckpointManager` and its public methods."""

import os
import sys
import warnings
from collections import ChainMap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from inspect import signature
from typing import Any, Self, SupportsIndex, cast

from .._api.restore import RestoreStatus, watch_for_unread
from .._api.save import Saver
from .._core.errors import CheckpointError, printable
from .._core.process import Owner, shielded
from .._state.literals import literals_in_call
from .._state.structure import follow_loaders
from .._store import open_run
from .._write.options import PathLike, SaveOptions, check_save_options
from .._write.pending import PendingSave, outstanding, raise_earlier_failure, take_failure
from .._write.request import BaseIfAny
from .budget import Budget, parse_overhead
from .costs import Costs
from .directory import STEP_FILE, RunDirectory, step_file
from .due import Due
from .generators import GENERATORS_FILE, generators_file, restore_generators
from .history import History, metrics_of
from .lineage import Lineage
from .local.folder import RECORD_FILE, resolve
from .local.managed import ManagedTier
from .policy import Metrics, Retention, parse_metrics, parse_schedules, parse_step
from .ranks import ranks_of
from .replacing import plan_replacement
from .resume import resume
from .signals import Listener, parse_signals
from .stale import Staleness
from .timeline import StepSave, Timeline


class CheckpointManager:
    """Keeps a run's checkpoints in `directory`, as `step-<n>`. It only reads until its first save.

    With no `every`, `every_seconds` or `overhead`, each call of `save` saves. With no `keep`, `keep_every` or
    `keep_best`, every step stays. These always stay: the newest step, the last from before a tensor went
    NaN or infinite, what an earlier job's `keep_every` or `keep_best` kept, and steps that this job does not
    descend from.

    Each step also keeps the global random generators, unless its state has an `RNGState`.

    Args:
        directory: a path, or a bucket's URL.
        every: save at multiples of this step.
        every_seconds: save when the last save is this old; seconds, or a `timedelta`.
        overhead: the share of training time that saves may cost, such as 0.01. The manager then saves as
            often as that and the storage allow. With `local`, this governs the local saves.
        local: a folder in memory or on the node's own disk, such as `"/dev/shm/run"`. It holds the newest
            step, which `restore_latest` takes after the process has died.
        local_every: save to `local` at multiples of this step. With neither this nor `overhead`, at each.
        keep: keep the last so many steps.
        keep_every: keep the multiples of this step.
        keep_best: keep the best by a metric, such as `("loss", "min", 2)`.
        on_signal: signals, or their names, that ask for a last save, which then sets `preempted`.
        incremental: make the newest durable step each save's `base`, so that only what changed is written.
        saver: a `Saver` to use and leave open. By default the manager has its own.
        **save_options: those of `gpuckpt.save` but `overwrite`, for every save. `storage_options` and
            `group` go to restores too. With `group`, every rank makes the same calls to `save` and
            `restore_latest`.

    Raises:
        TypeError: an argument has the wrong type, or is no option of a save.
        ValueError: an argument has a wrong value.

    Example:
        ```python
        import gpuckpt
        import numpy as np

        state = {"weights": np.zeros(4)}
        with gpuckpt.CheckpointManager("run", every=10, keep=2) as manager:
            resumed = manager.restore_latest(state)  # None in a fresh run
            for step in range(resumed.step + 1 if resumed else 1, 31):
                state["weights"] += 1
                manager.save(step, state)
        assert manager.steps() == [20, 30]
        ```
    """

    __module__ = "gpuckpt"

    def __init__(
        self,
        directory: PathLike,
        *,
        every: int | None = None,
        every_seconds: float | timedelta | None = None,
        overhead: float | None = None,
        local: PathLike | None = None,
        local_every: int | None = None,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: tuple[str, str, int] | None = None,
        on_signal: Iterable[int | str] | int | str = (),
        incremental: bool = False,
        saver: Saver | None = None,
        **save_options: Any,
    ) -> None:
        share = parse_overhead(overhead)
        schedule, self._local_schedule = parse_schedules(every, every_seconds, share, local, local_every)
        self._retention = Retention.parse(keep, keep_every, keep_best)
        signals = parse_signals(on_signal)
        # With none of these it may be a manager that only reads, and needs no buffers.
        self._will_save = any((every, every_seconds, share, keep, keep_every, keep_best, signals))
        if saver is not None and not isinstance(saver, Saver):
            raise TypeError(f"saver takes a gpuckpt.Saver, not {type(saver).__name__}")
        _check_options(save_options, incremental, local is not None)
        self._options, self._incremental = save_options, incremental
        self._saver, self._owns_saver = saver or Saver(), saver is None
        storage_options = save_options.get("storage_options")
        run = open_run(directory, storage_options)
        self._directory = RunDirectory(
            run, storage_options, os.path.abspath(os.path.expanduser(os.fsdecode(directory)))
        )
        self._ranks = ranks_of(save_options.get("group"))
        self._timeline = Timeline(self._directory, self._retention, self._ranks)
        self._staleness = Staleness()
        self._costs = Costs(Budget(share, self._ranks) if share else None, has_local=local is not None)
        self._local = None
        if local is not None:
            folder, group = resolve(local, run.store.path), save_options.get("group")
            self._local = ManagedTier(
                folder, group, self._directory, self._timeline, self._saver, self._costs
            )
        self._metadata: dict[Any, Any] = {}  # of the step last saved or restored
        self._highest_seen: int | None = None  # a step above this is new, with no need to list
        self._writer: Owner | None = None
        self._closed = self._preempted = self._prepared = self._has_claimed = False
        self._listener = Listener(signals)
        self._due = Due(schedule, self._retention.best, self._listener, self._ranks)

    def __repr__(self) -> str:
        return f"<CheckpointManager of {self._directory.run.store.path!r}>"

    def steps(self) -> list[int]:
        """List the committed steps, as the run directory has them now. Local steps are not among them.

        Returns:
            The steps, ascending. A save that is still running is not among them.

        Raises:
            StorageError: the directory cannot be listed.

        Example:
            ```python
            import gpuckpt

            with gpuckpt.CheckpointManager("run") as manager:
                manager.save(5, {"epoch": 1})
            assert manager.steps() == [5]
            ```
        """
        return self._directory.steps()

    @property
    def latest_step(self) -> int | None:
        """The newest committed step, as the directory has it now. None if there is none."""
        return max(self.steps(), default=None)

    @property
    def best_step(self) -> int | None:
        """The best step by `keep_best` in the newest one's line of training. None if none has that metric."""
        best = self._retention.best
        while best:
            steps = self.steps()
            metrics = metrics_of(History(self._directory).members(steps))
            # One that has just been deleted may have made way for a better one.
            if None not in metrics.values() or self.steps() == steps:
                return next(iter(best.rank(metrics)), None)
        return None

    def path(self, step: SupportsIndex) -> str:
        """Tell where a step is, or would be.

        Args:
            step: its number.

        Returns:
            A path or a URL, for `gpuckpt.load` and the other functions.

        Raises:
            TypeError: `step` is not an int.
            ValueError: `step` is negative.

        Example:
            ```python
            import gpuckpt

            with gpuckpt.CheckpointManager("run") as manager:
                manager.save(5, {"epoch": 1})
            assert gpuckpt.load(manager.path(5)) == {"epoch": 1}
            ```
        """
        return self._directory.run.path(parse_step(step))

    @property
    def preempted(self) -> bool:
        """Whether a signal has come, and the save that it asked for is durable."""
        return self._preempted

    @property
    def stats(self) -> dict[str, float]:
        """What checkpoints have cost this job, and how much of it a crash would lose.

        It is a flat dict of numbers, for `wandb.log` or TensorBoard's `add_scalar`. Each key starts with
        `checkpoint/`. Reading it touches neither the storage nor the other ranks.

        | Key | Value |
        |---|---|
        | `lost_seconds` | the training time that saves have taken, in the calls and beside them |
        | `overhead` | that, as a share of the time since the first call of `save` |
        | `recoverable_step` | the newest step in either place, or -1 |
        | `recoverable_age_seconds` | the time since training was at that step, or since it resumed |
        | `durable_step`, `durable_age_seconds` | the same, for the run directory alone |
        | `saves`, `local_saves` | how many have committed in each place |
        """
        return self._costs.stats()

    def save(
        self,
        step: SupportsIndex,
        state: object,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[Any, Any] | None = None,
        force: bool = False,
    ) -> PendingSave | None:
        """Save in the background, if that is due or forced. On return the caller may change the state.

        Args:
            step: must rise. The step just saved or restored is saved again only with `force`, or with a
                new value of the `keep_best` metric, and never with a worse one. It keeps its earlier metrics
                and metadata.
            state: as for `gpuckpt.save`.
            metrics: numbers by name. An evaluation's value of the `keep_best` metric makes the save due. A
                value that is new at every training step, such as the training loss, does not.
            metadata: laid over the manager's. It may hold the `keep_best` metric in place of `metrics`.
            force: save whatever the schedule says.

        Returns:
            The save to the run directory that was started. None if none is due, or only a local one.

        Raises:
            CheckpointExistsError: the run is already past this step, or has another writer; or, without
                `force`, the state would replace a step that holds more.
            CheckpointError: an earlier save failed, or held a stale state. This one has started all the same.

        Example:
            ```python
            import gpuckpt
            import numpy as np

            with gpuckpt.CheckpointManager("run", keep_best=("loss", "min", 1)) as manager:
                for epoch, loss in enumerate([0.9, 0.3, 0.5]):
                    manager.save(epoch, {"weights": np.full(4, epoch)}, metrics={"loss": loss})
            assert manager.steps() == [1, 2] and manager.best_step == 1
            ```
        """
        self._check_open()
        number = parse_step(step)
        self._costs.enter()
        try:
            return self._save_if_due(number, state, metrics, metadata, force)
        finally:
            self._costs.leave()

    def _save_if_due(
        self, number: int, state: object, metrics: object, metadata: object, force: bool
    ) -> PendingSave | None:
        new = (self._highest_seen is not None and number > self._highest_seen) or self._is_new(number)
        signalled, scheduled, scored = self._due.reasons(number, new, metrics, metadata)
        asked = force or scored
        if not new and (asked or signalled):
            self._wait_for_work()
            new = self._is_new(number)  # it is new again if its save has failed
        if new and not (asked or signalled or scheduled):
            if not self._is_extra_save_due(number):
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
            self._raise_failure()
        else:
            self._prepare(state)
        return None

    def _is_extra_save_due(self, step: int) -> bool:
        """Whether `local_every` or the budget asks for a save. With a local tier, it is a local one."""
        budget, local, schedule = self._costs.budget, self._local, self._due.schedule
        if local and step <= self._timeline.local:
            return False
        if self._local_schedule.includes(step):
            return True
        if budget is None:
            return False
        steps_left = min(schedule.steps_left(step), self._local_schedule.steps_left(step))
        return budget.is_due(self._would_wait, steps_left, self._due.seconds_left)

    def _would_wait(self) -> bool:
        if self._local:
            return self._local.would_wait()
        return not all(pending.done() for pending in outstanding(self._saver._resources()))

    def _open_local(self, step: int) -> ManagedTier | None:
        """The local tier, if this step can go there."""
        if self._local is None or step <= self._timeline.local:
            return None
        self._check_process()
        if not self._local.open(step):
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

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this CheckpointManager is closed")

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
            options["base"] = BaseIfAny(self.path(base))
        evidence = self._staleness.look(step, state)
        tidy = self._local.tidy if self._local else None
        step_save = StepSave(timeline, step, base, self._staleness, evidence, self._costs, tidy)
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
                    self.path(step),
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
            warnings.warn(step_save.warning, stacklevel=4)
        return pending

    def _check_process(self) -> None:
        if self._writer is not None and not self._writer.is_here:
            where = printable(self._directory.run.store.path)
            raise CheckpointError(f"the manager that writes to {where} belongs to the parent process")

    def _become_writer(self, step: int) -> None:
        self._check_process()
        if not self._has_claimed:
            self._timeline.claim(step)
            self._writer, self._has_claimed = self._writer or Owner(), True

    def _mark_preempted(self) -> None:
        self._preempted, self._listener.heard = True, False

    def restore_latest(
        self,
        state: object,
        *,
        step: SupportsIndex | None = None,
        rng: bool | None = None,
        **restore_options: Any,
    ) -> RestoreStatus | None:
        """Restore the newest sound step, from either place. A damaged one is passed over with a warning.

        The steps above the restored one go to `abandoned/` once a new one is durable. A run that DCP, Orbax
        or Accelerate began resumes from that tool's newest finished step, and its steps are never deleted.

        Args:
            state: the target, as for `gpuckpt.restore`.
            step: restore this step, and no other.
            rng: whether to set the global random generators that the manager kept. By default it does,
                unless the target takes only a part of the step, or a `NaNError` is being recovered from.
            **restore_options: those of `gpuckpt.restore`.

        Returns:
            The restore's status, whose `local` tells where the step was. None if nothing in the directory
            looks like a checkpoint.

        Raises:
            CorruptCheckpointError: there are steps, and none is sound.
            CheckpointExistsError: there is no step, but something else that looks like a checkpoint.
            CheckpointNotFoundError: the run has no such `step`.
            MismatchError: the step does not fit the target.
            StorageError: the storage failed, or the run is a link that leads nowhere.

        Example:
            ```python
            import gpuckpt
            import numpy as np

            with gpuckpt.CheckpointManager("run") as manager:
                manager.save(5, {"weights": np.ones(4)})
                state = {"weights": np.zeros(4)}
                assert manager.restore_latest(state).step == 5 and state["weights"].all()
            ```
        """
        literals = literals_in_call(sys._getframe(1), "restore_latest", 0, state)
        wanted = None if step is None else parse_step(step)
        shared = {name: self._options[name] for name in ("storage_options", "group") if name in self._options}
        options = shared | restore_options
        if not self._ranks.alone and options["group"] != shared["group"]:
            raise ValueError("a collective manager restores with its own group; to read alone, make another")
        if not isinstance(rng, bool | None):
            raise TypeError(f"rng takes True, False or None, not {rng!r}")
        self._wait_for_work()
        follow_loaders(state)
        ranks = ranks_of(options.get("group"))
        resumed = resume(
            self._directory, ranks, state, wanted, options, self._local.find() if self._local else None
        )
        status = resumed.status
        at = self._highest_seen = -1 if status is None or status.step is None else status.step
        directory = self._local.folder.directory if self._local and resumed.local else self._directory
        if status is not None:
            # With the same draws, a run would meet the same NaN again.
            as_before = not (options.get("prefix") or status.unexpected or self._timeline.diverged)
            if as_before if rng is None else rng:
                resumed.warnings.extend(restore_generators(directory, ranks, at))
        self._timeline.move_to(resumed.durable, resumed.later)
        self._due.saved(self._age(resumed.durable))
        self._staleness = Staleness()
        self._timeline.forget_divergence()
        if status is not None:
            self._metadata = dict(status.metadata)
            if evaluations := self._due.evaluations:
                evaluations.start_at(
                    at, scored=self._ranks.broadcast(partial(self._is_ranked, directory, at))
                )
            watch_for_unread(status, state, literals)
            if self._will_save and self._writer is None:
                self._saver._resources().warm_up_like(partial(directory.graph, at), self._ranks.size)
        self._costs.restored(at, resumed.durable)
        if self._local and not self._closed and self._local.go_on_from(resumed):
            self._writer = self._writer or Owner()
        for text in resumed.warnings:
            warnings.warn(text, stacklevel=2)
        return status

    def _is_ranked(self, directory: RunDirectory, step: int) -> bool:
        info, best = directory.info(step), self._retention.best
        return bool(info and best and best.rank({step: info.metrics}))

    def _wait_for_work(self) -> None:
        if self._writer is None or self._writer.is_here:  # a forked child has none of the threads
            self._timeline.wait()

    def _raise_failure(self) -> None:
        if failure := take_failure(list(self._timeline.saves())):
            raise failure

    def fence(self) -> None:
        """Wait until overlapped saves have read their tensors, as `PendingSave.fence` does.

        With `overlap=True`, call it before anything but an optimizer's `step` writes to them.
        """
        for pending in self._timeline.saves():
            pending.fence()

    def wait(self) -> None:
        """Wait for every save and deletion so far. The run directory then has each step that was due there.

        Raises:
            CheckpointError: a save failed, and no other call has raised that yet.

        Example:
            ```python
            import gpuckpt

            with gpuckpt.CheckpointManager("run") as manager:
                manager.save(5, {"epoch": 1})
                manager.wait()
                assert manager.latest_step == 5
            ```
        """
        with self._costs.waiting():
            self._wait_for_work()
        self._raise_failure()

    def close(self) -> None:
        """Wait as `wait` does, and then give up the write lock, the signals and the buffers.

        It starts no save. The end of a `with` block calls it. Listing and restoring still work afterwards.

        Raises:
            CheckpointError: a save failed, and no other call has raised that yet.

        Example:
            ```python
            import gpuckpt

            manager = gpuckpt.CheckpointManager("run")
            manager.save(5, {"epoch": 1})
            manager.close()
            ```
        """

        def finish() -> None:
            self._timeline.wait()
            self._timeline.release()
            if self._local:
                self._local.close()
            if self._owns_saver:
                self._saver._free()

        self._closed = True
        try:
            if self._writer is None or self._writer.is_here:
                with self._costs.waiting():
                    shielded(finish)
        finally:
            # Last, so that a second signal does not cut the last save short.
            self._listener.close()
        self._raise_failure()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_options(options: dict[str, Any], incremental: object, has_local: bool) -> None:
    """Check them now, since the first save may be hours away."""
    own = [name for name in signature(CheckpointManager).parameters if name != "save_options"]
    known = [*own, *(name for name in SaveOptions.__annotations__ if name != "overwrite")]
    for name in options.keys() - SaveOptions.__annotations__.keys():
        hint = f"; pass saver=gpuckpt.Saver({name}=...)" if name in signature(Saver).parameters else ""
        raise TypeError(f"a manager has no option {name!r}{hint}; it takes {', '.join(known)}")
    checked = check_save_options(cast(SaveOptions, options))
    if incremental not in (True, False):
        raise TypeError(f"incremental takes True or False, not {incremental!r}")
    if checked.overwrite:
        raise ValueError("a manager never overwrites a step; roll back with restore_latest(state, step=...)")
    if incremental and options.get("base") is not None:
        raise ValueError("incremental=True chooses each save's base, so it takes no base=")
    if STEP_FILE in map(str.casefold, checked.files):
        raise ValueError(f"files: {STEP_FILE!r} is where the manager keeps a step's metrics and rules")
    if has_local and RECORD_FILE in map(str.casefold, checked.files):
        raise ValueError(f"files: {RECORD_FILE!r} is where a local step names its run")
    if GENERATORS_FILE in map(str.casefold, checked.files):
        raise ValueError(f"files: {GENERATORS_FILE!r} is where the manager keeps the random generators")
    if not isinstance(metadata := options.get("metadata"), Mapping | None):
        raise TypeError(f"metadata must be a dict, not {type(metadata).__name__}")
