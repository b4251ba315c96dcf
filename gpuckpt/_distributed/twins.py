"""Finds the ranks on different nodes that can write the same files, so that each node has its own replicas.

Ranks that hold the same boxes are a *class*. Those of a class at the same position on their nodes are
*twins*. The plan gives work to one of them, the *primary*, and the others mirror its files on their nodes.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from .._format.layout import COMMON, MIRRORED
from .outline import digest
from .tensor_index import ShardMap


class Twins(NamedTuple):
    classes: list[int]  # of the ranks
    primaries: list[int | None]  # None for a rank whose position some node lacks

    def to_json(self, entries: Sequence[Any]) -> dict[str, Any]:
        """Whose pieces each rank writes, and the audience of each of a plan's entries."""
        # An earlier plan's entries may have given work to a rank that is no longer a primary.
        working = set(chain.from_iterable({entry.writers for entry in entries}))
        writers = [k if k in working or own is None else own for k, own in enumerate(self.primaries)]
        shard_maps = {entry.tensor.shard_map for entry in entries}
        common = set(filter(self._spans_classes, shard_maps))
        audiences = []
        for tensor, _, _, how, _ in entries:
            # Buffers may differ between twins. In a pack they would spoil the copy of all beside them.
            is_unsynced = tensor.shard_map.form.unsynced
            mirrored = MIRRORED * (not (is_unsynced and isinstance(how, str)))
            audiences.append(mirrored | COMMON * (is_unsynced or tensor.shard_map in common))
        return {"writers": writers, "audiences": audiences}

    def _spans_classes(self, shard_map: ShardMap) -> bool:
        return any(len(set(map(self.classes.__getitem__, ranks))) > 1 for ranks in shard_map.holders)


def find_twins(commons: dict[str, Any], outlines: Sequence[tuple[str, Any]], nodes: Sequence[int]) -> Twins:
    contents = {name: digest({**common, "files": None}) for name, common in commons.items()}
    numbers: dict[tuple[str, str], int] = {}
    classes = [numbers.setdefault((contents[name], digest(boxes)), len(numbers)) for name, boxes in outlines]
    members: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, (own, node) in enumerate(zip(classes, nodes, strict=True)):
        members[own][node].append(rank)
    primaries: list[int | None] = [None] * len(outlines)
    for by_node in members.values():
        for position, twins in enumerate(zip(*by_node.values(), strict=False)):
            for rank in twins:  # the nodes take turns, so that they share the writing to the run directory
                primaries[rank] = twins[position % len(twins)]
    return Twins(classes, primaries)
