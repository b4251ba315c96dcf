"""`local`, `local_every` and `overhead` for a trainer, which keeps its own schedule and its own folders.

A trainer's state names its earlier checkpoints, such as the best. So a local step counts only if it follows
the trainer's newest checkpoint, and none is saved while that is still being written.
"""

import logging
import math
import os
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import gpuckpt

from .._core.errors import printable
from .._manager.budget import Budget, parse_overhead
from .._manager.directory import Anchor
from .._manager.local.folder import LocalFolder, Record, resolve
from .._manager.local.nodes import Nodes
from .._manager.local.recovery import find, gather
from .._manager.local.tier import LocalTier
from .._manager.pace import Work
from .._manager.policy import parse_local_schedule
from .._manager.ranks import ranks_of
from .._read.root import committed
from .._store import open_run, open_store
from .._write.options import PathLike
from .._write.pending import SaveReport, take_failure

_log = logging.getLogger("gpuckpt")


@dataclass(frozen=True)
class Settings:
    local: PathLike | None = None
    local_every: int | None = None
    overhead: float | None = None

    def __post_init__(self) -> None:
        """Check them now, since training may be minutes away."""
        parse_local_schedule(parse_overhead(self.overhead), self.local, self.local_every)
        if self.local is not None:
            resolve(self.local)

    def __bool__(self) -> bool:
        return self.local is not None or self.overhead is not None


class Frequent:
    """For one training run. Every rank makes one, and calls `resume` and `is_due` alike.

    `newest` gives the path of the trainer's checkpoint that a restart would take. With `writes_alone`, rank 0
    saves for all.
    """

    def __init__(
        self,
        settings: Settings,
        run: str,
        newest: Callable[[], str | None],
        group: object,
        *,
        writes_alone: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        share, self._ranks = parse_overhead(settings.overhead), ranks_of(group)
        self._schedule = parse_local_schedule(share, settings.local, settings.local_every)
        self._budget = Budget(share, self._ranks) if share else None
        self._run, self._newest, self._storage_options = (
            open_run(run, storage_options),
            newest,
            storage_options,
        )
        self._tier = None
        if settings.local is not None:
            nodes = Nodes(LocalFolder(resolve(settings.local, self._run.store.path)), group)
            self._tier = LocalTier(nodes, writes_alone=writes_alone)
        self._tag: str | None = None  # until the run has it
        self._anchor: Anchor | None = None
        self._step: int | None = None  # of the last call
        self._number = -1  # of the last local step; it rises even if the trainer's steps do not
        self._has_saved = False  # the trainer itself, since the last call

    @property
    def is_local(self) -> bool:
        return self._tier is not None

    @property
    def has_begun(self) -> bool:
        return self._step is not None

    def _anchor_of(self, path: str | None) -> Anchor:
        if path is None:
            return -1, None
        with suppress(gpuckpt.CorruptCheckpointError):
            if source := committed(open_store(path, self._storage_options)):
                return 0, source.manifest.id
        return 0, os.path.basename(path)

    def resume(self, *, named: str | None = None) -> str | None:
        """The path of a sound local step that is later than the trainer's newest checkpoint.

        With `named`, the user has not asked for the newest checkpoint, and it says how to do that.
        """
        if (tier := self._tier) is None:
            return None
        nodes = tier.nodes
        found = find(nodes, self._run.store.path, self._run.read_tag)
        anchor = self._ranks.broadcast(lambda: self._anchor_of(self._newest()))
        faults = dict.fromkeys(found.foreign, "it was left by another run, or is from before a rollback")
        faults |= dict.fromkeys(found.damaged, "it is damaged")
        for local in found.steps:
            if not local.record.goes_on_from(anchor):
                continue
            if named:
                faults[local.step] = f"the newest was not asked for; to get it, {named}"
                break
            try:
                gather(nodes, local, verify=True)  # a trainer's resume cannot be tried twice
            except (
                gpuckpt.CorruptCheckpointError,
                gpuckpt.CheckpointExistsError,
                gpuckpt.StorageError,
            ) as error:
                faults[local.step] = str(error)
                continue
            tier.reset(local.step)
            self._tag, self._number = local.record.tag, local.step
            path = nodes.folder.directory.run.path(local.step)
            _log.info("resuming from the local step %s", printable(path))
            return path
        for step, why in faults.items() if self._ranks.is_leader else ():
            warnings.warn(
                f"step-{step} in {printable(nodes.folder.path)} is passed over: {why}", stacklevel=2
            )
        return None

    def is_due(self, step: int, is_busy: Callable[[], bool], *, steps_left: float = math.inf) -> bool:
        """Call it after each step, and the trainer's own saves. It says whether to save once more.

        `is_busy` is true while one of those runs, or is about to. The next is `steps_left` away.
        """
        if step == self._step:
            return False
        has_saved, self._has_saved, self._step = self._has_saved, False, step
        if self._budget:
            self._budget.pace.tick()
        if self._schedule.includes(step):
            (is_held,) = self._ranks.any_of(has_saved or is_busy())
            is_due = not is_held
        else:
            steps_left = min(steps_left, self._schedule.steps_left(step))
            is_due = self._budget is not None and self._budget.is_due(
                lambda: has_saved or is_busy(), steps_left
            )
        if not is_due or self._tier is None:
            return is_due
        self._number = max(step, self._number + 1)
        return self._tier.open()

    def _begin(self, *, local: bool) -> Work:
        work = Work()
        if self._budget and local == self.is_local:
            self._budget.add(work)
        return work

    def _stalled(self, work: Work) -> None:
        if self._budget:
            self._budget.pace.stalled(stall := time.monotonic() - work.began)
            work.stall += stall

    @contextmanager
    def trainers_save(self) -> Iterator[Work]:
        """Around the start of a save to the trainer's own folder. End the work when that ends."""
        work, self._anchor, self._has_saved = self._begin(local=False), None, True
        try:
            yield work
        except BaseException:
            work.end()
            raise
        finally:
            self._stalled(work)

    def save_locally(self, saver: gpuckpt.Saver, state: object, options: Mapping[str, Any]) -> None:
        tier, work = self._tier, self._begin(local=True)
        assert tier is not None
        try:
            if self._ranks.is_leader:
                self._anchor = self._anchor or self._anchor_of(self._newest())
                if self._tag is None:
                    self._run.write_tag((tag := uuid.uuid4().hex).encode())
                    self._tag = tag
            record = Record(self._run.store.path, self._tag or "", [self._anchor or (-1, None)])
            tier.save(saver, self._number, state, dict(options), record, _LocalSave(tier, self._number, work))
        except BaseException:
            work.end()
            raise
        finally:
            self._stalled(work)
        if failure := take_failure(tier.saves()):
            raise failure

    def close(self) -> None:
        """Wait for the local save, and give the folder up. Its newest step stays."""
        if self._tier is not None:
            self._tier.wait()
            self._tier.close()
            if failure := take_failure(self._tier.saves()):
                raise failure


class _LocalSave:
    def __init__(self, tier: LocalTier, step: int, work: Work) -> None:
        self._tier, self._step, self._work = tier, step, work

    def walked(self, tensors: list[Any]) -> None:
        pass

    def ended(self, report: SaveReport | None, error: BaseException | None) -> BaseException | None:
        error = self._tier.ended(self._step, report, error)
        self._tier.tidy()
        self._work.end()
        return error
