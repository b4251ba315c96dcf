"""The folders that `save_state` writes, ours and the stock Accelerator's.

Scripts and hooks put their own files in such a folder, before, during and after a save. So the checkpoint is
a folder of its own inside it.
"""

import os
import re
import shutil
import warnings
from glob import escape, glob
from pathlib import Path

import gpuckpt

from .._store.files import sync_file, sync_folder
from .._store.run import ACCELERATE_STATE, ACCELERATE_STOCK
from . import _places

_NAME = re.compile(r"checkpoint_([0-9]+)")
_HOOKS = ".hooks-"


def checkpoint_in(folder: str) -> str:
    return os.path.join(folder, ACCELERATE_STATE)


def is_stock(folder: str) -> bool:
    """The stock class writes this after its models and optimizers. A later save of ours deletes it."""
    return Path(folder, ACCELERATE_STOCK).is_file()


def supersede_stock(folder: str) -> None:
    if is_stock(folder):
        Path(folder, ACCELERATE_STOCK).unlink()
        sync_folder(folder)


def is_finished(folder: str) -> bool:
    return _places.is_ours(checkpoint_in(folder)) or is_stock(folder)


def number_of(folder: str) -> int | None:
    match = _NAME.fullmatch(os.path.basename(folder))
    return int(match[1]) if match else None


def _folders(run: str) -> list[tuple[int, str]]:
    paths = [os.path.join(run, name) for name in (os.listdir(run) if os.path.isdir(run) else ())]
    folders = [path for path in paths if not os.path.isfile(path)]
    return sorted((number, path) for path in folders if (number := number_of(path)) is not None)


def newest(run: str, *, quietly: bool = False) -> str | None:
    for _, folder in reversed(_folders(run)):
        if is_finished(folder):
            return folder
        if not quietly:
            warnings.warn(f"{folder!r} is passed over, because its save never finished", stacklevel=4)
    return None


def _discard(folder: str) -> None:
    """It stops counting before any other file goes."""
    if os.path.islink(folder):
        os.unlink(folder)
        return
    supersede_stock(folder)
    if _places.is_ours(checkpoint_in(folder)):
        _places.delete(checkpoint_in(folder))
    shutil.rmtree(folder)


def rotate(run: str, number: int, limit: int) -> None:
    """Keep `limit` checkpoints up to this one, and the last from before a NaN. Later ones are in flight."""
    folders = [folder for other, folder in _folders(run) if other <= number]
    finished = list(filter(is_finished, folders))
    sound = _places.before_divergence(list(map(checkpoint_in, finished)), "model")
    kept = {*finished[-max(limit, 1) :], *map(os.path.dirname, sound)}
    for folder in folders:
        if folder not in kept:
            _discard(folder)


def for_hooks(folder: str, token: str) -> str:
    """Where hooks write while `folder` still holds the files of the checkpoint before."""
    return os.path.join(folder, _HOOKS + token)


def _staged(folder: str) -> list[str]:
    return glob(os.path.join(escape(folder), _HOOKS + "*"))


def sync(folder: str) -> None:
    for inner, _, names in os.walk(folder):
        for path in (os.path.join(inner, name) for name in names):
            if os.path.isfile(path):
                sync_file(path)
        sync_folder(inner)


def move_in(folder: str, token: str | None) -> None:
    """Put the hooks' files of the committed save in place, and drop those of saves that failed."""
    source = os.path.join(folder, f"{_HOOKS}{token}")
    for inner, folders, names in os.walk(source):
        target = os.path.join(folder, os.path.relpath(inner, source))
        os.makedirs(target, exist_ok=True)
        for name in names + [name for name in folders if os.path.islink(os.path.join(inner, name))]:
            os.replace(os.path.join(inner, name), os.path.join(target, name))
        sync_folder(target)
    for stale in _staged(folder):
        shutil.rmtree(stale)


def recover(folder: str) -> None:
    """Finish what a crash left of `move_in`."""
    if _staged(folder) and is_finished(folder) and not is_stock(folder):
        with gpuckpt.open(checkpoint_in(folder)) as reader:
            move_in(folder, reader.metadata["accelerate"]["hooks"])
