"""Which array, file and chunk each box of a state goes to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from .._core.disk import BLOCK, round_up
from .._core.dtypes import ITEMSIZE
from .._core.graph import Shape
from .._core.source import Int64Array
from .._core.view import HOST, Spec
from .grid import CHUNK_MARGIN, Cuts, Grid, choose_grid, cut, ravel
from .splits import ALIGNMENT, Splits
from .tiling import Chosen, chosen_grid, common_side

CHUNK_BYTES = 1 << 20
# Smaller, so that one small tensor is read without much of its pack.
PACK_CHUNK_BYTES = 1 << 18
NAMED_BOX_BYTES = 16 << 20
NOWHERE = -1
PACKED, SPLIT = "packed", "split"
# The bits of an audience. Twins on other nodes write a MIRRORED tensor too, and all ranks need a COMMON one.
MIRRORED, COMMON = 1, 2


class LayoutOptions(NamedTuple):
    max_shard_bytes: int = 64 << 20
    pack_below: int = 1 << 16
    compression: str | None = None
    chunks: tuple[Chosen, ...] = ()
    # For the first tensors, the layout that the ranks agreed on: a named array's grid, PACKED or SPLIT.
    assigned: tuple[Grid | str, ...] = ()
    deferrable: bytes = b""  # as in `Views`; such boxes get files of their own, after their device's others
    # For a local tier on several nodes, each tensor's audience. No file holds tensors of two.
    audiences: bytes = b""


class Array(NamedTuple):
    dtype: str
    grid: Grid
    compression: str | None


class Part(NamedTuple):
    """One of a tensor's several boxes: it lies in C order from byte `offset` of an array."""

    start: Shape
    shape: Shape
    array: int
    offset: int


@dataclass
class Places:
    """Where each tensor is: whole in an array, in parts, split, or NOWHERE if it has no bytes of its own."""

    arrays: list[Array] = field(default_factory=list)
    array: list[int] = field(default_factory=list)
    offset: list[int] = field(default_factory=list)
    parts: dict[int, list[Part]] = field(default_factory=dict)
    splits: Splits = field(default_factory=Splits)
    # For a reader: each tensor's array, offset and size, as three rows.
    extents: Int64Array = field(default_factory=lambda: np.empty((3, 0), np.int64))


class File(NamedTuple):
    """A data file. It holds `chunks` consecutive chunks of the layout, starting with the number `first`."""

    array: int
    place: Shape  # in the array's grid of files
    device: int
    first: int
    chunks: int
    deferrable: bool


class Tiled(NamedTuple):
    """A box whose chunks are not contiguous in its C order. `first` is the number of its first chunk."""

    box: int
    strides: Shape
    grid: Grid
    first: int


@dataclass
class Layout:
    places: Places
    named: dict[int, int]  # array -> the tensor that it is named for; the others are packs
    files: list[File]
    cuts: Cuts  # of the boxes, numbered as in `Views.addresses`, into the layout's chunks
    tiled: list[Tiled]  # the boxes that are not in `cuts`
    audiences: list[int]  # of the arrays


def _chunk_bytes(cap: int, buffer_bytes: int) -> int:
    # A chunk may come out twice this size, and must still fit in a buffer, and in a file with its tail.
    room = min(buffer_bytes, cap - 2 * BLOCK) - CHUNK_MARGIN
    return min(CHUNK_BYTES, 1 << (room // 2).bit_length() - 1)


def named_grid(spec: Spec, cap: int, buffer_bytes: int) -> Grid | None:
    """The grid of an array that is the tensor, with each file inside one box, if there is a good one."""
    info, itemsize, chunk_bytes = spec.info, ITEMSIZE[spec.info.dtype], _chunk_bytes(cap, buffer_bytes)
    if len(spec.boxes) < 2:
        return choose_grid(info.shape, itemsize, chunk_bytes, cap)
    side = common_side(info.shape, spec.boxes)
    if side is None or min(prod(box.shape) for box in spec.boxes) * itemsize < NAMED_BOX_BYTES:
        return None
    split = tuple([k for k, extent in enumerate(side) if extent != info.shape[k]])
    grid = choose_grid(side, itemsize, chunk_bytes, cap, split)
    file_bytes = prod(grid.shard) * itemsize
    if 16 * grid.chunk_bytes < chunk_bytes or 8 * file_bytes < min(cap, NAMED_BOX_BYTES):
        return None
    return grid._replace(shape=info.shape)


class _Builder:
    def __init__(self, specs: Sequence[Spec], options: LayoutOptions, buffer_bytes: int) -> None:
        self.options = options
        self.chunk_bytes = _chunk_bytes(options.max_shard_bytes, buffer_bytes)
        self.places = Places([], [NOWHERE] * len(specs), [0] * len(specs))
        self.named: dict[int, int] = {}
        self.files: list[File] = []
        self.chunks = 0
        self.tiled: list[Tiled] = []
        # For each box: its number, offset, size, stripe, chunk size, and the layout's number of chunk 0.
        self.ranges: list[tuple[int, int, int, int, int, int]] = []

    def is_deferrable(self, box: int) -> bool:
        return any(self.options.deferrable[box : box + 1])

    def add_array(self, dtype: str, grid: Grid) -> int:
        self.places.arrays.append(Array(dtype, grid, self.options.compression))
        return len(self.places.arrays) - 1

    def add_files(
        self,
        array: int,
        grid: Grid,
        origin: Shape,
        device: int,
        deferrable: bool,
        boxes: list[tuple[int, int, int]],
    ) -> None:
        """Lay out the part of an array, from file `origin` on, that one device writes."""
        shared = grid.stripe(), grid.chunk_bytes, self.chunks
        self.ranges += [box + shared for box in boxes]
        for index in product(*map(range, grid.files)):
            first = self.chunks + ravel([k * n for k, n in zip(index, grid.slots, strict=True)], grid.chunks)
            place = tuple([a + b for a, b in zip(origin, index, strict=True)])
            self.files.append(File(array, place, device, first, prod(grid.filled(index)), deferrable))
        self.chunks += prod(grid.chunks)

    def add_named(self, tensor: int, spec: Spec, first_box: int, grid: Grid) -> None:
        array = self.places.array[tensor] = self.add_array(spec.info.dtype, grid)
        self.named[array] = tensor
        for number, box in enumerate(spec.boxes, first_box):
            own = grid._replace(shape=box.shape)
            origin = tuple([at // side for at, side in zip(box.start, grid.shard, strict=True)])
            is_tiled = own.nbytes and not own.stripe()
            if is_tiled:
                self.tiled.append(Tiled(number, box.strides, own, self.chunks))
            boxes = [] if is_tiled else [(number, 0, own.nbytes)]
            self.add_files(array, own, origin, box.device, self.is_deferrable(number), boxes)

    def add_pack(
        self, dtype: str, device: int, deferrable: bool, members: list[tuple[int, int, Spec, int]]
    ) -> None:
        array, itemsize, end, boxes = len(self.places.arrays), ITEMSIZE[dtype], 0, []
        for tensor, number, spec, k in members:
            box, offset = spec.boxes[k], round_up(end, ALIGNMENT)
            end = offset + prod(box.shape) * itemsize
            boxes.append((number, offset, end - offset))
            if box.shape == spec.info.shape:
                self.places.array[tensor], self.places.offset[tensor] = array, offset
            else:
                self.places.parts.setdefault(tensor, []).append(Part(box.start, box.shape, array, offset))
        # Chosen in units of 16 bytes, so that a box is as aligned in its chunk as in the pack.
        aim = min(PACK_CHUNK_BYTES, self.chunk_bytes)
        units = choose_grid((round_up(end, 16) // 16,), 16, aim, self.options.max_shard_bytes)
        shape, shard, chunk = (
            (side * 16 // itemsize,) for (side,) in (units.shape, units.shard, units.chunk)
        )
        grid = Grid(shape, shard, chunk, itemsize)
        self.add_files(self.add_array(dtype, grid), grid, (0,), device, deferrable, boxes)


def lay_out(specs: Sequence[Spec], options: LayoutOptions, buffer_bytes: int) -> Layout:
    builder = _Builder(specs, options, buffer_bytes)
    packs: dict[tuple[str, int, bool, bool, bool, int], list[tuple[int, int, Spec, int]]] = {}
    first_box, chosen = 0, {choice.tensor: choice for choice in options.chunks}
    audiences = []
    for tensor, (spec, audience) in enumerate(
        zip(specs, options.audiences or bytes(len(specs)), strict=True)
    ):
        size = spec.info.nbytes
        is_alias = size and not spec.boxes
        grid: Grid | str | None = None
        if tensor < len(options.assigned):
            grid = options.assigned[tensor]
        elif tensor in chosen:
            grid = chosen_grid(spec, chosen[tensor], options.max_shard_bytes, buffer_bytes)
        elif size >= options.pack_below and not is_alias:
            grid = named_grid(spec, options.max_shard_bytes, buffer_bytes)
        if isinstance(grid, Grid):
            builder.add_named(tensor, spec, first_box, grid)
            audiences.append(audience)
        else:
            for k, box in enumerate(spec.boxes):
                kind = spec.info.dtype, box.device, builder.is_deferrable(first_box + k)
                pack = packs.setdefault((*kind, spec.frozen, grid == SPLIT, audience), [])
                pack.append((tensor, first_box + k, spec, k))
        first_box += len(spec.boxes)
    for (dtype, device, deferrable, *_, audience), members in packs.items():
        builder.add_pack(dtype, device, deferrable, members)
        audiences.append(audience)
    columns: Int64Array = np.array(builder.ranges, np.int64).reshape(-1, 6).T
    box, offset, size_column, stripe, chunk_bytes, first_chunk = columns
    cuts = cut(offset, size_column, stripe, chunk_bytes)
    cuts = cuts._replace(which=box[cuts.which], chunk=cuts.chunk + first_chunk[cuts.which])
    # Mirrored files come first, so that twins cut them into the same windows and write the same bytes.
    files = sorted(
        builder.files,
        key=lambda f: (f.device == HOST, f.device, f.deferrable, ~audiences[f.array] & MIRRORED),
    )
    return Layout(builder.places, builder.named, files, cuts, builder.tiled, audiences)
