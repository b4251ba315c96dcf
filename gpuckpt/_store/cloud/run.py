"""A run of checkpoints in a bucket, where there is neither a lock nor a rename."""

from itertools import count

from ..._core.errors import CheckpointError, CheckpointNotFoundError, StorageError, printable
from ..._core.threads import IO_THREADS, run_all
from .. import ownership
from ..cleanup import tolerated
from ..contract import ROOT, STEP, Inventory, Store
from ..run import MOST_TAG_BYTES, TAG, abandoned_name, step_name
from . import stale
from .copying import copy
from .prefix import Prefix
from .store import BucketStore
from .transaction import live_folders


class BucketRun:
    def __init__(self, store: BucketStore) -> None:
        self._store, self._place = store, store.place

    @property
    def store(self) -> Store:
        return self._store

    def _step(self, step: int) -> Prefix:
        return self._place.below(step_name(step))

    def path(self, step: int) -> str:
        return self._step(step).path

    def read_tag(self) -> bytes | None:
        found = self._place.document(TAG, MOST_TAG_BYTES)
        return None if found is None else found.data

    def write_tag(self, tag: bytes) -> None:
        self._place.put(TAG, tag)

    def lock(self) -> None:
        """There is no lock. Each step's root is written conditionally, which refuses a second writer."""

    def unlock(self) -> None:
        pass

    def sweep(self, inventory: Inventory, newest: int) -> bool:
        def clear(step: int) -> None:
            place = self._step(step)
            with tolerated(place.path):
                entries = place.entries()
                saves = list(filter(stale.FOLDER.fullmatch, entries.folders))
                if stale.notes(entries) or len(saves) > (ROOT in entries.files):
                    root = stale.read_root(place)
                    owned = stale.owned_by_root(place, root, inventory)
                    # Under a foreign root, or one that has just gone, data may look stale.
                    if owned is not None or (root is None and ROOT not in entries.files):
                        # Only a new root could keep another process's overwrite from committing.
                        spared = {name for name in saves if root and stale.is_marked(place, name)}
                        version = root.version if root else None
                        stale.sweep(
                            place, entries, inventory, version, owned or (), spared | live_folders(place)
                        )

        with tolerated(self._place.path):
            found = filter(None, map(STEP.fullmatch, self._place.entries().folders))
            steps = [int(step[1]) for step in found]
            run_all(clear, [step for step in steps if step < newest], IO_THREADS)
            return any(step > newest for step in steps)
        return True

    def obstructed(self, step: int, inventory: Inventory) -> bool:
        place = self._step(step)
        entries = place.entries()
        if ROOT not in entries.files:
            return bool(stale.foreign_entries(place, entries))
        try:
            return stale.owned_by_root(place, stale.read_root(place), inventory) is None
        except StorageError:
            raise
        except CheckpointError:
            return False

    def remove(self, step: int, inventory: Inventory) -> None:
        BucketStore(self._step(step)).remove(inventory)

    def set_aside(self, step: int, inventory: Inventory) -> str:
        names = (abandoned_name(step, attempt) for attempt in count(1))
        name = next(name for name in names if not any(self._place.below(name).entries()))
        _move(self._step(step), self._place.below(name), inventory)
        return name

    def put_back(self, step: int, name: str, inventory: Inventory) -> None:
        place = self._step(step)
        entries = place.entries()
        if ROOT in entries.files or stale.foreign_entries(place, entries):
            raise ownership.taken_error(place.path)
        _move(self._place.below(name), place, inventory)


def _move(source: Prefix, target: Prefix, inventory: Inventory) -> None:
    """The root is the last to arrive and the first to leave, so a checkpoint is whole wherever it shows."""
    root, live = stale.read_root(source), live_folders(source)
    objects = {name: size for name, size in source.everything().items() if stale.top(name) not in live}
    if not objects:
        raise CheckpointNotFoundError(f"there is nothing at {printable(source.path)} to move")
    objects.pop(ROOT, None)
    try:
        run_all(lambda name: copy(source, name, target, name, objects[name]), objects, IO_THREADS)
    except BaseException:
        # No sweep looks among the abandoned steps, so half a copy would be paid for for ever.
        with tolerated(target.path):
            if stale.read_root(target) is None:
                target.delete(objects)
        raise
    if root is not None:
        try:
            target.put(ROOT, root.data, "create")
        except StorageError as error:
            there = stale.read_root(target)
            if there is None:
                raise
            if there.data != root.data:
                raise ownership.taken_error(target.path) from error
    stale.delete_checkpoint(source, objects, inventory)
