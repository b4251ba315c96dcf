"""Copies a local step to the run directory, when a crash cut short the save that was to put it there."""

from collections import Counter
from dataclasses import replace
from typing import Any

from ..._core.buffers import BUFFER_BYTES, HostBuffer
from ..._core.errors import CorruptCheckpointError, listing, printable
from ..._core.threads import run_all
from ..._format import names, zarr
from ..._format.manifest import describe, write_root
from ..._read.root import inventory
from ..._read.stored import StoredSource
from ..._read.verify import is_intact
from ..._state.kinds import count_tensors
from ..._store.contract import Output, Store, Transaction
from .folder import RECORD_FILE
from .nodes import Nodes
from .recovery import LocalStep, NodeCopy

_FILES_AT_ONCE = 4


def _copy_file(source: StoredSource, file: int, output: Output) -> None:
    name, size = source.file_name(file), source.manifest.files[file].size
    if not is_intact(source, file):
        raise CorruptCheckpointError(printable(f"{source.path} is damaged: {name} has changed"))
    buffer = HostBuffer(min(size, BUFFER_BYTES))
    for offset in range(0, size, BUFFER_BYTES):
        piece = buffer.bytes[: size - offset]
        source.store.read_into(name, offset, piece)
        output.write(name, offset, [piece], last=offset + len(piece) == size)


def _commit(source: StoredSource, transaction: Transaction) -> tuple[int, int, int]:
    """Return the tensors, their bytes, and the bytes written."""
    from ..._distributed.local_saving import SPREAD_FILE

    manifest = source.manifest
    plain = {name: own for name, own in manifest.user_files.items() if name not in (RECORD_FILE, SPREAD_FILE)}
    documents = zarr.documents(manifest.paths, manifest.places.arrays) | {names.DOCUMENT: zarr.GROUP}
    transaction.put_all({name: zarr.dump(own) for name, own in documents.items()})
    transaction.put_all({name: source.plain_file(name) for name in plain})
    described, graph = describe(manifest.graph, manifest.places), manifest.graph
    transaction.commit(
        lambda folder: write_root(replace(manifest, folder=folder, user_files=plain), described), list(plain)
    )
    nbytes = sum(info.nbytes for k, info in enumerate(graph.tensors) if k not in graph.aliases)
    return count_tensors(graph), nbytes, sum(record.size for record in manifest.files)


def promote(nodes: Nodes, wanted: LocalStep, store: Store, topic: str) -> tuple[int, int, int]:
    """Every rank calls this in the background, once rank 0's node has the step's root and plain files."""
    ranks, copy = nodes.ranks, NodeCopy(nodes, wanted)
    source, transactions = copy.source, list[Transaction]()

    def assign(held: list[dict[str, int]]) -> tuple[str, list[list[str]]]:
        if source is None:
            raise CorruptCheckpointError(printable(f"{copy.path} is damaged or gone"))
        if lost := copy.data_files.keys() - set().union(*held):
            raise CorruptCheckpointError(
                printable(f"no node has these files of {copy.path}:") + listing(sorted(lost), 3)
            )
        shares, loads = [list[str]() for _ in held], Counter[int]()
        for name in copy.data_files:
            rank = min((rank for rank, own in enumerate(held) if name in own), key=loads.__getitem__)
            loads[rank] += held[rank][name]
            shares[rank].append(name)
        transactions.append(store.begin(inventory, overwrite=False))
        return transactions[0].share(), shares

    def write() -> None:
        if source is None or not (own := shares[ranks.rank]):
            return
        part = None if transactions else store.join(lambda: token)
        output: Any = part or transactions[0]
        try:
            run_all(lambda name: _copy_file(source, copy.data_files[name], output), own, _FILES_AT_ONCE)
            if part:
                part.finish()
        finally:
            if part:
                part.abort()

    def commit(_: object) -> tuple[int, int, int]:
        assert source is not None
        return _commit(source, transactions[0])

    try:
        token, shares = ranks.reduce(lambda: copy.sizes(list(copy.data_files)), assign, topic)
        return ranks.reduce(write, commit, topic)
    finally:
        for transaction in transactions:
            transaction.abort()
