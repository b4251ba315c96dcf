"""Caches plans, so that a save does not wait for the other ranks.

A rank whose state has the structure of an earlier save starts at once by that save's plan, and tells rank 0
so. If another rank's structure has changed, rank 0 makes a new plan that keeps what is already being written.
"""

import threading
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

from .._core.errors import CheckpointError
from .._format.layout import LayoutOptions
from .._state.walk import Capture
from .group import Communicator
from .group_plan import GroupPlan, make_group_plan
from .rank_plan import Assignment, RankPlan

Kept = TypeVar("Kept")

_ASSIGNMENTS = 4
_PLANS = 4 * _ASSIGNMENTS  # besides those that ranks are known to keep: an answer may still be on its way


def _keep(recent: dict[Any, Kept], key: object, thing: Kept, most: int, spared: Container[Any] = ()) -> None:
    """Add to a least-recently-used cache of `most` entries, which never evicts the `spared` keys."""
    recent.pop(key, None)
    recent[key] = thing
    for old in list(recent)[:-most]:
        if old not in spared:
            del recent[old]


def structure(captured: Capture, options: LayoutOptions, *more: object) -> tuple[object, ...]:
    """Equal for two saves only if their outlines are, and much quicker to make and compare."""
    graph = captured.graph
    edges = graph.root, graph.kinds, graph.names, graph.children, graph.extras
    return captured.views.specs, graph.aliases, captured.buffers, options, *edges, *more


class Planner:
    """One rank's cache of plans, for one process group. A local tier has its own, with each rank's node."""

    def __init__(self, nodes: Sequence[int] = ()) -> None:
        self.nodes, self._lock = nodes, threading.Lock()
        self._assignments: dict[tuple[object, str], Assignment] = {}
        self._rank_plans: dict[tuple[object, str], tuple[tuple[object, ...], RankPlan]] = {}
        self._plans: dict[str, GroupPlan] = {}  # on rank 0

    def rank_plan(self, saver: object, wanted: tuple[object, ...]) -> RankPlan | None:
        with self._lock:
            known = [entry for (own, _), entry in self._rank_plans.items() if own is saver]
        return next((rank_plan for seen, rank_plan in reversed(known) if seen == wanted), None)

    def assignment(self, saver: object, signature: str) -> Assignment | None:
        return self._assignments.get((saver, signature))

    def kept(self) -> list[str]:
        """The ids of the plans that this rank has cached."""
        with self._lock:
            return [assignment.plan for assignment in self._assignments.values()]

    def remember(self, saver: object, seen: tuple[object, ...], rank_plan: RankPlan) -> None:
        with self._lock:
            _keep(self._assignments, (saver, rank_plan.outline.signature), rank_plan.assignment, _ASSIGNMENTS)
            _keep(self._rank_plans, (saver, rank_plan.outline.signature), (seen, rank_plan), _ASSIGNMENTS)

    def forget(self) -> None:
        with self._lock:
            self._assignments.clear()
            self._rank_plans.clear()

    def plan(self, requests: list[Any], read: Callable[[str], Any]) -> tuple[GroupPlan, bool]:
        """On rank 0: the plan, and whether it is new. A request has an earlier plan's id, or an outline."""
        ids = {name for request in requests for name in request["kept"]}
        with self._lock:
            kept = [plan for name, plan in self._plans.items() if name in ids]
            earlier = {
                rank: self._plans.get(own["plan"]) for rank, own in enumerate(requests) if "plan" in own
            }
        known = {rank: plan for rank, plan in earlier.items() if plan is not None}
        if len(known) < len(earlier):
            raise CheckpointError("rank 0 no longer has the plan of another rank; the next save plans anew")
        is_new = len(known) < len(requests) or len({plan.id for plan in known.values()}) > 1
        if is_new:
            commons, outlines = dict[str, Any](), []
            for rank, request in enumerate(requests):
                name, boxes = known[rank].outlines[rank] if rank in known else request["outline"]
                if name not in commons:
                    commons[name] = known[rank].commons[name] if rank in known else read(name)
                outlines.append((name, boxes))
            started = {rank: plan for rank, plan in known.items() if requests[rank]["started"]}
        plan = make_group_plan(commons, outlines, started, kept, self.nodes) if is_new else known[0]
        with self._lock:
            _keep(self._plans, plan.id, plan, _PLANS, ids)
        return plan, is_new


_planners: weakref.WeakKeyDictionary[Communicator, Planner] = weakref.WeakKeyDictionary()


def planner_of(communicator: Communicator) -> Planner:
    return _planners.get(communicator) or _planners.setdefault(communicator, Planner())
