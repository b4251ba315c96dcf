"""Each rank's report of the files that it wrote, and the layout that rank 0 assembles from them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._core.dtypes import ITEMSIZE
from .._core.graph import Graph
from .._format.grid import Grid, ravel
from .._format.layout import MIRRORED, NOWHERE, SPLIT, Array, Part, Places
from .._format.manifest import FileRecord
from .._format.splits import Rule, Splits, sides_of
from .._write.coordinator import Whole, Written
from .._write.nans import NonFinite
from .group_plan import GroupPlan
from .merge import CommonPart, Merger
from .rank_plan import RankPlan


def report_layout(rank_plan: RankPlan, written: Written) -> dict[str, Any]:
    """A rank's own arrays are numbered from 0. Shared tensor `k`'s named array is `-1 - k`.

    A twin leaves out what it only mirrors.
    """
    layout, paths, records, non_finite = written
    places, arrays, numbers = layout.places, list[Any](), []
    mirrors = [rank_plan.is_twin and audience & MIRRORED for audience in layout.audiences]
    for k, (path, array) in enumerate(zip(paths, places.arrays, strict=True)):
        if mirrors[k]:
            numbers.append(NOWHERE)
        elif rank_plan.task(layout.named.get(k)):
            numbers.append(-1 - rank_plan.number(layout.named[k]))
        else:
            numbers.append(len(arrays))
            arrays.append((path, array.dtype, *array.grid[:3]))
    packs, wholes, parts = [NOWHERE] * len(rank_plan.assignment.tasks), [], list[Any]()
    scattered = []  # split tensors whose pieces are in several packs, as each GPU has its own
    for tensor, (array_, offset) in enumerate(zip(places.array, places.offset, strict=True)):
        task, number, own = rank_plan.task(tensor), rank_plan.number(tensor), places.parts.get(tensor, [])
        if task and rank_plan.is_twin:
            continue
        if task and task.how == SPLIT:
            each = [numbers[part.array] for part in sorted(own)]  # in C order, as the plan has them
            packs[number] = each[0]
            if len(set(each)) > 1:
                scattered.append((number, each))
        elif own:
            parts += [(number, part.start, part.shape, numbers[part.array], part.offset) for part in own]
        elif array_ != NOWHERE and numbers[array_] >= 0:
            wholes.append((number, numbers[array_], offset))
    files = [
        (numbers[file.array], ravel(file.place, places.arrays[file.array].grid.files), *record)
        for file, record in zip(layout.files, records, strict=True)
        if not mirrors[file.array]
    ]
    report = {"arrays": arrays, "packs": packs, "wholes": wholes, "parts": parts, "files": files}
    report["scattered"] = scattered
    return report | {"non_finite": [sorted(map(rank_plan.number, own)) for own in non_finite]}


def _graph(plan: GroupPlan, reports: list[Any], read: Callable[[str], Any]) -> tuple[Graph, list[int]]:
    """The merged graph, and the index in it of each rank's first private tensor."""
    merger, publics = Merger(len(plan.entries)), dict[tuple[str, str], CommonPart]()
    signatures = [(report["public"], name) for report, (name, _) in zip(reports, plan.outlines, strict=True)]
    for rank, signature in enumerate(signatures):
        if signature not in publics:
            publics[signature] = merger.add_public(read(signature[0]), plan.numbers_of(rank), rank)
    firsts = [
        merger.add_private(reports[rank]["private"], publics[signature], rank)
        for rank, signature in enumerate(signatures)
    ]
    graph, numbers = merger.finish(), {entry.tensor.key: k for k, entry in enumerate(plan.entries)}
    graph.aliases.update(
        (k, numbers[own.tensor.alias]) for k, own in enumerate(plan.entries) if own.tensor.alias is not None
    )
    return graph, firsts


def _splits(plan: GroupPlan, reports: list[Any], first_arrays: list[int]) -> Splits:
    tensors = [k for k, entry in enumerate(plan.entries) if entry.how == SPLIT]
    if not tensors:
        return Splits()
    packs = np.empty((len(reports), len(plan.entries)), np.int32)
    columns = {name: np.array(numbers, np.int64) for name, numbers in plan.numbers.items()}
    scattered: dict[int, list[tuple[int, list[int]]]] = {}
    for rank, (report, (name, _)) in enumerate(zip(reports, plan.outlines, strict=True)):
        for k, each in report["scattered"]:
            scattered.setdefault(plan.numbers[name][k], []).append((rank, each))
        packs[rank, columns[name]] = np.array(report["packs"], np.int32) + first_arrays[rank]
    numbers: dict[tuple[int, bytes], int] = {}
    rules, rule_of = list[Rule](), []
    for tensor in tensors:
        entry = plan.entries[tensor]
        writers = np.array(entry.writers)
        arrays = packs[writers, tensor]
        for rank, each in scattered.get(tensor, ()):
            arrays[writers == rank] = np.array(each) + first_arrays[rank]
        rule_of.append(numbers.setdefault((id(entry.pieces), arrays.tobytes()), len(rules)))
        if rule_of[-1] == len(rules):
            sides = sides_of(entry.pieces)
            assert sides is not None
            rules.append(Rule(sides, arrays.astype(np.int64), ITEMSIZE[entry.tensor.shard_map.form.dtype]))
    return Splits(rules, tensors, rule_of)


def assemble(
    plan: GroupPlan, reports: list[Any], read: Callable[[str], Any], compression: str | None
) -> Whole:
    """Raises if the ranks' Python values differ."""
    graph, first_tensors = _graph(plan, reports, read)
    places, paths = Places([], [NOWHERE] * len(graph.tensors), [0] * len(graph.tensors)), list[str]()
    for k, entry in enumerate(plan.entries):
        if isinstance(entry.how, Grid):
            places.array[k] = len(paths)
            places.arrays.append(Array(graph.tensors[k].dtype, entry.how, compression))
            paths.append(entry.path)
    first_arrays, files, found = [], {}, NonFinite(set(), set())
    for rank, report in enumerate(reports):
        first, shared = len(paths), plan.numbers_of(rank)
        first_arrays.append(first)
        private = first_tensors[rank] - len(shared)
        for every, own in zip(found, report["non_finite"], strict=True):
            every.update(shared[k] if k < len(shared) else private + k for k in own)
        for path, dtype, shape, shard, chunk in report["arrays"]:
            grid = Grid(tuple(shape), tuple(shard), tuple(chunk), ITEMSIZE[dtype])
            places.arrays.append(Array(dtype, grid, compression))
            paths.append(path)
        for k, array, offset in report["wholes"]:
            tensor = shared[k] if k < len(shared) else private + k
            places.array[tensor], places.offset[tensor] = first + array, offset
        for k, start, shape, array, offset in report["parts"]:
            part = Part(tuple(start), tuple(shape), first + array, offset)
            places.parts.setdefault(shared[k] if k < len(shared) else private + k, []).append(part)
        for array, place, *record in report["files"]:
            files[first + array if array >= 0 else places.array[shared[-1 - array]], place] = FileRecord(
                *record
            )
    places.splits = _splits(plan, reports, first_arrays)
    found.infinities.difference_update(found.nans)
    return Whole(graph, places, paths, [record for _, record in sorted(files.items())], found)
