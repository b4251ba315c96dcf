"""Copies the files that a node lacks from a node that has them, between the nodes' local folders."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from .._core.errors import CorruptCheckpointError, listing, printable
from .._store.files import storage_errors
from .collective import Collective
from .group import communicator_of
from .ring import Ring, usable_devices

# Less goes through the group's store, and spares the backend its new connections.
LEAST_RING_BYTES = 64 << 20
_RING_PIECE_BYTES, _STORE_PIECE_BYTES = 32 << 20, 2 << 20


def _current_gpus() -> list[int]:
    torch = sys.modules.get("torch")
    return [torch.cuda.current_device()] if torch and torch.cuda.is_initialized() else []


def _schedule(collective: Collective, folder: str, reports: list[Any]) -> tuple[list[Any], str | None]:
    """Rows of (name, size, sender, receiver), and the kind of device to pass them through."""
    holders: dict[str, list[tuple[int, int]]] = {}
    for rank, report in enumerate(reports):
        for name, size in report["has"].items():
            holders.setdefault(name, []).append((rank, size))
    wanted = [(name, rank) for rank, report in enumerate(reports) for name in report["lacks"]]
    if lost := sorted({name for name, _ in wanted} - holders.keys()):
        with collective.as_group_error():
            raise CorruptCheckpointError(
                printable(f"no node has these files of {folder}:") + listing(lost, 3)
            )
    rows, loads = [], Counter[int]()
    for name, receiver in sorted(wanted):  # so that each receiver has a turn before any has two
        sender, size = min(holders[name], key=lambda holder: loads[holder[0]])
        loads[sender] += size
        rows.append((name, size, sender, receiver))
    kinds = set.intersection(*(set(report["devices"]) for report in reports))
    return rows, min(kinds) if kinds and loads.total() >= LEAST_RING_BYTES else None


class _Link:
    """A rank that cannot read or write a piece goes on all the same, or its peer would wait for it."""

    def __init__(self, collective: Collective, ring: Ring | None) -> None:
        self._collective, self._ring = collective, ring
        self._piece_bytes = _RING_PIECE_BYTES if ring else _STORE_PIECE_BYTES
        self.error: OSError | None = None

    def _pieces(self, size: int) -> Iterable[tuple[int, Any]]:
        starts = range(0, size or 1, self._piece_bytes)
        return ((at, np.zeros(min(self._piece_bytes, size - at), np.uint8)) for at in starts)

    def send(self, path: str, size: int, receiver: int) -> None:
        for offset, piece in self._pieces(size):
            with suppress(OSError), open(path, "rb") as file:  # the checksums will tell of zeros
                file.seek(offset)
                file.readinto(piece)
            if self._ring and size:
                self._ring.shift(piece, receiver, None, receiver)
            else:
                self._collective.send(receiver, piece.tobytes())

    def receive(self, path: str, size: int, sender: int) -> None:
        for offset, piece in self._pieces(size):
            if self._ring and size:
                self._ring.shift(None, sender, piece, sender)
            else:
                piece = self._collective.receive(sender)
            try:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with open(path, "ab" if offset else "wb") as file:
                    file.write(piece)
            except OSError as error:
                self.error = self.error or error


def fetch_files(
    group: object,
    folder: str,
    lacking: Callable[[], list[str]],
    sizes: Callable[[list[str]], dict[str, int]],
    make_room: Callable[[int], None],
) -> None:
    """Every rank calls this, with its own node's folder. It raises on all, or on none.

    `lacking` gives the names that this rank is to receive, and `sizes` tells which of some it can send.
    """
    with communicator_of(group).collective("transfer", "a copy between local folders") as collective:
        collective.declare_rounds("wanted", "schedule", "room", "done")
        lacks = lacking()
        wanted = collective.exchange("wanted", lacks, lambda every: sorted(set().union(*every)))
        if not wanted:
            return
        devices = usable_devices(group, _current_gpus())
        report = {"lacks": lacks, "has": sizes(wanted), "devices": list(devices)}
        rows, kind = collective.exchange(
            "schedule", report, lambda every: _schedule(collective, folder, every)
        )
        if lacks:
            make_room(sum(size for _, size, _, receiver in rows if receiver == collective.rank))
        collective.exchange("room", None, len)
        link = _Link(collective, kind and Ring(group, devices[kind]))
        # All follow one order, so no two ranks wait for each other.
        for name, size, sender, receiver in rows:
            if sender == collective.rank:
                link.send(os.path.join(folder, name), size, receiver)
            elif receiver == collective.rank:
                link.receive(os.path.join(folder, name), size, sender)
        if link.error is not None:
            with storage_errors("cannot take files from another node", folder):
                raise link.error
        collective.exchange("done", None, len)
