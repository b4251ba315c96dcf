"""Asynchronous, checksummed checkpoints for GPU training, stored as Zarr."""

import typing as _typing
from importlib import import_module as _import_module

from . import tree
from ._api.reader import Reader, StoredTensor, open, verify
from ._api.restore import RestoreStatus, load, restore
from ._api.save import Saver, remove, save, save_async
from ._core.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    DeviceError,
    MismatchError,
    NaNError,
    StorageError,
    UnsupportedStateError,
)
from ._core.version import VERSION as _VERSION
from ._state.asset import Asset
from ._state.custom import NoDependency, PerRank, RNGState, register
from ._state.structure import list_objects
from ._tf.checkpoint import Checkpoint
from ._tf.module import Module
from ._tf.saveables import SaveableCompatibilityConverter, SaveableObject, SaveSpec
from ._tf.trackable import Trackable
from ._tf.variable import Variable
from ._write.pending import PendingSave, SaveReport

if _typing.TYPE_CHECKING:
    from ._export import Exported, Signature, export, load_exported
    from ._manager import CheckpointManager

__version__ = _VERSION
__all__ = [
    "Asset",
    "Checkpoint",
    "CheckpointError",
    "CheckpointExistsError",
    "CheckpointManager",
    "CheckpointNotFoundError",
    "CorruptCheckpointError",
    "DeviceError",
    "Exported",
    "MismatchError",
    "Module",
    "NaNError",
    "NoDependency",
    "PendingSave",
    "PerRank",
    "RNGState",
    "Reader",
    "RestoreStatus",
    "SaveReport",
    "SaveSpec",
    "SaveableCompatibilityConverter",
    "SaveableObject",
    "Saver",
    "Signature",
    "StorageError",
    "StoredTensor",
    "Trackable",
    "UnsupportedStateError",
    "Variable",
    "export",
    "list_objects",
    "load",
    "load_exported",
    "open",
    "register",
    "remove",
    "restore",
    "save",
    "save_async",
    "tree",
    "verify",
]

# Loaded on first use, so that a command starts quickly.
_LATER = {
    "CheckpointManager": "_manager",
    "Exported": "_export",
    "Signature": "_export",
    "export": "_export",
    "load_exported": "_export",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *_LATER})


if not _typing.TYPE_CHECKING:  # or a type checker would take any misspelled name

    def __getattr__(name: str) -> object:
        if name not in _LATER:
            raise AttributeError(f"module 'gpuckpt' has no attribute {name!r}")
        return getattr(_import_module(f".{_LATER[name]}", __name__), name)


# So that tracebacks and pickles name the public place, which never moves.
for _error in (CheckpointError, *CheckpointError.__subclasses__()):
    _error.__module__ = __name__
