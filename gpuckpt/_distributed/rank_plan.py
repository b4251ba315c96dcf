"""One rank's part of a group's plan: the boxes that it writes, and those that it only compares."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from operator import mul, sub
from typing import Any, NamedTuple

import numpy as np

from .._core.graph import Graph, Shape, tensor_refs
from .._core.keys import Verbatim
from .._core.source import Int64Array
from .._core.view import Box, Spec, Views, make_spec
from .._format import names, zarr
from .._format.grid import Grid
from .._format.layout import MIRRORED, Layout, LayoutOptions
from .outline import Outline
from .tensor_index import Cell


class Task(NamedTuple):
    """The pieces of one shared tensor that this rank writes, and where they go."""

    key: str
    pieces: list[Cell]
    how: Grid | str
    path: str
    first: bool  # whether this rank writes the first piece, and so the array's document
    compared: bool  # with the other ranks' replicas


@dataclass
class Assignment:
    plan: str  # the group plan's id, which changes if the others replan while this rank goes on
    tasks: list[Task]
    writer: int  # this rank, or the primary whose files it mirrors
    audiences: list[int] | None  # of the tasks, for a local tier on several nodes


def read_assignment(plan: str, notice: dict[str, Any], rank: int) -> Assignment:
    tasks, found = [], dict[tuple[int, int], list[Cell]]()
    numbers, twins = notice["numbers"][notice["outline"][rank]], notice["twins"]
    writer = twins["writers"][rank] if twins else rank
    for number in numbers:
        key, pieces, writers, how, path, compared = notice["entries"][number]
        ranks = notice["writers"][writers]
        if (pieces, writers) not in found:
            own = zip(notice["pieces"][pieces], ranks, strict=True)
            found[pieces, writers] = [(tuple(at), tuple(sides)) for (at, sides), by in own if by == writer]
        if not isinstance(how, str):
            how = Grid(tuple(how[0]), tuple(how[1]), tuple(how[2]), how[3])
        takes_part = writer == rank or twins["audiences"][number] & MIRRORED
        tasks.append(
            Task(
                key, found[pieces, writers] if takes_part else [], how, path, ranks[:1] == [writer], compared
            )
        )
    return Assignment(plan, tasks, writer, twins and [twins["audiences"][number] for number in numbers])


class BoxSelection(NamedTuple):
    """Parts of a capture's boxes, as tensors of their own."""

    specs: list[Spec]
    boxes: Int64Array  # for each part, the capture's box
    offsets: Int64Array  # for each part, its offset in bytes within that box
    devices: set[int]

    def of(self, views: Views) -> Views:
        addresses = np.array(views.addresses, np.uint64)[self.boxes] + self.offsets.view(np.uint64)
        devices = {device: use for device, use in views.devices.items() if device in self.devices}
        deferrable = views.deferrable and np.frombuffer(views.deferrable, np.uint8)[self.boxes].tobytes()
        return Views(self.specs, addresses.tolist(), list(views.owners), devices, deferrable=deferrable)


def _select(parts: Iterable[tuple[Spec, list[tuple[int, int]]]]) -> BoxSelection:
    every = list(parts)
    specs = [spec for spec, _ in every]
    boxes, offsets = np.array([place for _, own in every for place in own], np.int64).reshape(-1, 2).T.copy()
    return BoxSelection(specs, boxes, offsets, {box.device for spec in specs for box in spec.boxes})


def _pieces(spec: Spec, first_box: int, pieces: Sequence[Cell]) -> tuple[Spec, list[tuple[int, int]]]:
    boxes, places = [], []
    exact = {box.start: k for k, box in enumerate(spec.boxes)}
    for start, shape in pieces:
        k = exact[start] if start in exact else next(k for k, b in enumerate(spec.boxes) if _has(b, start))
        box = spec.boxes[k]
        boxes.append(Box(start, shape, box.strides, box.device))
        places.append((first_box + k, sum(map(mul, map(sub, start, box.start), box.strides))))
    return make_spec(spec.info, tuple(boxes), spec.frozen), places


def _has(box: Box, point: Shape) -> bool:
    return all(0 <= at - low < side for at, low, side in zip(point, box.start, box.shape, strict=True))


class Replicas(NamedTuple):
    """Boxes to compare with other ranks'."""

    selection: BoxSelection
    labels: list[tuple[int, Shape]]  # each one's shared tensor and start


def _replicas(outline: Outline, assignment: Assignment, specs: list[Spec], firsts: list[int]) -> Replicas:
    parts, labels = [], []
    for k, (task, holder) in enumerate(zip(assignment.tasks, outline.holders, strict=True)):
        spec = specs[holder]
        for number, box in enumerate(spec.boxes if task.compared else (), firsts[holder]):
            alone = box._replace(start=(0,) * len(box.shape))
            parts.append((make_spec(spec.info._replace(shape=box.shape), (alone,)), [(number, 0)]))
            labels.append((k, box.start))
    return Replicas(_select(parts), labels)


class RankPlan:
    """What one rank packs and writes. It is valid for as long as the state's structure stays the same."""

    def __init__(
        self, outline: Outline, assignment: Assignment, specs: list[Spec], options: LayoutOptions, rank: int
    ) -> None:
        self.outline, self.assignment, self._rank = outline, assignment, rank
        firsts = [0, *accumulate(len(spec.boxes) for spec in specs)]
        # In the order of their keys, which is how rank 0 lists them in the manifest.
        self.shared = sorted(
            (k for k, task in enumerate(assignment.tasks) if task.pieces),
            key=lambda k: assignment.tasks[k].key,
        )
        tasks = [assignment.tasks[k] for k in self.shared]
        holders = [outline.holders[k] for k in self.shared]
        parts = [_pieces(specs[t], firsts[t], task.pieces) for t, task in zip(holders, tasks, strict=True)]
        parts += [(specs[t], [(box, 0) for box in range(firsts[t], firsts[t + 1])]) for t in outline.private]
        self.selection = _select(parts)
        places = {tensor: k for k, tensor in enumerate(outline.private, len(tasks))}
        chunks = tuple(
            own._replace(tensor=places[own.tensor]) for own in options.chunks if own.tensor in places
        )
        self.options = options._replace(chunks=chunks, assigned=tuple(task.how for task in tasks))
        if assignment.audiences is not None:
            audiences = bytes(map(assignment.audiences.__getitem__, self.shared))
            self.options = self.options._replace(audiences=audiences + bytes(len(outline.private)))
        self.is_twin = assignment.writer != rank
        self._keys = [*(task.key for task in tasks), *outline.private.values()]
        # A flat graph, only so that the writer's errors can name a tensor by its key.
        self.graph = Graph(
            ["dict"],
            [list(map(Verbatim, self._keys))],
            [tensor_refs(len(parts))],
            tensors=[spec.info for spec in self.selection.specs],
        )
        self.replicas = _replicas(outline, assignment, specs, firsts)

    def number(self, tensor: int) -> int:
        """The number of a layout's tensor in this rank's report: shared tensors first, then private ones."""
        shared = self.shared
        return shared[tensor] if tensor < len(shared) else tensor - len(shared) + len(self.assignment.tasks)

    def task(self, tensor: int | None) -> Task | None:
        """The task of a layout's tensor, or None if the tensor is private."""
        return (
            self.assignment.tasks[self.shared[tensor]]
            if tensor is not None and tensor < len(self.shared)
            else None
        )

    def paths(self, layout: Layout) -> list[str]:
        # Mirrored packs are numbered by themselves, so that twins give them the same names.
        own = f"{self._rank}-" if self.assignment.audiences is None else f"{self._rank}-own-"
        stems, counts = (own, f"{self.assignment.writer}-"), (count(), count())
        kinds = [audience & MIRRORED for audience in layout.audiences[len(layout.named) :]]
        paths = [""] * len(layout.named) + [f"~packs/{stems[kind]}{next(counts[kind])}" for kind in kinds]
        namer = names.Namer((), f"~ranks/{self._rank}/")
        for array, tensor in layout.named.items():
            task = self.task(tensor)
            paths[array] = task.path if task else namer.array(self._keys[tensor])
        return paths

    def is_private(self, name: str) -> bool:
        """For a twin: whether no other rank writes the file of this name."""
        return name.startswith((f"~packs/{self._rank}-own-", f"~ranks/{self._rank}/"))

    def documents(self, layout: Layout, paths: list[str]) -> dict[str, dict[str, Any]]:
        """The Zarr documents of the arrays whose first file this rank writes. Rank 0 writes the groups'."""
        tasks = (self.task(layout.named.get(array)) for array in range(len(paths)))
        own = [array for array, task in enumerate(tasks) if task is None or task.first]
        return zarr.array_documents([paths[k] for k in own], [layout.places.arrays[k] for k in own])
