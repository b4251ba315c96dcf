"""Reads a run's directory, which is the run's only record. A writer may change it at any moment."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np
import xxhash

from .._core.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    listing,
    printable,
)
from .._core.graph import Graph, Shape, is_tensor
from .._core.keys import walk_keys
from .._core.limits import MAX_MANIFEST_BYTES
from .._core.memo import lazy
from .._core.threads import IO_THREADS, run_all
from .._format.manifest import FRAME
from .._interop.runs import foreign_steps
from .._read.root import committed, inventory
from .._read.stored import StoredSource
from .._store import in_bucket, lookalikes, open_store
from .._store.contract import ROOT, Store
from .._store.run import Run
from .lineage import Lineage
from .policy import Metrics

STEP_FILE = "manager.json"
Anchor = tuple[int, str | None]
"""A step, or -1, with its manifest's id. Another tool's step has none, nor has one that cannot be read."""
_HEAD_BYTES = 1 << 13
_MAX_STEP_FILE_BYTES = 1 << 26


def step_file(metrics: Metrics, lineage: Lineage) -> dict[str, bytes]:
    """Strict JSON has no NaN or infinity, so those are text."""
    plain = {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}
    return {STEP_FILE: json.dumps({"metrics": plain, "line": lineage.to_json()}).encode() + b"\n"}


def _read_step_file(source: StoredSource) -> tuple[Metrics | None, Lineage | None]:
    """Not through `plain_files`, which reads the user's files too, and fails if one was edited."""
    if STEP_FILE not in source.manifest.user_files:
        return {}, None
    size, digest = source.manifest.user_files[STEP_FILE]
    data = np.empty(min(size, _MAX_STEP_FILE_BYTES) + 1, np.uint8)
    # It may also be a user's file of that name.
    with suppress(FileNotFoundError, AttributeError, KeyError, TypeError, ValueError):
        text = data[: source.store.read_into(source.manifest.in_folder(STEP_FILE), 0, data)[0]].tobytes()
        if xxhash.xxh3_128_hexdigest(text) == digest:
            plain = json.loads(text)
            metrics = {name: float(value) for name, value in plain.get("metrics", {}).items()}
            return metrics, Lineage.from_json(plain["line"]) if "line" in plain else None
    return None, None


class StepInfo:
    """What retention needs to know of a step. It keeps no manifest, which can be large."""

    def __init__(self, source: StoredSource, reopen: Callable[[], StoredSource]) -> None:
        self.path, self.nans, self._reopen = source.path, source.nan_keys(), reopen
        self.nonfinite = source.nan_keys(or_infinity=True)
        self.metrics, self.lineage = _read_step_file(source)  # no metrics at all if that file is damaged
        files = source.manifest.files
        self.contents = hash(tuple(files)) if files else None  # equal for steps with equal tensors

    @lazy
    def shapes(self) -> dict[str, Shape]:
        """Of its tensors, by key."""
        with suppress(CheckpointNotFoundError, CorruptCheckpointError):
            source = self._reopen()
            return {key: source.graph.tensors[tensor].shape for tensor, key in source.keys.items()}
        return {}


def main_keys(graph: Graph) -> list[str]:
    """The keys of the tensors and of the top-level entries. Other values come and go as a run goes on."""
    return [key for key, ref in walk_keys(graph) if is_tensor(ref) or (key and "/" not in key)]


def _is_commit(store: Store) -> bool:
    """A damaged commit is one too: passing over it would hide the damage."""
    root = store.read_root(_HEAD_BYTES)
    if root is not None and root.startswith(FRAME[0]):
        return True
    if root is not None and len(root) == _HEAD_BYTES:
        root = store.read_root(MAX_MANIFEST_BYTES + 1)
    try:
        return root is not None and inventory(root) is not None
    except CheckpointError:
        return True


@dataclass(frozen=True)
class RunDirectory:
    run: Run
    storage_options: Mapping[str, Any] | None
    named: str
    """The directory as the user named it, with its links, but absolute."""

    def steps(self, above: int = -1) -> list[int]:
        """The committed steps, ascending."""
        places = self._places(above)
        while True:
            found = run_all(_is_commit, places.values(), min(IO_THREADS, len(places) // 4))
            steps = sorted(step for step, committed in zip(places, found, strict=True) if committed)
            if steps and steps[-1] == max(places):
                return steps
            # The newest may have been deleted since the listing, for a newer one that was not in it.
            listed, places = places, self._places(above)
            if places.keys() == listed.keys():
                return steps

    def foreign_steps(self) -> dict[int, str]:
        """The paths of the finished steps that DCP, Orbax or Accelerate wrote. Retention never sees them."""
        return {step.number: step.path for step in foreign_steps(self.run.store) if not step.unfinished}

    def _places(self, above: int) -> dict[int, Store]:
        return {step: store for step, store in self.run.store.steps() if step > above}

    def check_links(self) -> None:
        if not in_bucket(self.run.store):
            lookalikes.check_links(self.named)

    def check_nothing_is_lost(self) -> None:
        """Call it when no step was found. It raises if there are signs that there once were some."""
        store = self.run.store
        for link in lookalikes.dangling_steps(store).values():
            raise lookalikes.dangling_error(link)
        if lost := [f"step-{step}" for step, place in store.steps() if lookalikes.has_lost_root(place)]:
            raise CorruptCheckpointError(
                f"no checkpoint in {printable(store.path)} is sound. To start afresh, move them away or use "
                f"another directory. These have lost their {ROOT}:{listing(lost, 5)}"
            )

    def check_is_fresh(self) -> bool:
        """With no step found, raise if anything looks like a checkpoint. False if a step has come since."""
        store = self.run.store
        where = printable(store.path)
        self.check_links()
        if _is_commit(store) or lookalikes.is_file(store):
            raise CheckpointExistsError(
                f"{where} is a file or a single checkpoint, and not a run. Give the manager "
                "the folder that holds the step-<n> folders, or a new one; gpuckpt.restore reads this path"
            )
        if not (found := lookalikes.checkpoint_like(store)):
            return True
        if self.steps():
            return False
        self.check_nothing_is_lost()
        raise CheckpointExistsError(
            f"{where} has no step that a manager can resume, but it is no fresh run either. To go on from "
            "what it holds, load that (gpuckpt.restore reads most formats) whenever manager.steps() is "
            "empty. To start afresh, move it away or use another directory. These look like checkpoints:"
            + listing(found, 5)
        )

    def has(self, step: int) -> bool:
        return step in self.steps(above=step - 1)

    def source(self, step: int) -> StoredSource:
        source = committed(open_store(self.run.path(step), self.storage_options), step)
        if source is None:
            raise CheckpointNotFoundError(f"step {step} was removed while it was being read")
        return source

    def anchor(self, step: int) -> Anchor:
        with suppress(CheckpointNotFoundError, CorruptCheckpointError):
            return step, self.source(step).manifest.id if step >= 0 else None
        return step, None

    def info(self, step: int) -> StepInfo | None:
        """None if its root is damaged or gone."""
        try:
            return StepInfo(self.source(step), partial(self.source, step))
        except StorageError:
            raise
        except CheckpointError:
            return None

    def keys_lost(self, step: int, keys: Collection[str]) -> list[str]:
        """The step's tensors and top-level entries that a state with these keys would not save again."""
        return [key for key in main_keys(self.graph(step)) if key not in keys]

    def graph(self, step: int) -> Graph:
        return self.source(step).graph

    def age(self, step: int) -> float:
        """Seconds since a step was saved; infinite if that cannot be read."""
        try:
            created = datetime.fromisoformat(self.source(step).manifest.created)
            return max(0.0, (datetime.now(UTC) - created).total_seconds())
        except (CheckpointError, ValueError, TypeError):
            return math.inf
