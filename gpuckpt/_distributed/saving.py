"""One rank's part in a collective save.

There are two rounds. The first gives every rank the plan, and a token with which it joins rank 0's
transaction. In the second, each rank reports its durable files and rank 0 commits.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from .._core.errors import CheckpointError, CorruptCheckpointError, printable
from .._core.graph import Graph
from .._core.process import Latch, spawn
from .._core.progress import Activity
from .._core.sharding import Rank
from .._core.source import Int64Array
from .._core.view import Views
from .._format import names, zarr
from .._format.layout import Layout
from .._format.manifest import describe
from .._format.parse import read_root
from .._state.kinds import count_tensors
from .._state.walk import Capture
from .._store.contract import Output, Part, Transaction
from .._write.coordinator import Root, Totals, Written
from .._write.documents import Share
from .._write.request import Request
from .._write.resources import Resources
from .group import communicator_of
from .group_plan import GroupPlan
from .outline import Outline, outline
from .planner import planner_of, structure
from .rank_plan import Assignment, RankPlan, read_assignment
from .replicas import compare_digests
from .reports import assemble, report_layout
from .split import split_graph


class GroupSave:
    """The `Coordinator` of a save by a group."""

    _output: Output
    _plan: GroupPlan  # on rank 0
    _rank_plan: RankPlan
    _graph: Graph

    def __init__(self, group: object, saver: object, topic: str = "save") -> None:
        """Call on the caller's thread, so that ranks number saves alike. `saver` keys the plan cache."""
        communicator = communicator_of(group)
        self.rank = Rank(communicator.rank, communicator.size)
        self._planner, self._saver, self._cancelled = planner_of(communicator), saver, Latch()
        cancelled = self._cancelled
        self._collective = communicator.collective(topic, "a collective save", lambda: cancelled.is_set)
        self._collective.declare_rounds("plan", "report")
        self._transaction: Transaction | None = None
        self._part: Part | None = None
        self.fingerprints: Callable[[], Int64Array] | None = None  # of this rank's replicas
        self._root, self._bytes_written = Root(), 0
        self._requested, self._answered = False, Latch()
        self._answer: dict[str, Any] | BaseException = CheckpointError("the save was abandoned")
        self._groups: set[str] = set()

    def cancel(self) -> None:
        self._cancelled.set()

    def watch(self, activity: Callable[[], Activity]) -> None:
        self._collective.watch(activity)

    @property
    def waits(self) -> int:
        return self._collective.waits

    def stopped(self) -> bool:
        return self._cancelled.is_set or self._collective.error is not None

    def begin(self, request: Request) -> Output:
        self._request, store = request, request.store
        if self._collective.is_leader:
            self._output = self._transaction = store.begin(request.inventory, overwrite=request.overwrite)
        else:
            self._output = self._part = store.join(lambda: str(self._await_plan()["token"]))
        return self._output

    def _request_plan(self, own: Outline, assignment: Assignment | None, started: bool) -> None:
        collective = self._collective
        try:
            if assignment is None:
                request: dict[str, Any] = {"outline": (collective.put_once(own.common), own.boxes)}
            else:
                request = {"plan": assignment.plan, "started": started}
            request["kept"] = self._planner.kept()
            self._answer = answer = collective.exchange("plan", request, self._decide)
            if assignment is not None and started:
                assignment.plan = answer["plan"]
        except BaseException as error:
            self._answer = collective.fail(error)
        finally:
            self._answered.set()

    def _decide(self, requests: list[Any]) -> dict[str, Any]:
        with self._collective.as_group_error():
            self._plan, is_new = self._planner.plan(requests, self._collective.fetch)
        waiting = is_new and not all(request.get("started") for request in requests)
        notice = self._plan.to_json() if waiting else None
        return {"plan": self._plan.id, "notice": notice, "token": self._token()}

    def _token(self) -> str:
        assert self._transaction is not None
        return self._transaction.share()

    def _await_plan(self) -> dict[str, Any]:
        self._answered.wait()
        if isinstance(self._answer, BaseException):
            raise self._answer
        return self._answer

    def _find_rank_plan(self, captured: Capture, resources: Resources) -> RankPlan:
        options, files = self._request.layout, [*self._request.files, *self._request.joined_files]
        planner, window_bytes = self._planner, resources.window_bytes(captured.views, options, True)
        seen = structure(captured, options, files, window_bytes)
        rank_plan = planner.rank_plan(self._saver, seen)
        own = rank_plan.outline if rank_plan else outline(captured, options, files, window_bytes)
        assignment = planner.assignment(self._saver, own.signature)
        self._requested = True
        if assignment is not None and not self._request.block:
            spawn(lambda: self._request_plan(own, assignment, True), "gpuckpt-ranks")
        else:
            self._request_plan(own, assignment, False)
            answer = self._await_plan()
            if answer["notice"] is not None:
                assignment = read_assignment(answer["plan"], answer["notice"], self.rank.number)
        assert assignment is not None
        if rank_plan is None or rank_plan.assignment is not assignment:
            rank_plan = RankPlan(own, assignment, captured.views.specs, options, self.rank.number)
        planner.remember(self._saver, seen, rank_plan)
        return rank_plan

    def share(self, captured: Capture, resources: Resources) -> Share:
        self._graph = captured.graph
        self._rank_plan = rank_plan = self._find_rank_plan(captured, resources)
        # At every save: each rank writes a part of a replica, so replicas that differed would be mixed.
        if rank_plan.replicas.labels:
            self.fingerprints = resources.fingerprint(rank_plan.replicas.selection.of(captured.views))
        return self._share_of(rank_plan.selection.of(captured.views))

    def _share_of(self, views: Views) -> Share:
        files = self._request.files if self._collective.is_leader else {}
        return Share(self._rank_plan.graph, views, self._rank_plan.options, files, self._rank_plan)

    def _put_groups(self, paths: Iterable[str]) -> None:
        new = {f"{group}/{names.DOCUMENT}" for group in names.groups(paths)} | {names.DOCUMENT}
        new, data = new - self._groups, zarr.dump(zarr.GROUP)
        self._groups |= new
        self._output.put_all(dict.fromkeys(new, data))
        self._bytes_written += len(new) * len(data)

    def _digests(self) -> list[Any]:
        """Rows of (shared tensor, start, fingerprint)."""
        found = [] if self.fingerprints is None else self.fingerprints().tolist()
        return [(*label, own) for label, own in zip(self._rank_plan.replicas.labels, found, strict=True)]

    def describe(self, layout: Layout) -> None:
        collective, digests = self._collective, self._digests()
        self._await_plan()
        if collective.is_leader:
            self._put_groups(filter(None, (entry.path for entry in self._plan.entries)))
        public, private = split_graph(self._graph, self._rank_plan.outline)
        self._report = {
            "public": collective.put_once(public),
            "private": private,
            "digests": collective.put_once(digests),
            "joined": {name: data.decode() for name, data in self._request.joined_files.items()},
        }

    def _finish_report(self, written: Written) -> dict[str, Any]:
        report = self._report | report_layout(self._rank_plan, written)
        if self._part is not None:
            self._part.finish()
        return report

    def commit(self, written: Written) -> Totals:
        tensors, nbytes = self._collective.exchange("report", self._finish_report(written), self._publish)
        return Totals(tensors, nbytes, self._bytes_written)

    def _put_joined_files(self, reports: list[Any]) -> dict[str, bytes]:
        texts = {name: "".join(it["joined"][name] for it in reports) for name in self._request.joined_files}
        files = {name: text.encode() for name, text in texts.items() if text}
        self._output.put_all(files)
        self._bytes_written += sum(map(len, files.values()))
        return files

    def _prepare_root(self, reports: list[Any], files: dict[str, bytes]) -> tuple[int, int]:
        """Return the checkpoint's tensors and bytes."""
        collective = self._collective
        with collective.as_group_error():
            whole = assemble(self._plan, reports, collective.fetch, self._request.layout.compression)
            compare_digests(self._plan, [report["digests"] for report in reports], collective.fetch)
        self._put_groups(whole.paths)
        self._root.prepare(whole, describe(whole.graph, whole.places), files, self._request.id)
        try:
            # The manifest was merged from many ranks, so check that it parses before committing it.
            read_root(self._root.document(""), self._request.store.path)
        except CorruptCheckpointError as error:
            raise CheckpointError(
                printable(f"the ranks' states do not add up to a checkpoint: {error}")
            ) from None
        if self.stopped():
            raise collective.error or CheckpointError("the save was interrupted")
        stored = (info for k, info in enumerate(whole.graph.tensors) if k not in whole.graph.aliases)
        return count_tensors(whole.graph), sum(info.nbytes for info in stored)

    def _publish(self, reports: list[Any]) -> tuple[int, int]:
        assert self._transaction is not None
        totals = self._prepare_root(reports, self._request.files | self._put_joined_files(reports))
        self._collective.begin_commit()
        self._bytes_written += self._root.commit(self._transaction)
        return totals

    def _forget_plans(self, error: BaseException) -> None:
        self._planner.forget()

    def end(self, error: BaseException | None, stop_writing: Callable[[], None]) -> BaseException | None:
        hurry = not isinstance(error, Exception | None)
        if error is not None:
            error = self._collective.fail(error)
            self._forget_plans(error)
            stop_writing()
            if self.fingerprints is not None:
                with suppress(CheckpointError):
                    self._digests()  # the GPU may still be reading the tensors
            if self._part is not None:
                self._part.abort()
            if self._requested:
                self._answered.wait()
        # Wait for the others to stop writing before rank 0 removes the staging directory.
        self._collective.watch(None)
        self._collective.leave(hurry)
        if error is not None and self._transaction is not None:
            self._transaction.abort()
        return error
