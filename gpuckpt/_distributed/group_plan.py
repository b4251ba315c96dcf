"""A group's plan: where each shared tensor goes, and which rank writes which box."""

import uuid
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .._core.dtypes import ITEMSIZE
from .._core.errors import CheckpointError, listing
from .._core.graph import TensorInfo
from .._core.source import Int64Array
from .._core.view import Box, Spec
from .._format.grid import Grid
from .._format.layout import PACKED, SPLIT, named_grid
from .._format.names import Namer
from .._format.splits import sides_of
from .._format.tiling import Chosen, chosen_grid
from .._state.kinds import shown
from .outline import digest
from .tensor_index import Cell, ShardMap, Tensor, index_tensors
from .twins import Twins, find_twins

# Replicated tensors are divided among ranks in pieces of at most 1/8 of a rank's share of the bytes,
# which bounds the imbalance.
_PIECES = 8
_LEAST_PIECE = 128 << 10


class Entry(NamedTuple):
    tensor: Tensor
    pieces: tuple[Cell, ...]  # they cover the tensor, and each lies within one rank's box
    writers: tuple[int, ...]  # the rank that writes each piece
    how: Grid | str  # a named array, PACKED or SPLIT
    path: str  # of the named array


@dataclass(frozen=True)
class GroupPlan:
    id: str
    entries: list[Entry]
    numbers: dict[str, list[int]]  # for each distinct outline, the indices of its tensors' entries
    commons: dict[str, Any]  # the distinct outlines, by their hash
    outlines: list[tuple[str, Any]]  # for each rank, such a hash and its boxes
    window_bytes: int  # the smallest of any rank
    replica_sets: dict[str, list[int]]  # as `_replica_sets` gives them
    twins: Twins | None  # for a local tier on several nodes

    def numbers_of(self, rank: int) -> list[int]:
        return self.numbers[self.outlines[rank][0]]

    def to_json(self) -> dict[str, Any]:
        """What rank 0 sends to the others. Pieces and writers that many tensors share are listed once."""
        pieces = {id(entry.pieces): entry.pieces for entry in self.entries}
        places = {key: k for k, key in enumerate(pieces)}
        writers: dict[tuple[int, ...], int] = {}
        rows = [
            (
                own.tensor.key,
                places[id(own.pieces)],
                writers.setdefault(own.writers, len(writers)),
                own.how,
                own.path,
                own.tensor.shard_map.replicated and not own.tensor.shard_map.form.unsynced,
            )
            for own in self.entries
        ]
        return {
            "entries": rows,
            "pieces": list(pieces.values()),
            "writers": list(writers),
            "numbers": list(self.numbers.values()),
            "twins": self.twins and self.twins.to_json(self.entries),
            "outline": list(
                map({name: k for k, name in enumerate(self.numbers)}.get, (o[0] for o in self.outlines))
            ),
        }


def _nbytes(shard_map: ShardMap) -> int:
    return prod(shard_map.form.shape) * ITEMSIZE[shard_map.form.dtype] if shard_map.cells else 0


class _Cut(NamedTuple):
    how: Grid | str
    pieces: tuple[Cell, ...]
    sizes: Int64Array
    choices: Int64Array  # for each piece, a row of ranks that can write it


def _files(grid: Grid, cell: Cell) -> list[Cell]:
    axes = [
        [(at, min(step, start + side - at)) for at in range(start, start + side, step)]
        for start, side, step in zip(*cell, grid.shard, strict=True)
    ]
    return [(tuple([at for at, _ in box]), tuple([side for _, side in box])) for box in product(*axes)]


def _cut(
    shard_map: ShardMap,
    key: str,
    options: dict[str, Any],
    window_bytes: int,
    piece_bytes: int,
    primaries: Container[int | None] | None,
) -> _Cut:
    form, cells, cap = shard_map.form, shard_map.cells, options["max_shard_bytes"]
    holders = [ranks[:1] for ranks in shard_map.holders] if form.unsynced else shard_map.holders
    if primaries is not None:
        holders = [[rank for rank in ranks if rank in primaries] for ranks in holders]
    most = max(map(len, holders), default=1)
    spec = Spec(TensorInfo(form.dtype, form.shape, "", ""), tuple(Box(*cell, ()) for cell in cells))
    grid = None
    if cells and form.chunk:
        chosen = Chosen(0, key, form.chunk, prod(form.chunk) * ITEMSIZE[form.dtype])
        grid = chosen_grid(spec, chosen, cap, window_bytes)
    elif cells and _nbytes(shard_map) >= options["pack_below"]:
        grid = named_grid(spec, min(cap, piece_bytes) if most > 1 and len(cells) == 1 else cap, window_bytes)
    rows = [(cell, (ranks * most)[:most]) for cell, ranks in zip(cells, holders, strict=True)]
    if grid is not None and most > 1:
        rows = [(file, ranks) for cell, ranks in rows for file in _files(grid, cell)]
    regular = form.sharded and len(cells) > 1 and sides_of(cells) is not None
    pieces = tuple([piece for piece, _ in rows])
    sizes = np.array([prod(shape) * ITEMSIZE[form.dtype] for _, shape in pieces], np.int64)
    choices = np.array([ranks for _, ranks in rows], np.int64).reshape(-1, most)
    return _Cut(grid or (SPLIT if regular else PACKED), pieces, sizes, choices)


def _choose_writers(cut: _Cut, loads: Int64Array) -> tuple[int, ...]:
    """Choose the least loaded writers, and add to their loads."""
    if isinstance(cut.how, Grid) and cut.choices.shape[1] > 1:
        chosen = []
        for ranks, size in zip(cut.choices, cut.sizes, strict=True):
            chosen.append(int(ranks[loads[ranks].argmin()]))
            loads[chosen[-1]] += size
        return tuple(chosen)
    # Take all pieces from one replica, so that a few rules in the manifest describe all tensors.
    writers = cut.choices[:, loads[cut.choices].sum(axis=0).argmin()]
    np.add.at(loads, writers, cut.sizes)
    return tuple(writers.tolist())


def _same_options(commons: dict[str, Any], outlines: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    first = commons[outlines[0][0]]
    for rank, (name, _) in enumerate(outlines):
        for option, value in commons[name]["options"].items():
            if value != first["options"][option]:
                ours = first["options"][option]
                raise ValueError(
                    f"the ranks must agree, but {option} is {ours!r} on rank 0, and {value!r} on rank {rank}"
                )
        if extra := sorted({*commons[name]["files"]} - {*first["files"]}):
            raise ValueError(f"files: rank {rank} has {extra[0]!r}, but only rank 0's files are written")
    options: dict[str, Any] = first["options"]
    return options


def _structure_changed(keys: Iterable[str]) -> CheckpointError:
    return CheckpointError(
        "the state's keys or shapes changed on some ranks, while others had already taken their snapshot by "
        "the last save's plan. The next save plans anew; a blocking one always does."
        + listing(map(shown, keys))
    )


def _entries_in_use(tensors: list[Tensor], started: dict[int, GroupPlan]) -> dict[str, Entry]:
    """By key, the entries of earlier plans that some rank is already writing, and that cannot change."""
    signatures, in_use, faults = {tensor.signature for tensor in tensors}, dict[str, Entry](), set()
    for plan, rank in {
        (plan.id, plan.outlines[rank][0]): (plan, rank) for rank, plan in started.items()
    }.values():
        for entry in map(plan.entries.__getitem__, plan.numbers_of(rank)):
            if (
                entry.tensor.signature not in signatures
                or in_use.setdefault(entry.tensor.key, entry)[1:] != entry[1:]
            ):
                faults.add(entry.tensor.key)
    if faults:
        raise _structure_changed(sorted(faults))
    return in_use


def _replica_sets(tensors: list[Tensor], settings: object) -> dict[str, list[int]]:
    """Group the replicated tensors by the ranks that hold them. Each group's key hashes its contents."""
    shard_maps = {tensor.shard_map for tensor in tensors}
    ranks = {own: frozenset(chain(*own.holders)) for own in shard_maps if own.replicated}
    replica_sets: dict[frozenset[int], list[int]] = {}
    for k, tensor in enumerate(tensors):
        if tensor.shard_map in ranks:
            replica_sets.setdefault(ranks[tensor.shard_map], []).append(k)
    return {
        digest([settings, [tensors[k].signature for k in replicas]]): replicas
        for replicas in replica_sets.values()
    }


def make_group_plan(
    commons: dict[str, Any],
    outlines: list[tuple[str, Any]],
    started: dict[int, GroupPlan],
    kept: Iterable[GroupPlan] = (),
    nodes: Sequence[int] = (),
) -> GroupPlan:
    """Decide which rank writes which piece of each tensor.

    Args:
        commons: The distinct outlines, by their hash.
        outlines: For each rank, its outline's hash and its boxes.
        started: The ranks that did not wait for this plan, each with the earlier plan that it follows.
        kept: Earlier plans that some rank has cached. A later save may follow one of them on some ranks and
            this one on others, so replicas that both have must be divided in the same way.
        nodes: Each rank's node, for a local tier. Every node then gets a copy of the replicas that it holds.
    """
    options = _same_options(commons, outlines)
    tensors, numbers = index_tensors(commons, outlines)
    window_bytes = min(common["window"] for common in commons.values())
    in_use = _entries_in_use(tensors, started)
    if any(plan.window_bytes != window_bytes for plan in started.values()):
        raise _structure_changed([])
    twins = find_twins(commons, outlines, nodes) if any(nodes) else None
    primaries = None if twins is None else set(twins.primaries) - {None}
    share = sum(_nbytes(tensor.shard_map) for tensor in tensors) // len(primaries or outlines)
    piece_bytes = max(_LEAST_PIECE, share // _PIECES)
    cuts: dict[ShardMap, _Cut] = {}
    for key, shard_map, *_ in tensors:
        if shard_map not in cuts:
            cuts[shard_map] = _cut(shard_map, key, options, window_bytes, piece_bytes, primaries)
    # Assign what only one rank holds first. Replicas then even out the loads, the largest pieces first.
    turns = {own: (cut.choices.shape[1] > 1, -cut.sizes.max(initial=0)) for own, cut in cuts.items()}
    loads, namer = np.zeros(len(outlines), np.int64), Namer(commons[outlines[0][0]]["files"])
    writers = {
        t.key: _choose_writers(cuts[t.shard_map], loads)
        for t in sorted(tensors, key=lambda t: turns[t.shard_map])
    }
    replica_sets = _replica_sets(tensors, [options, window_bytes])
    earlier = [
        plan.entries[k]
        for plan in kept
        for replicas in replica_sets
        for k in plan.replica_sets.get(replicas, ())
    ]
    reused, entries = {entry.tensor.key: entry for entry in earlier} | in_use, []
    for tensor in tensors:
        cut, old = cuts[tensor.shard_map], in_use.get(tensor.key)
        entry = reused.get(tensor.key) or Entry(tensor, cut.pieces, writers[tensor.key], cut.how, "")
        path = namer.array(tensor.key) if isinstance(entry.how, Grid) else ""
        if old and old.path != path:
            raise _structure_changed([tensor.key])
        entries.append(entry._replace(tensor=tensor, path=path))
    return GroupPlan(uuid.uuid4().hex, entries, numbers, commons, outlines, window_bytes, replica_sets, twins)
