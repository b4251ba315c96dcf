"""Saves steps to the nodes' local folders, and keeps only the newest there."""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from ..._api.save import Saver, describe
from ..._core.errors import CheckpointError, CheckpointExistsError, StorageError, printable
from ..._core.process import shielded
from ..._read.root import inventory
from ..._state.walk import Capture
from ..._store.mounts import mount_of
from ..._store.scratch import ScratchStore, check_room
from ..._write.coordinator import Coordinator, Single
from ..._write.local_job import LocalJob, RelayedJob
from ..._write.options import SaveOptions, check_save_options
from ..._write.pending import Observer, PendingSave, SaveReport, outstanding
from ..._write.plan import Plan
from ..._write.request import Base, Request, request_for
from ..._write.resources import Resources
from .folder import Record
from .nodes import Nodes

_log = logging.getLogger("gpuckpt")


class Onward(NamedTuple):
    """The save of the same snapshot to the run directory."""

    path: str
    id: str
    observer: Observer
    prepare: Callable[[], None]
    """Called on that save's own thread, before it begins."""


class LocalTier:
    """Every rank makes the same calls. With `writes_alone`, only rank 0 calls `save`."""

    def __init__(self, nodes: Nodes, *, writes_alone: bool = False) -> None:
        self.nodes, self._folder = nodes, nodes.folder
        self._group = None if writes_alone else nodes.group
        self._planner: Any = None
        self._in_memory = mount_of(self._folder.path).is_memory
        self.is_open = self._has_warned = False
        self.newest = -1  # the newest step that is whole here
        self.owed: list[int] = []  # ascending, the steps that stay until the run directory has them
        self._settled = -1  # a rank may be writing any step above this one
        self._buffers = 0  # that the last save took

    def reset(self, newest: int = -1, owed: Collection[int] = ()) -> None:
        """Training goes on from another point. `open` will delete all steps but these."""
        self.is_open, self.newest, self.owed = False, newest, sorted(owed)

    def open(self, *, quietly: bool = False) -> bool:
        """Take the folders, unless that is done. False if some node's cannot be had."""

        def claim() -> str | None:
            try:
                if self.nodes.is_leader:
                    shielded(self._folder.claim)
            except CheckpointError as error:
                return str(error)
            return None

        if not self.is_open:
            if fault := self.nodes.ranks.reduce(claim, lambda every: next(filter(None, every), None)):
                if not quietly:
                    self._warn(fault)
                return False
            kept = {self.newest, *self.owed}
            self.nodes.ranks.reduce(
                lambda: shielded(lambda: self._folder.delete(lambda n: n not in kept)), len
            )
            self.is_open, self._settled = True, self.newest
        return True

    def close(self) -> None:
        self.is_open = False
        self._folder.release()

    def _warn(self, fault: str) -> None:
        if not self._has_warned and self.nodes.ranks.is_leader:
            _log.warning(
                "the local tier at %s is skipped, and the run directory is saved as usual. Later steps "
                "try it again, with no further warning. The cause: %s",
                *map(printable, (self._folder.path, fault)),
            )
        self._has_warned = True

    def saves(self) -> list[PendingSave]:
        """The local saves that are running, or whose failure has not been raised yet."""
        return outstanding(self)

    def wait(self) -> None:
        for pending in self.saves():
            pending._ended.wait()

    def would_wait(self, saver: Saver) -> bool:
        """Whether a save would have to wait for the last, or for the buffers of other saves."""
        if not all(pending.done() for pending in self.saves()):
            return True
        return bool(self._buffers) and not saver._resources().pool.make_room(self._buffers)

    def tidy(self, durable: int = -1) -> None:
        """Delete what is no longer of use, given the run directory's newest step."""

        def is_old(step: int) -> bool:
            # A save may end meanwhile. It sets `_settled` last, so that is read first.
            return step <= self._settled and not (
                step == self.newest >= durable or (step > durable and step in self.owed)
            )

        self._folder.delete(is_old)

    def save(
        self,
        saver: Saver,
        step: int,
        state: object,
        options: dict[str, Any],
        record: Record,
        observer: Observer,
        onward: Onward | None = None,
        joined_files: Callable[[Capture], dict[str, bytes]] | None = None,
    ) -> PendingSave | None:
        """Start a save. Return that of `onward`, to which the options apply in full."""
        self.wait()  # so the folder needs room for only one step more
        started, resources = time.perf_counter(), saver._resources_to_save()
        own, following = self._coordinators(resources, onward is not None)
        typed = cast(SaveOptions, options)
        try:
            checked = check_save_options(typed)
            store = ScratchStore(
                self._folder.directory.run.path(step),
                self._folder.claim if self.nodes.is_leader else self._folder.make,
            )
            files = checked.files | (record.to_file() if self.nodes.ranks.is_leader else {})
            request = Request(store, inventory, False, False, checked.layout, files, checked.reject_nan)
            request, captured = describe(request, checked, state, typed, own.rank)
            joined = joined_files(captured) if joined_files else {}
            request = replace(request, joined_files=joined, id=onward.id if onward else None)
            follower = result = None
            if onward and following:
                onward.observer.walked(captured.tensors)
                result = PendingSave(onward.path, started, onward.observer)

                def resolve() -> Request:
                    onward.prepare()
                    real = request_for(onward.path, typed, checked, block=False)
                    return replace(real, layout=request.layout, joined_files=joined, id=onward.id)

                outline = replace(request, base=Base((), lambda: None) if checked.base else None)
                follower = RelayedJob(outline, captured, resources, following, result, resolve)
            pending = PendingSave(store.path, started, observer)
            admit = partial(self._admit, resources)
            job = LocalJob(
                request, captured, resources, own, pending, self, admit, follower, in_memory=self._in_memory
            )
        except BaseException as error:
            for coordinator in filter(None, (own, following)):
                coordinator.end(error, lambda: None)  # or the other ranks would wait for this one
            raise
        del captured
        job.start()
        if result is not None:
            result._mark_return()
            result._fences = pending._fences
        return result

    def _coordinators(self, resources: Resources, onward: bool) -> tuple[Coordinator, Coordinator | None]:
        if self._group is None:
            return Single(), Single() if onward else None
        # Late, so that a single process never loads the distributed layer.
        from ..._distributed.local_saving import LocalGroupSave, RelayedGroupSave
        from ..._distributed.planner import Planner

        self._planner = self._planner or Planner(self.nodes.of_ranks)
        own = LocalGroupSave(self._group, resources.identity, self._planner)
        return own, RelayedGroupSave(self._group, resources.identity, own) if onward else None

    def _admit(self, resources: Resources, plan: Plan) -> None:
        self._buffers, writers = len(plan.windows), 1 if self._group is None else len(self.nodes.neighbours)
        sizes = [window.size for window in plan.windows]
        check_room(self._folder.path, writers * sum(sizes), writers * sum(sizes[resources.pool.idle :]))

    def ended(
        self, step: int, report: SaveReport | None, error: BaseException | None
    ) -> BaseException | None:
        """A save's observer calls this, and then `tidy`. Return any error but the folder's own."""
        if report is not None:
            self.newest = step
        self._settled = step
        if isinstance(error, StorageError | CheckpointExistsError):
            self._warn(str(error))
            return None
        return error
