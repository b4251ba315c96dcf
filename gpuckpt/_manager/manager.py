"""`CheckpointManager` and its public methods."""

import os
import sys
import warnings
from collections.abc import Iterable, Mapping
from datetime import timedelta
from functools import partial
from inspect import signature
from typing import Any, Self, SupportsIndex, cast

from .._api.restore import RestoreStatus, watch_for_unread
from .._api.save import Saver
from .._core.process import shielded
from .._state.literals import literals_in_call
from .._state.structure import follow_loaders
from .._store import open_run
from .._write.options import PathLike, SaveOptions, check_save_options
from .._write.pending import PendingSave
from .budget import Budget, parse_overhead
from .costs import Costs
from .directory import STEP_FILE, RunDirectory
from .due import Due
from .generators import GENERATORS_FILE, restore_generators
from .history import History, metrics_of
from .local.folder import RECORD_FILE, resolve
from .local.managed import ManagedTier
from .policy import Retention, parse_schedules, parse_step
from .ranks import ranks_of
from .resume import resume
from .saving import Saving
from .signals import Listener, parse_signals
from .timeline import Timeline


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
        schedule, local_schedule = parse_schedules(every, every_seconds, share, local, local_every)
        self._retention = Retention.parse(keep, keep_every, keep_best)
        signals = parse_signals(on_signal)
        # With none of these it may be a manager that only reads, and needs no buffers.
        self._will_save = any((every, every_seconds, share, keep, keep_every, keep_best, signals))
        if saver is not None and not isinstance(saver, Saver):
            raise TypeError(f"saver takes a gpuckpt.Saver, not {type(saver).__name__}")
        _check_options(save_options, incremental, local is not None)
        self._options = save_options
        self._saver, self._owns_saver = saver or Saver(), saver is None
        storage_options = save_options.get("storage_options")
        run = open_run(directory, storage_options)
        self._directory = RunDirectory(
            run, storage_options, os.path.abspath(os.path.expanduser(os.fsdecode(directory)))
        )
        self._ranks = ranks_of(save_options.get("group"))
        self._timeline = Timeline(self._directory, self._retention, self._ranks)
        self._costs = Costs(Budget(share, self._ranks) if share else None, has_local=local is not None)
        self._local = None
        if local is not None:
            folder, group = resolve(local, run.store.path), save_options.get("group")
            self._local = ManagedTier(
                folder, group, self._directory, self._timeline, self._saver, self._costs
            )
        self._closed, self._listener = False, Listener(signals)
        self._saving = Saving(
            self._timeline,
            Due(schedule, local_schedule, self._retention.best, self._listener, self._ranks),
            self._costs,
            self._saver,
            save_options,
            self._local,
            incremental=incremental,
        )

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
        return self._saving.preempted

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
        if self._closed:
            raise ValueError("this CheckpointManager is closed")
        return self._saving.call(parse_step(step), state, metrics, metadata, force)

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
        self._saving.wait()
        follow_loaders(state)
        ranks = ranks_of(options.get("group"))
        resumed = resume(
            self._directory, ranks, state, wanted, options, self._local.find() if self._local else None
        )
        status = resumed.status
        at = -1 if status is None or status.step is None else status.step
        directory = self._local.folder.directory if self._local and resumed.local else self._directory
        if status is not None:
            # With the same draws, a run would meet the same NaN again.
            as_before = not (options.get("prefix") or status.unexpected or self._timeline.diverged)
            if as_before if rng is None else rng:
                resumed.warnings.extend(restore_generators(directory, ranks, at))
            watch_for_unread(status, state, literals)
            if self._will_save and not self._saving.has_begun:
                self._saver._resources().warm_up_like(partial(directory.graph, at), self._ranks.size)
        if not self._closed:
            self._saving.go_on_from(resumed, at, directory)
        for text in resumed.warnings:
            warnings.warn(text, stacklevel=2)
        return status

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
            self._saving.wait()
        self._saving.raise_failure()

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
            if self._saving.is_here:
                with self._costs.waiting():
                    shielded(finish)
        finally:
            # Last, so that a second signal does not cut the last save short.
            self._listener.close()
        self._saving.raise_failure()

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
