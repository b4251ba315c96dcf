"""Reads a root document, trusting nothing in it."""

import json
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .._core import limits
from .._core.disk import BLOCK
from .._core.dtypes import ITEMSIZE
from .._core.errors import CheckpointError, CorruptCheckpointError, printable
from .._core.graph import Graph, Shape, TensorInfo
from .._core.keys import GraphLimitError, check_limits
from .._core.source import Int64Array
from .._core.version import VERSION as RELEASE
from . import names, values
from .grid import Grid, tiles
from .layout import NOWHERE, Array, Part, Places
from .manifest import FRAME, VERSION, FileRecord, Manifest, canonical, checksum
from .shard import BLOSC_HEADER, CRC_BYTES, tail_bytes
from .splits import ALIGNMENT, Rule, Splits

_MOST_ALIASES = 256
_LARGEST = 1 << 62


class _ManifestError(Exception):
    """What is wrong, worded to follow "the manifest" in a sentence."""


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise _ManifestError(fault)


def _typed(column: Any, kind: type, what: str) -> list[Any]:
    _require(type(column) is list and set(map(type, column)) <= {kind}, f"has a malformed {what}")
    typed: list[Any] = column
    return typed


def _ints(column: Any, low: int, high: int, what: str) -> list[int]:
    numbers = _typed(column, int, what)
    _require(not numbers or low <= min(numbers) <= max(numbers) < high, f"has a {what} that is out of range")
    return numbers


def _words(column: Any, low: int, high: int, what: str) -> Int64Array:
    """As `_ints`, for a long column."""
    numbers = np.fromiter(_typed(column, int, what), np.int64, len(column))
    _require(((low <= numbers) & (numbers < high)).all(), f"has a {what} that is out of range")
    return numbers


def _shapes(column: Any, least: int = 0) -> list[Shape]:
    shapes = list(map(tuple, _typed(column, list, "shape")))
    _require(max(map(len, shapes), default=0) <= limits.MAX_RANK, "has a shape of absurd rank")
    _ints(list(chain.from_iterable(shapes)), least, _LARGEST, "shape")
    return shapes


def _rows(*columns: Collection[Any]) -> Iterator[Any]:
    _require(len(set(map(len, columns))) == 1, "has columns of different lengths")
    return zip(*columns, strict=True)


def _names(stored: Any, count: int) -> Sequence[Hashable]:
    _require((stored if type(stored) is int else len(stored)) == count, "has edges without names")
    if type(stored) is int:
        return range(count)
    _require(type(stored) is list, "has malformed names")
    decoded: list[Hashable] = stored if set(map(type, stored)) == {str} else list(map(values.decode, stored))
    return decoded


class _Infos(NamedTuple):
    """Many tensors have few distinct records, so each is built and checked once."""

    distinct: list[TensorInfo]
    sizes: list[int]
    which: Int64Array  # for each tensor, its index in `distinct`


def _infos(body: Any) -> _Infos:
    columns = [_typed(body["types"][name], str, name) for name in ("dtype", "framework", "device")]
    traits = [tuple(map(tuple, own)) for own in body["types"]["traits"]]
    for name, value in chain.from_iterable(traits):
        _require(type(name) is str and type(value) in (str, bool), "has a malformed trait")
    for dtype in columns[0]:
        _require(dtype in ITEMSIZE, f"has the unknown dtype {dtype[:40]!r}")
    types, shapes = list(_rows(*columns, traits)), _shapes(body["shapes"])
    kind = _words(body["tensors"]["type"], 0, len(types), "type")
    shape = _words(body["tensors"]["shape"], 0, len(shapes), "shape")
    _rows(kind, shape)
    pairs, index = np.unique(kind * len(shapes) + shape, return_inverse=True)
    distinct, sizes = [], []
    for pair in pairs.tolist():
        (dtype, framework, device, own), sides = types[pair // len(shapes)], shapes[pair % len(shapes)]
        size = prod(sides) * ITEMSIZE[dtype]
        # NumPy cannot make even an empty array whose other sides overflow.
        if size > limits.MAX_TENSOR_BYTES or (not size and prod(filter(None, sides)) * ITEMSIZE[dtype] >> 63):
            raise _ManifestError("has a tensor of absurd size")
        distinct.append(TensorInfo(dtype, sides, framework, device, own))
        sizes.append(size)
    return _Infos(distinct, sizes, index)


def _graph(body: Any, infos: _Infos) -> tuple[Graph, bool]:
    """The graph, and whether it has no cycle."""
    nodes, tensors = body["nodes"], list(map(infos.distinct.__getitem__, infos.which.tolist()))
    kinds, children = _typed(nodes["kind"], str, "kind"), _typed(nodes["children"], list, "node")
    edges = [_names(stored, len(own)) for _, stored, own in _rows(kinds, nodes["names"], children)]
    extras = dict(_rows(_ints(body["extras"]["node"], 0, len(kinds), "node"), body["extras"]["to"]))
    pairs = (_ints(body["twins"][name], 0, len(tensors), "twin") for name in ("tensor", "of"))
    aliases = dict(_rows(*pairs))  # which format 1 calls twins
    plain: list[object] = list(map(values.decode, body["values"]))
    roots = [body["root"]] if body["metadata"] is None else [body["root"], body["metadata"]]
    objects = _typed(body.get("objects", []), int, "object")
    refs = _words(
        [*roots, *objects, *extras.values(), *chain.from_iterable(children)], 0, _LARGEST, "reference"
    )
    counts = np.array([len(kinds), len(tensors), len(plain)])
    # `index_of` and `sort_of`, for all references at once.
    _require((refs // 3 < counts[refs % 3]).all(), "has a reference to nothing")
    for alias, of in aliases.items():
        a, b = tensors[alias], tensors[of]
        _require(of not in aliases and (a.shape, a.nbytes) == (b.shape, b.nbytes), "has twins that differ")
    _require(max(Counter(aliases.values()).values(), default=0) <= _MOST_ALIASES, "has absurdly many twins")
    graph = Graph(kinds, edges, children, extras, tensors, aliases, plain, body["root"], body["metadata"])
    graph.objects, links = objects, body.get("links", {"node": [], "tensors": []})
    for node, own in _rows(_ints(links["node"], 0, len(kinds), "node"), links["tensors"]):
        graph.links[node] = _ints(own, -1, len(tensors), "link")
    classes = body.get("classes", {"node": [], "names": []})
    for node, own in _rows(_ints(classes["node"], 0, len(kinds), "node"), classes["names"]):
        graph.classes[node] = _typed(own, str, "class")
    if named := body.get("instances"):
        graph.instances = dict(
            _rows(_typed(named["of"], int, "instance"), _typed(named["class"], str, "class"))
        )
    try:
        return graph, not check_limits(graph)
    except GraphLimitError as error:
        raise _ManifestError(f"is past a limit: {error}") from None


def _array(
    dtype: str, compression: Any, shape: Shape, shard: Shape, chunk: Shape
) -> tuple[Array, int, int, int]:
    """The array, the count of its files, the size of each one's tail, and the least that all take."""
    _require(compression in (None, "zstd"), "has an unknown compression")
    _require(not any(a % b for _, a, b in _rows(shape, shard, chunk)), "has chunks that straddle files")
    grid = Grid(shape, shard, chunk, ITEMSIZE[dtype])
    slots, count = prod(grid.slots), prod(grid.files)
    sane = grid.chunk_bytes <= limits.MAX_CHUNK_BYTES and slots <= limits.MAX_CHUNKS_PER_FILE
    _require(sane, "has an array of absurd size")
    least = (BLOSC_HEADER if compression else grid.chunk_bytes) + CRC_BYTES
    tail = tail_bytes(slots)
    return Array(dtype, grid, compression), count, tail, prod(grid.chunks) * least + count * tail


def _arrays(columns: Any, sizes: list[int]) -> list[Array]:
    """`sizes` are the files'. A model repeats a few layouts many times, so each is checked once."""
    sides = _shapes(columns["shape"]), _shapes(columns["shard"], 1), _shapes(columns["chunk"], 1)
    _rows(columns["path"], columns["dtype"])
    rows = list(_rows(columns["dtype"], columns["compression"], *sides))
    distinct = {row: _array(*row) for row in dict.fromkeys(rows)}
    arrays, first = [], 0
    for array, count, tail, least in map(distinct.__getitem__, rows):
        own = sizes[first : first + count]
        if len(own) < count:
            raise _ManifestError("has an array of absurd size")
        if sum(own) < least or (own and min(own) <= tail):
            raise _ManifestError("has an array larger than its files")
        arrays.append(array)
        first += count
    _require(first == len(sizes), "has files of no array")
    total = sum(array.grid.nbytes * times for array, times in Counter(arrays).items())
    _require(total < _LARGEST, "has arrays of absurd size")
    return arrays


def _check_boxes(arrays: list[Array], boxes: _Infos, array: Int64Array, offset: Int64Array) -> None:
    """Each stored box fits its array, and has its bytes to itself."""
    stored = array != NOWHERE
    index, array, start = boxes.which[stored], array[stored], offset[stored]
    for pair in set((index * len(arrays) + array).tolist()):  # `np.unique` would import numpy.ma
        box, (dtype, grid, _) = boxes.distinct[pair // len(arrays)], arrays[pair % len(arrays)]
        if dtype != box.dtype or (len(grid.shape) != 1 and grid.shape != box.shape):
            raise _ManifestError("has a tensor in an array of another dtype or shape")
    order = np.lexsort((start, array))
    array, start = array[order], start[order]
    end = start + np.array(boxes.sizes, np.int64)[index[order]]
    room, itemsize = np.array([(a.grid.nbytes, a.grid.itemsize) for a in arrays], np.int64).reshape(-1, 2).T
    _require((end <= room[array]).all(), "has a tensor that ends outside its array")
    _require(not (start % itemsize[array]).any(), "has a tensor that starts inside an element")
    _require(((array[1:] != array[:-1]) | (start[1:] >= end[:-1])).all(), "has tensors that overlap")


def _rule(sides: Any, cells: Any, arrays: list[Array]) -> tuple[Rule, str, Shape]:
    """The rule, and the dtype and shape of the tensors that it fits."""
    axes = tuple(
        tuple((side, times) for side, times in _shapes(runs, 1)) for runs in _typed(sides, list, "rule")
    )
    packs = _words(cells, 0, len(arrays), "rule's array")
    sane = 0 < len(axes) <= limits.MAX_RANK and len(packs) > 0
    _require(sane and prod(sum(n for _, n in runs) for runs in axes) == len(packs), "has a malformed rule")
    (dtype, rank), *others = {(arrays[k].dtype, len(arrays[k].grid.shape)) for k in set(cells)}
    _require(rank == 1 and not others, "has a rule whose arrays are not packs of one dtype")
    return Rule(axes, packs, ITEMSIZE[dtype]), dtype, tuple(sum(map(prod, runs)) for runs in axes)


def _splits(body: Any, graph: Graph, arrays: list[Array], others: Int64Array) -> Splits:
    """`others` are the arrays that hold whole tensors or parts."""
    if "splits" not in body:
        return Splits()
    rules = [
        _rule(sides, cells, arrays) for sides, cells in _rows(body["rules"]["sides"], body["rules"]["arrays"])
    ]
    tensors = _ints(body["splits"]["tensor"], 0, len(graph.tensors), "split tensor")
    rule_of = _ints(body["splits"]["rule"], 0, len(rules), "rule")
    _require(len(set(rule_of)) == len(rules), "has a rule of no tensor")
    most = 0
    for tensor, rule in _rows(tensors, rule_of):
        _require(graph.tensors[tensor][:2] == rules[rule][1:], "has a rule that does not fit its tensor")
        most += graph.tensors[tensor].nbytes + ALIGNMENT * len(rules[rule][0].arrays)
    _require(most < _LARGEST, "has split tensors of absurd size")
    splits = Splits([rule for rule, *_ in rules], tensors, rule_of)
    _require(len(splits.rows) == len(tensors), "has a tensor that is split twice")
    if tensors:
        filled = splits.filled(len(tensors))
        room = [array.grid.nbytes for array in arrays[: len(filled)]]
        _require((filled <= room).all(), "has a tensor that ends outside its array")
        _require(not np.isin(filled.nonzero()[0], others).any(), "has tensors that overlap")
    return splits


def _places(body: Any, graph: Graph, infos: _Infos, arrays: list[Array]) -> Places:
    tensors, stored = graph.tensors, body["parts"]
    places = Places(arrays, body["tensors"]["array"], body["tensors"]["offset"])
    array = _words(places.array, NOWHERE, len(arrays), "tensor's array")
    offset = _words(places.offset, 0, _LARGEST, "tensor's offset")
    _rows(tensors, array, offset)
    places.extents = np.stack([array, offset, np.array(infos.sizes, np.int64)[infos.which]])
    owners = _ints(stored["tensor"], 0, len(tensors), "part")
    columns = _words(stored["array"], 0, len(arrays), "part"), _words(stored["offset"], 0, _LARGEST, "part")
    sides = _shapes(stored["start"]), _shapes(stored["shape"], 1)
    parts = [Part(*row) for row in _rows(*sides, stored["array"], stored["offset"])]
    for tensor, part in _rows(owners, parts):
        places.parts.setdefault(tensor, []).append(part)
    for tensor, own in places.parts.items():
        shape = tensors[tensor].shape
        _require(all(len(p.start) == len(p.shape) == len(shape) for p in own), "has parts of another rank")
        whole = tiles(shape, [(part.start, part.shape) for part in own])
        _require(array[tensor] == NOWHERE and whole, "has parts that do not tile")
    places.splits = _splits(body, graph, arrays, np.append(array, columns[0]))
    split = places.splits.rows
    once = all(places.array[tensor] == NOWHERE and tensor not in places.parts for tensor in split)
    _require(once, "has a tensor that is stored twice")
    for tensor in ((array == NOWHERE) & (places.extents[2] > 0)).nonzero()[0].tolist():
        somewhere = tensor in split or tensor in places.parts or tensor in graph.aliases
        _require(somewhere, "has a tensor that is stored nowhere")

    more = [tensors[k]._replace(shape=part.shape) for k, part in zip(owners, parts, strict=True)]
    index = np.append(infos.which, np.arange(len(more)) + len(infos.distinct))
    boxes = _Infos(infos.distinct + more, infos.sizes + [box.nbytes for box in more], index)
    _check_boxes(arrays, boxes, np.append(array, columns[0]), np.append(offset, columns[1]))
    return places


def _manifest(body: Any) -> Manifest:
    stored, own = body["files"], body["user_files"]
    sizes = _ints(stored["size"], BLOCK, _LARGEST, "file size")
    _require(not any(size % BLOCK for size in sizes), "has a file that is not whole blocks")
    crcs, digests = _ints(stored["table_crc"], 0, 1 << 32, "CRC"), _typed(stored["digest"], str, "digest")
    files = list(map(FileRecord._make, _rows(sizes, crcs, digests)))
    paths = _typed(body["arrays"]["path"], str, "path")
    id_, created, folder = _typed([body["id"], body["created"], body["folder"]], str, "header")
    for path in [*paths, folder] if folder else paths:
        if not names.is_inside(path):
            raise _ManifestError(f"points outside the checkpoint, to {path[:200]!r}")
    _require(len(set(paths)) == len(paths), "has two arrays at one path")
    for name in _typed(own["name"], str, "file name"):
        _require(not names.user_file_fault(name), f"points outside the checkpoint, to {name[:200]!r}")
    records = _rows(_ints(own["size"], 0, _LARGEST, "file size"), _typed(own["digest"], str, "digest"))
    user_files = dict(_rows(own["name"], list(records)))
    _typed(list(body["writer"].values()), str, "writer")
    infos = _infos(body)
    graph, acyclic = _graph(body, infos)
    places = _places(body, graph, infos, _arrays(body["arrays"], sizes))
    nans = _ints(body["nans"], 0, len(graph.tensors), "tensor with a NaN") if "nans" in body else None
    infinities = _ints(body.get("infinities", []), 0, len(graph.tensors), "tensor with an infinity")
    writer = body["writer"]
    return Manifest(
        id_, created, writer, folder, graph, places, paths, files, user_files, acyclic, nans, infinities
    )


def _body(root: bytes) -> Any:
    """The manifest's JSON, with its checksum verified; None if this is some other Zarr document."""
    _require(len(root) <= limits.MAX_MANIFEST_BYTES, f"is larger than {limits.MAX_MANIFEST_BYTES:,} bytes")
    head, middle, end = FRAME
    start = len(head) + 32 + len(middle)
    content = memoryview(root)[start : -len(end)]
    # As we write it, the manifest is canonical already.
    if root.endswith(end) and root[:start] == head + checksum(content).encode() + middle:
        return json.loads(bytes(content))
    try:
        document = json.loads(root)
    except ValueError:
        raise _ManifestError("is cut short or is not JSON") from None
    attributes = document.get("attributes") if type(document) is dict else None
    if type(attributes) is not dict or "gpuckpt" not in attributes:
        _require(b'"manifest"' not in root or b'"table_crc"' not in root, "has lost its mark")
        return None
    body, claimed = attributes["gpuckpt"]["manifest"], attributes["gpuckpt"]["checksum"]
    _require(checksum(canonical(body)) == claimed, "does not match its checksum")
    _require((document["zarr_format"], document["node_type"]) == (3, "group"), "is not in a Zarr group")
    _require(body is not None, "is empty")
    return body


def _refuse_newer(body: Any, path: str) -> None:
    (version,) = _ints([body["version"]], 1, _LARGEST, "version")
    needs = [f"format version {version}"] if version > VERSION else []
    needs = needs or [f"the feature {name!r}" for name in _typed(body["requires"], str, "feature list")]
    if needs:
        message = f"{path} needs {' and '.join(needs)}, which gpuckpt {RELEASE} cannot read; upgrade gpuckpt"
        raise CheckpointError(printable(message))


def read_root(root: bytes, path: str) -> Manifest | None:
    """Parse and validate a root document. Return None if it is some other Zarr document."""
    try:
        body = _body(root)
        if body is None:
            return None
        _refuse_newer(body, path)
        return _manifest(body)
    except (CheckpointError, MemoryError, ImportError, OSError):  # a lazy import can raise the last two
        raise
    except _ManifestError as error:
        fault = str(error)
    except RecursionError:
        fault = "nests without end"
    except Exception as error:  # a column of the wrong form, in any of a hundred ways
        fault = f"is malformed ({type(error).__name__}: {str(error)[:200]})"
    raise CorruptCheckpointError(printable(f"{path} is damaged: the manifest in {names.DOCUMENT} {fault}"))
