"""Finds a run's steps in the nodes' local folders, and brings each node the files that it needs of one."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ..._core.errors import CheckpointError, CorruptCheckpointError, printable
from ..._core.threads import IO_THREADS, run_all
from ..._read.stored import FileDamageError, StoredSource
from ..._read.verify import is_intact, verify_source
from ..._store.contract import ROOT
from ..._store.scratch import check_room
from .folder import Record, read_record
from .nodes import Nodes


class LocalStep(NamedTuple):
    step: int
    identity: str  # of its root
    record: Record


class Found(NamedTuple):
    nodes: Nodes
    steps: list[LocalStep]
    """This run's, the newest first."""
    foreign: list[int]
    """Of another run, or of a job that another has superseded."""
    damaged: list[int]


def find(nodes: Nodes, run: str, read_tag: Callable[[], bytes | None]) -> Found:
    """Every rank calls this. Rank 0 reads the run directory's tag."""
    directory = nodes.folder.directory

    def look() -> list[Any]:
        rows: list[Any] = []
        with suppress(CheckpointError):
            for step in directory.steps() if nodes.is_leader else ():
                try:
                    source = directory.source(step)
                    rows.append((step, source.identity.hex(), read_record(source)))
                except CheckpointError:
                    rows.append((step, "", None))
        return rows

    def merge(every: list[list[Any]]) -> tuple[list[Any], list[int], list[int]]:
        rows = [row for own in every for row in own]
        records = {(step, identity): Record(*record) for step, identity, record in rows if record}
        tag, _, last = ((records and read_tag()) or b"").decode(errors="replace").partition(" ")
        # The run has reached that step, so a local one must not go on from an earlier.
        reached, ours = int(last) if last.isdecimal() else -1, []
        tagged = [record for record in records.values() if (record.run, record.tag) == (run, tag)]
        for key, record in records.items():
            follows = [anchor for anchor in record.follows if anchor[0] >= reached]
            # An earlier job's step counts too, if this tag's job was copying it to the run directory.
            was_copied = record.owed and any(own.goes_on_from(record.follows[-1]) for own in tagged)
            if follows and (record in tagged or was_copied):
                ours.append((*key, record._replace(follows=follows)))
        readable = {step for step, _ in records}
        return (
            sorted(ours, key=lambda row: -row[0]),
            sorted(readable - {row[0] for row in ours}),
            sorted({row[0] for row in rows} - readable),
        )

    ours, foreign, damaged = nodes.ranks.reduce(look, merge)
    return Found(
        nodes,
        [LocalStep(step, identity, Record(*record)) for step, identity, record in ours],
        foreign,
        damaged,
    )


class NodeCopy:
    """What this node has of one local step. Only the node's first rank looks, and the others have nothing."""

    def __init__(self, nodes: Nodes, wanted: LocalStep, *, verify: bool = False) -> None:
        self._nodes, self._wanted, self._verify = nodes, wanted, verify
        self.path = nodes.folder.directory.run.path(wanted.step)
        self.source: StoredSource | None = None
        self.data_files: dict[str, int] = {}
        self.reopen()

    def reopen(self) -> None:
        with suppress(CheckpointError):
            source = self._nodes.folder.directory.source(self._wanted.step) if self._nodes.is_leader else None
            if source and source.identity.hex() == self._wanted.identity:
                self.source = source
                self.data_files = {source.file_name(k): k for k in range(len(source.manifest.files))}

    def _has(self, name: str) -> bool:
        source = self.source
        with suppress(CheckpointError, FileDamageError):
            if source is None or name == ROOT:
                return source is not None
            if name not in self.data_files:
                source.plain_file(name)
                return True
            source.tail(self.data_files[name])  # it differs too if the file holds a twin's own buffers
            return not self._verify or is_intact(source, self.data_files[name])
        return False

    def sizes(self, names: list[str]) -> dict[str, int]:
        """Of those among these files that the node has."""
        held = zip(names, run_all(self._has, names, IO_THREADS), strict=True)
        return {name: os.path.getsize(os.path.join(self.path, name)) for name, has in held if has}

    def lacking(self, names: list[str]) -> list[str]:
        return sorted(set(names) - self.sizes(names).keys()) if self._nodes.is_leader else []

    def make_room(self, nbytes: int) -> None:
        folder = self._nodes.folder
        folder.claim()
        if self.source is None:
            folder.delete(self._wanted.step.__eq__)
        check_room(folder.path, nbytes)
        os.makedirs(self.path, 0o700, exist_ok=True)


def gather(nodes: Nodes, wanted: LocalStep, *, data: bool = True, verify: bool = False) -> None:
    """Every rank calls this, and may then restore the step from its own node. It raises on all, or on none.

    Without `data`, only the root and the plain files are fetched. With `verify`, damage is found now.
    """
    if not nodes.are_many:
        if verify:
            nodes.ranks.broadcast(lambda: verify_source(nodes.folder.directory.source(wanted.step)))
        return
    # Late, so that a single process never loads the distributed layer.
    from ..._distributed.local_saving import SPREAD_FILE, not_needed_by
    from ..._distributed.transfer import fetch_files

    copy = NodeCopy(nodes, wanted, verify=verify)

    def source() -> StoredSource:
        if copy.source is None:
            copy.reopen()
        if copy.source is None:
            raise CorruptCheckpointError(printable(f"{copy.path} did not arrive whole from another node"))
        return copy.source

    def root() -> list[str]:
        return [ROOT]

    def plain_files() -> list[str]:
        return list(source().manifest.user_files)

    def data_files() -> list[str]:
        unneeded = set[str]()
        if SPREAD_FILE in source().manifest.user_files:
            unneeded = not_needed_by(source().plain_file(SPREAD_FILE), nodes.neighbours, nodes.ranks.size)
        return [name for name in copy.data_files if name not in unneeded]

    def lacking(needed: Callable[[], list[str]]) -> list[str]:
        return copy.lacking(needed()) if nodes.is_leader else []

    for needed in (root, plain_files, data_files)[: 3 if data else 2]:
        fetch_files(nodes.group, copy.path, partial(lacking, needed), copy.sizes, copy.make_room)
