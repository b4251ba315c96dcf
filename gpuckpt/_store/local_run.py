"""The `Run` for a local folder: its lock, its stale files, and moving steps aside."""

import errno
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import count

from .._core.errors import CheckpointExistsError, CheckpointNotFoundError, CorruptCheckpointError, printable
from . import calls, files, leases, locks, mounts, names, ownership
from . import cleanup as stale
from .contract import ROOT, STEP, Inventory, Store
from .local import LocalStore
from .run import MOST_TAG_BYTES, TAG, abandoned_name, step_name

RUN_LOCK = ".gpuckpt-run.lock"


class LocalRun:
    """`path` is absolute, and has no symbolic link in it."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock: locks.Lock | None = None

    @property
    def store(self) -> Store:
        return LocalStore(self._path)

    def path(self, step: int) -> str:
        return os.path.join(self._path, step_name(step))

    def read_tag(self) -> bytes | None:
        with files.storage_errors("cannot read the run", self._path):
            return files.read_start(os.path.join(self._path, TAG), MOST_TAG_BYTES)

    def write_tag(self, tag: bytes) -> None:
        with files.storage_errors("cannot write to the run", self._path):
            files.make_folders(self._path, [])
            files.write_file(draft := os.path.join(self._path, f".{TAG}"), tag)
            calls.replace(draft, os.path.join(self._path, TAG))
            files.sync_folder(self._path)

    def lock(self) -> None:
        with files.storage_errors("cannot write to the run", self._path):
            if files.status_of(self._path) and not files.leads_to_folder(self._path):
                raise ownership.not_a_folder_error(self._path)
            mounts.check_can_commit(self._path)
            files.make_folders(self._path, [])
            while self._lock is None:
                try:
                    self._lock = locks.take_once(os.path.join(self._path, RUN_LOCK), shared=False, wait=False)
                except BlockingIOError:
                    raise CheckpointExistsError(
                        f"another manager is writing to {printable(self._path)}; close it or stop its job, "
                        "or use another directory. The ranks of one job share a run through group="
                    ) from None

    def unlock(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            lock.release()

    def sweep(self, inventory: Inventory, newest: int) -> bool:
        entries: list[str] = []
        with stale.tolerated(self._path):
            entries = ownership.entries_of(self._path)
        steps = {entry: int(found[1]) for entry in entries if (found := STEP.fullmatch(entry))}
        self._sweep_siblings(entries, inventory)

        def sweep_step(entry: str) -> None:
            path = os.path.join(self._path, entry)
            with stale.tolerated(path):
                if files.is_folder(path):
                    _sweep_inside(path, inventory, old=steps[entry] < newest)

        files.for_each(sweep_step, steps, per_thread=4)
        return self._has_leases(steps)

    def _has_leases(self, steps: Iterable[str]) -> bool:
        """Whether a save's lock file is left that another machine may hold. It expires unless that lives."""
        if leases.needed(self._path):
            for folder in (self._path, *(os.path.join(self._path, step) for step in steps)):
                with suppress(OSError):
                    for entry in filter(names.is_save_lock, ownership.entries_of(folder)):
                        if not leases.is_from_here(os.path.join(folder, entry)):
                            return True
        return False

    def _sweep_siblings(self, entries: list[str], inventory: Inventory) -> None:
        paths = {names.tag(entry): os.path.join(self._path, entry) for entry in entries}
        for tag, save in sorted(
            {found.group(1, 2) for found in map(names.SIBLING.fullmatch, entries) if found}
        ):
            stem = os.path.join(self._path, f"{names.HIDDEN}{tag}-{save}")
            # The tag is a hash, so the path is unknown if the save died before it existed.
            clear = (
                partial(stale.clear_sibling, paths[tag], save, inventory)
                if tag in paths
                else partial(_clear_orphan, stem, inventory)
            )
            with stale.tolerated(stem):
                stale.if_dead(stem, clear)

    def obstructed(self, step: int, inventory: Inventory) -> bool:
        path = self.path(step)
        with files.storage_errors("cannot save a checkpoint", path):
            if not files.leads_to_folder(path):
                return files.status_of(path) is not None
            if not ownership.foreign_entries(path, inventory):
                return False
            return files.is_link(path) or not _has_commit(path, inventory)

    def remove(self, step: int, inventory: Inventory) -> None:
        path = self.path(step)
        with files.storage_errors("cannot remove the checkpoint", path):
            if not files.is_link(path):
                LocalStore(path).remove(inventory)

    def set_aside(self, step: int, inventory: Inventory) -> str:
        path = self.path(step)
        with files.storage_errors("cannot set the step aside", path):
            if files.status_of(path) is None:
                raise CheckpointNotFoundError(f"there is nothing at {printable(path)} to set aside")
            free = (abandoned_name(step, attempt) for attempt in count(1))
            name = next(name for name in free if files.status_of(os.path.join(self._path, name)) is None)
            target = os.path.join(self._path, name)
            files.make_folders(os.path.dirname(target), [])
            _move(path, target)
        return name

    def put_back(self, step: int, name: str, inventory: Inventory) -> None:
        path = self.path(step)
        with files.storage_errors(f"cannot put {name} back", path):
            if files.status_of(path) is not None and not ownership.remove_if_empty(path):
                raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
            _move(os.path.join(self._path, name), path)


def _move(source: str, target: str) -> None:
    relative = files.is_link(source) and not os.path.isabs(calls.retry(partial(os.readlink, source)))
    if relative:
        # As it is, it would point elsewhere from another folder.
        way = os.path.relpath(os.path.realpath(source), os.path.realpath(os.path.dirname(target)))
        calls.retry(partial(os.symlink, way, target))
    else:
        calls.rename(source, target)
    # The new name first, so that no power cut finds it under neither.
    files.sync_folder(os.path.dirname(target))
    if relative:
        calls.unlink(source)
    files.sync_folder(os.path.dirname(source))


def _has_commit(path: str, inventory: Inventory) -> bool:
    try:
        return ownership.owned_by_root(path, inventory) is not None
    except CorruptCheckpointError:
        return True


def _clear_orphan(stem: str, inventory: Inventory) -> None:
    swap = stem + names.SWAP
    if files.is_folder(swap):
        owned = ownership.owned_by_root(swap, inventory)
        # A user's files have no path to go back to, and this may be their only copy.
        if owned is None or ownership.scan(swap, {ROOT, *owned}).foreign:
            return
        stale.trash_swap(stem)
    stale.discard(stem)


def _sweep_inside(path: str, inventory: Inventory, *, old: bool) -> None:
    """Finish a deletion that was cut short, or undo a save in place."""
    entries = ownership.entries_of(path)
    marked = any(map(names.is_bookkeeping, entries))
    if marked:
        lock = locks.take(os.path.join(path, names.COMMIT_LOCK))
        try:
            stale.sweep_inside(path, inventory, ownership.owned_by_root(path, inventory) or ())
        finally:
            lock.release()
    if marked or (old and not entries):
        ownership.remove_if_empty(path)
