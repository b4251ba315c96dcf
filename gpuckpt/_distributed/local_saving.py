"""A collective save to a local tier, and the save to the run directory that shares its snapshot.

All nodes get the same root. Each has only the files of its own ranks, which mirror their primaries'.
"""

import json
import os
from base64 import b64decode, b64encode
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._core.errors import StorageError
from .._core.source import Bytes
from .._core.view import Views
from .._format import names
from .._format.layout import COMMON, MIRRORED, Layout
from .._state.walk import Capture
from .._store.contract import Output, Store
from .._store.files import storage_errors
from .._write.coordinator import Totals, Written
from .._write.documents import Share
from .._write.request import Request
from .._write.resources import Resources
from .planner import Planner
from .saving import GroupSave

SPREAD_FILE = "local-files.json"
# The first two nodes also keep the small files that only one rank writes, such as its generators'.
_CARRIED_BYTES, _KEEPERS = 4 << 20, 2


def _as_text(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: b64encode(data).decode() for name, data in files.items()}


def _from_text(files: Mapping[str, str]) -> dict[str, bytes]:
    return {name: b64decode(text) for name, text in files.items()}


def not_needed_by(spread: bytes, ranks: Collection[int], size: int) -> set[str]:
    """The data files that hold nothing of these ranks', by a step's SPREAD_FILE."""
    found = json.loads(spread)
    if len(found["classes"]) != size:
        return set()
    classes = {found["classes"][rank] for rank in ranks}
    others = [own for rank, own in enumerate(found["private"]) if rank not in ranks]
    others += [own for rank, own in enumerate(found["sharded"]) if found["classes"][rank] not in classes]
    return {name for own in others for name in own}


class LocalGroupSave(GroupSave):
    def __init__(self, group: object, saver: object, planner: Planner) -> None:
        super().__init__(group, saver, "local")
        self._planner, self._nodes = planner, planner.nodes
        self._node = self._nodes[self.rank.number]
        self._collective.declare_rounds("committed")

    def begin(self, request: Request) -> Output:
        self._request = request
        if self._collective.is_leader:
            self._output = self._transaction = request.store.begin(request.inventory, overwrite=False)
        else:
            self._output = self._part = request.store.join(str)
        return self._output

    def _token(self) -> str:
        return ""

    def describe(self, layout: Layout) -> None:
        self._request = replace(self._request, layout=self._request.layout._replace(compression=None))
        super().describe(layout)

    def _forget_plans(self, error: BaseException) -> None:
        if not isinstance(error, StorageError):  # a full folder must not make each save plan anew
            super()._forget_plans(error)

    def commit(self, written: Written) -> Totals:
        if not any(self._nodes):
            return super().commit(written)
        collective, store = self._collective, self._request.store
        report = self._finish_report(written) | self._report_files(written)
        tensors, nbytes, root, carried = collective.exchange("report", report, self._publish_to_nodes)
        if self._node and self._nodes.index(self._node) == self.rank.number:
            transaction = store.begin(self._request.inventory, overwrite=False)
            if self._node < _KEEPERS:
                transaction.put_all(_from_text(collective.fetch(carried)))
            transaction.commit(lambda _: str(collective.fetch(root)).encode())
        # No node deletes the step before until all have this one.
        collective.exchange("committed", None, len)
        return Totals(tensors, nbytes, self._bytes_written)

    def _report_files(self, written: Written) -> dict[str, Any]:
        layout, folder = written.layout, self._request.store.path
        by_audience: dict[int, list[str]] = {0: [], MIRRORED: [], COMMON: [], MIRRORED | COMMON: []}
        carried, room = {}, _CARRIED_BYTES
        for file, record in zip(layout.files, written.records, strict=True):
            name, audience = (
                names.data_file(written.paths[file.array], file.place),
                layout.audiences[file.array],
            )
            by_audience[audience].append(name)
            if not audience & MIRRORED and record.size <= room:
                with storage_errors("cannot read", folder):
                    carried[name], room = Path(os.path.join(folder, name)).read_bytes(), room - record.size
        sharded = [] if self._rank_plan.is_twin else by_audience[MIRRORED]
        return {"private_files": by_audience[0], "sharded_files": sharded, "carried": _as_text(carried)}

    def _publish_to_nodes(self, reports: list[Any]) -> tuple[int, int, str, str]:
        assert self._transaction is not None and self._plan.twins is not None
        spread = {
            "classes": self._plan.twins.classes,
            "private": [report["private_files"] for report in reports],
            "sharded": [report["sharded_files"] for report in reports],
        }
        files = {SPREAD_FILE: json.dumps(spread).encode()}

        def carried_to(node: int) -> dict[str, str]:
            others = [report for report, own in zip(reports, self._nodes, strict=True) if own != node]
            return {name: text for report in others for name, text in report["carried"].items()}

        self._output.put_all(files | _from_text(carried_to(0)))
        files |= self._request.files | self._put_joined_files(reports)
        totals = self._prepare_root(reports, files)
        self._bytes_written += self._root.commit(self._transaction)
        deposit = self._collective.put_once
        return *totals, deposit(self._root.document("").decode()), deposit(carried_to(1) | _as_text(files))


class _PrivateOutput:
    """A twin's output to the run directory, which gets the mirrored files from their primary."""

    def __init__(self, output: Output, is_private: Callable[[str], bool]) -> None:
        self._output, self._is_private, self.abort = output, is_private, output.abort
        self.dropped: list[int] = []  # sizes

    def put(self, name: str, data: bytes) -> None:
        self.put_all({name: data})

    def put_all(self, contents: Mapping[str, bytes]) -> None:
        self.dropped += [len(data) for name, data in contents.items() if not self._is_private(name)]
        self._output.put_all({name: data for name, data in contents.items() if self._is_private(name)})

    def write(self, name: str, offset: int, buffers: Sequence[Bytes], *, last: bool = False) -> None:
        if self._is_private(name):
            self._output.write(name, offset, buffers, last=last)
        else:
            self.dropped.append(sum(map(len, buffers)))

    def reuse(self, name: str, base: Store, base_name: str, size: int, ending: bytes) -> bool:
        return self._is_private(name) and self._output.reuse(name, base, base_name, size, ending)


class RelayedGroupSave(GroupSave):
    """It has the local save's plan, so its own first round only hands out the token."""

    def __init__(self, group: object, saver: object, local: LocalGroupSave) -> None:
        super().__init__(group, saver)
        self._local = local

    def begin(self, request: Request) -> Output:
        self._rank_plan = self._local._rank_plan
        output = super().begin(request)
        self._private = _PrivateOutput(output, self._rank_plan.is_private)
        return self._private if self._rank_plan.is_twin else output

    def share(self, captured: Capture, resources: Resources) -> Share:
        self._graph = captured.graph
        try:
            self._answer = self._collective.exchange("plan", None, lambda _: {"token": self._token()})
        finally:
            self._answered.set()
        return self._share_of(Views(self._rank_plan.selection.specs))

    def describe(self, layout: Layout) -> None:
        self._local._await_plan()
        self.fingerprints = self._local.fingerprints  # only now, since two threads may not wait for them
        if self._collective.is_leader:
            self._plan = self._local._plan
        super().describe(layout)

    def commit(self, written: Written) -> Totals:
        totals = super().commit(written)
        return totals._replace(bytes_written=totals.bytes_written - sum(self._private.dropped))

    def _forget_plans(self, error: BaseException) -> None:
        """The plan is the local save's."""
