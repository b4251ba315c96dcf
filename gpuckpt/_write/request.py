"""What one save is asked to do: its options, with the paths resolved and `base=` found but not yet read."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .._core.errors import CheckpointError, CheckpointNotFoundError, printable
from .._core.process import Latch
from .._format.layout import LayoutOptions
from .._read.root import committed, inventory
from .._read.stored import StoredSource
from .._store import in_bucket, open_store
from .._store.contract import Inventory, Store
from .options import Checked, PathLike, SaveOptions
from .pending import running


@dataclass(frozen=True)
class Base:
    """An earlier checkpoint, whose unchanged files the save may share."""

    pending: Sequence[Latch]  # the ends of this process's saves to it
    open: Callable[[], StoredSource | None]  # None if it is missing or unreadable


@dataclass(frozen=True)
class Request:
    store: Store
    inventory: Inventory
    block: bool  # the caller waits for the commit, so a few small buffers will do
    overwrite: bool = False
    layout: LayoutOptions = field(default_factory=LayoutOptions)
    files: dict[str, bytes] = field(default_factory=dict)
    reject_nan: bool = False
    base: Base | None = None
    progress: object = None
    # Text files of which each rank has a part. One that is empty on all ranks is not written.
    joined_files: dict[str, bytes] = field(default_factory=dict)
    id: str | None = None  # for the manifest, if the caller must know it before the commit


class BaseIfAny(str):
    """The path of a base that the user did not type, and that may be gone."""


def _exists(store: Store) -> bool:
    return bool(store.read_root(1) or store.steps()) if in_bucket(store) else os.path.exists(store.path)


def _readable(store: Store) -> StoredSource | None:
    with suppress(CheckpointError):
        return committed(store)
    return None


def _open(store: Store) -> StoredSource | None:
    """The checkpoint there, or a run's newest that can be read."""
    with suppress(CheckpointError):
        return _readable(store) or next(filter(None, (_readable(own) for _, own in store.steps())), None)
    return None


def _names_bucket(path: PathLike) -> bool:
    scheme, found, _ = os.fsdecode(path).lower().partition("://")
    return bool(found) and scheme.isalnum() and scheme != "file"


def _base(path: PathLike, target: Store, storage_options: Mapping[str, Any] | None) -> Base | None:
    # No file is shared between a disk and a bucket, and the options fit only one of them.
    if _names_bucket(path) != in_bucket(target):
        return None
    try:
        store = open_store(path, storage_options)
    except ValueError as error:
        raise ValueError(f"base: {error}") from None
    earlier = [own._ended for own in running() if store.path in (own._path, os.path.dirname(own._path))]
    # The path itself, or the run that it is in, has nothing yet at a first save.
    is_own = store.path in (target.path, os.path.dirname(target.path))
    if not (is_own or earlier or isinstance(path, BaseIfAny) or _exists(store)):
        way_out = "correct the path, or pass None to write everything"
        raise CheckpointNotFoundError(printable(f"base: there is nothing at {store.path}; {way_out}"))
    return Base(earlier, partial(_open, store))


def request_for(path: PathLike, options: SaveOptions, checked: Checked, *, block: bool) -> Request:
    """Call it before the save counts as running."""
    store = open_store(path, options.get("storage_options"))
    return Request(
        store=store,
        inventory=inventory,
        block=block,
        overwrite=checked.overwrite,
        layout=checked.layout,
        files=checked.files,
        reject_nan=checked.reject_nan,
        base=None if checked.base is None else _base(checked.base, store, options.get("storage_options")),
        progress=options.get("progress"),
    )
