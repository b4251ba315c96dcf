"""Who begins and commits a save: one process alone, or the ranks of a group together."""

import platform
import sys
import uuid
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from operator import attrgetter
from typing import NamedTuple, Protocol

import xxhash

from .._adapters.registry import FRAMEWORKS
from .._core.graph import Graph
from .._core.progress import Activity
from .._core.sharding import Rank
from .._core.version import VERSION
from .._format.layout import Layout, Places
from .._format.manifest import FileRecord, Manifest, describe, write_root
from .._state.kinds import count_tensors
from .._state.walk import Capture
from .._store.contract import Output, Transaction
from .documents import KeyNaming, Share, with_aliases
from .nans import NonFinite
from .request import Request
from .resources import Resources


class Written(NamedTuple):
    """What this process has written of the data."""

    layout: Layout
    paths: list[str]
    records: list[FileRecord]  # in the layout's order
    non_finite: NonFinite  # among the tensors of its share


class Totals(NamedTuple):
    tensors: int
    nbytes: int
    bytes_written: int  # by the coordinator itself


class Coordinator(Protocol):
    """A save calls `begin`, `share`, `describe` and `commit` in turn, and `end` whatever happens."""

    @property
    def rank(self) -> Rank | None: ...

    @property
    def waits(self) -> int:
        """It rises for as long as this process waits for other ranks."""

    def watch(self, activity: Callable[[], Activity]) -> None:
        """In a group, fail the save if its activity stops changing, since the other ranks wait for it."""

    def begin(self, request: Request) -> Output: ...

    def share(self, captured: Capture, resources: Resources) -> Share:
        """What this process is to write. The caller is waiting."""

    def describe(self, layout: Layout) -> None:
        """Do what the commit needs of the state alone, while the data is being written."""

    def commit(self, written: Written) -> Totals: ...

    def cancel(self) -> None:
        """The caller was interrupted. This must be safe at any point of the main thread."""

    def stopped(self) -> bool:
        """Whether the save has been given up, here or on another rank."""

    def end(self, error: BaseException | None, stop_writing: Callable[[], None]) -> BaseException | None:
        """After an error, stop the writing and remove what was written. Return the error to raise."""


class Whole(NamedTuple):
    """A checkpoint's contents, as its manifest lists them."""

    graph: Graph
    places: Places
    paths: list[str]
    files: list[FileRecord]
    non_finite: NonFinite


class Root:
    """Makes the root document, and commits with it."""

    def __init__(self) -> None:
        self._created = datetime.now(UTC)

    def prepare(
        self, whole: Whole, described: dict[str, bytes], files: dict[str, bytes], id: str | None
    ) -> None:
        found = {name: getattr(sys.modules.get(name), "__version__", None) for name in FRAMEWORKS}
        libraries = {name: str(version) for name, version in found.items() if version is not None}
        self._described, self._size = described, 0
        self._manifest = Manifest(
            id=id or uuid.uuid4().hex,
            created=self._created.isoformat(),
            writer={"gpuckpt": VERSION, "python": platform.python_version(), **libraries},
            folder="",
            graph=whole.graph,
            places=whole.places,
            paths=whole.paths,
            files=whole.files,
            user_files={name: (len(data), xxhash.xxh3_128_hexdigest(data)) for name, data in files.items()},
            nans=with_aliases(whole.graph, whole.non_finite.nans),
            infinities=with_aliases(whole.graph, whole.non_finite.infinities),
        )

    def document(self, folder: str) -> bytes:
        """`folder` is the one that holds the files, or "" if they stand beside the root."""
        document = write_root(replace(self._manifest, folder=folder), self._described)
        self._size = len(document)
        return document

    def commit(self, transaction: Transaction) -> int:
        """Return the document's size."""
        transaction.commit(self.document, list(self._manifest.user_files))
        return self._size


class Single:
    """One process writes the whole checkpoint."""

    rank, waits = None, 0

    def __init__(self) -> None:
        self._root, self._cancelled = Root(), False
        self._transaction: Transaction | None = None

    def begin(self, request: Request) -> Output:
        joined = {name: data for name, data in request.joined_files.items() if data}
        self._request = replace(request, files=request.files | joined)
        self._transaction = request.store.begin(request.inventory, overwrite=request.overwrite)
        return self._transaction

    def share(self, captured: Capture, resources: Resources) -> Share:
        self._graph, files = captured.graph, self._request.files
        self._nbytes = sum(map(attrgetter("nbytes"), captured.views.specs))
        return Share(self._graph, captured.views, self._request.layout, files, KeyNaming(self._graph, files))

    def describe(self, layout: Layout) -> None:
        self._described = describe(self._graph, layout.places)

    def commit(self, written: Written) -> Totals:
        assert self._transaction is not None
        # The manifest lists files array by array, and the layout device by device.
        placed = sorted(zip(written.layout.files, written.records, strict=True))
        whole = Whole(
            self._graph, written.layout.places, written.paths, [own for _, own in placed], written.non_finite
        )
        self._root.prepare(whole, self._described, self._request.files, self._request.id)
        return Totals(count_tensors(self._graph), self._nbytes, self._root.commit(self._transaction))

    def watch(self, activity: Callable[[], Activity]) -> None:
        pass

    def cancel(self) -> None:
        self._cancelled = True

    def stopped(self) -> bool:
        return self._cancelled

    def end(self, error: BaseException | None, stop_writing: Callable[[], None]) -> BaseException | None:
        if error is not None:
            stop_writing()
            if self._transaction is not None:
                self._transaction.abort()
        return error
