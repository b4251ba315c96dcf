"""The checkpoint plugin, for whichever of Lightning's two packages it is mixed with."""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

import torch

import gpuckpt

from .._core.access import Access
from .._core.disk import DOCUMENT
from .._write.options import PathLike
from . import _places
from ._frequent import Settings
from ._lightning_values import decode, encode
from ._private import require, require_version
from ._queue import Queue, wait_for_all, wait_for_path

# Saves of these names block: Slurm requeues the job next, or a launcher or the Tuner reads the checkpoint.
_URGENT = re.compile(r"hpc_ckpt_.*|\.temp\.ckpt|\.lr_find_.*|\.scale_batch_size_.*")
_LEAST_VERSION = "2.5.3"
_WEIGHTS = "state_dict/"
_log = logging.getLogger("gpuckpt")


def _place(path: PathLike) -> str:
    """One spelling for each place, which a later `chdir` does not move. A link is not followed."""
    text = os.fspath(path).removeprefix("file://")
    if re.match(r"\w{2,}:/", text):
        return text
    folder, name = os.path.split(os.path.abspath(os.path.expanduser(text)))
    return os.path.join(os.path.realpath(folder), name)


def _incoming(path: str) -> str:
    """Where what will replace `path` waits. `ckpt_path="last"` finds `last.incoming.ckpt` too."""
    stem, extension = os.path.splitext(path)
    return f"{stem}.incoming{extension}"


def source_of(path: PathLike) -> str:
    """Where to read. A crash inside `_move_in` leaves the checkpoint under its other name."""
    place = _place(path)
    return _incoming(place) if not os.path.lexists(place) and os.path.isdir(_incoming(place)) else place


def _move_in(path: str) -> None:
    # No rename puts a folder in place of a file, or the reverse.
    if not (os.path.islink(_incoming(path)) and (os.path.islink(path) or os.path.isfile(path))):
        _places.delete(path)
    _places.rename(_incoming(path), path)


def _point(link: str, target: str) -> None:
    _places.delete(_incoming(link))
    os.symlink(os.path.relpath(target, os.path.dirname(link)), _incoming(link), target_is_directory=True)
    _move_in(link)


def _is_linked(path: str) -> bool:
    with suppress(OSError), os.scandir(os.path.dirname(path)) as entries:
        return any(entry.is_symlink() and os.path.realpath(entry) == path for entry in entries)
    return False


def _is_stock_file(pl: Any, place: str, storage_options: Mapping[str, Any] | None) -> bool:
    """Lightning reaches a URL through fsspec, which knows nothing of our `storage_options`."""
    with suppress(ImportError):  # without that fsspec package, Lightning wrote nothing there
        return not storage_options and bool(pl.core.saving.get_filesystem(place).isfile(place))
    return False


def _is_superseded(pl: Any, stock_file: str) -> bool:
    """In a bucket, a file and a checkpoint of ours can have one name."""
    files, root = pl.core.saving.get_filesystem(stock_file), f"{stock_file}/{DOCUMENT}"
    files.invalidate_cache()
    return bool(files.isfile(root) and files.modified(root) >= files.modified(stock_file))


def _read(pl: Any, place: str, storage_options: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Read our checkpoint into host memory. None if it is a stock file, which Lightning reads."""
    if _is_stock_file(pl, place, storage_options) and not _is_superseded(pl, place):
        return None
    state = gpuckpt.load(place, storage_options=storage_options)
    checkpoint: dict[str, Any] = decode(state, pl.utilities.AttributeDict)
    return checkpoint


class Plugin:
    _pl: ClassVar[Any]

    def __init__(
        self,
        *,
        saver: gpuckpt.Saver | None = None,
        storage_options: Mapping[str, Any] | None = None,
        local: str | os.PathLike[str] | None = None,
        local_every: int | None = None,
        overhead: float | None = None,
        **save_options: Any,
    ) -> None:
        require_version("Lightning", self._pl.__version__, _LEAST_VERSION)
        callback = self._pl.callbacks.ModelCheckpoint
        library, calls = f"Lightning {self._pl.__version__}", self._pl.trainer.call
        require(callback, library, "file_exists", "_link_checkpoint", "_save_checkpoint")
        require(calls, library, "_call_callback_hooks", "_call_lightning_module_hook")
        require(self._pl.plugins.Precision, library, "_wrap_closure")
        if storage_options is not None and not isinstance(storage_options, Mapping):
            raise TypeError(f"storage_options is a dict, not {type(storage_options).__name__}")
        self._queue = Queue(saver, save_options, Settings(local, local_every, overhead))
        self._storage_options, self._wants_last = storage_options, False
        self._blocks = False
        self._step: object = None  # of the last save
        self._link_targets: dict[str, str] = {}
        self._deferred: list[str] = []  # to be removed once the link has moved on from them
        self._newest: str | None = None
        self._optimizers: list[Any] = []  # during `Trainer.save_checkpoint`
        self._sharded_by: Any = None  # the strategy, during a save that all of its ranks make
        self._may_overlap = False  # the save that a ModelCheckpoint is making
        # A step, and the saves of it that may yet turn out torn, each with its `weights_only`.
        self._unconfirmed: tuple[int | None, dict[str, bool]] = None, {}

    def _options_for(self, path: str) -> Mapping[str, Any] | None:
        return None if os.path.isabs(path) else self._storage_options

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        """Snapshot `checkpoint`, and write it in the background.

        Args:
            checkpoint: What Lightning saves.
            path: The folder or bucket URL. A checkpoint that is there is replaced.
            storage_options: For a bucket, in place of the plugin's own.

        Raises:
            UnsupportedStateError: The checkpoint holds something that only pickle could save.
            CheckpointError: This save, or an earlier one, failed.
        """
        place, state, ranks = _place(path), encode(checkpoint), self._sharded_by
        group = None if ranks is None else torch.distributed.group.WORLD
        if self._queue.is_saving_locally:
            self._queue.save(place, state, block=False, group=group)
            return
        is_leader = ranks is None or ranks.is_global_zero
        aside, access = self._make_way(place) if is_leader else (None, None)
        if ranks is not None:
            place, aside = ranks.broadcast((place, aside))
        step_before, step = self._step, checkpoint.get("global_step")
        self._step, self._newest = step, place
        storage_options = storage_options or self._options_for(place)
        save = partial(self._queue.save, storage_options=storage_options, group=group)
        if aside:
            save(aside, state, block=True)
            if access:
                _places.restrict(aside, access)
                _places.rename(aside, _incoming(place))
            if is_leader:
                _move_in(place)
        else:
            self._deferred = [other for other in self._deferred if other != place]
            block = self._blocks or bool(_URGENT.fullmatch(os.path.basename(place)))
            overlap = self._optimizers if self._queue.overlap.allows(by_default=self._may_overlap) else None
            again = step is not None and step == step_before
            save(place, state, block=block, again=again, overlap=overlap or False)
            if is_leader and not (os.path.isabs(place) or storage_options):
                self._queue.then(place, partial(self._delete_stock_object, place))
        self._remove_deferred()
        if self._blocks:
            self._queue.close()

    def _make_way(self, place: str) -> tuple[str | None, Access | None]:
        """Where to write instead, if a link or a stock checkpoint is there; and who may read that."""
        if self._link_targets.pop(place, None):
            self._queue.drain(place)
        # Lightning replaces a link itself; through it we would overwrite one of the best checkpoints.
        if not (os.path.islink(place) or os.path.isfile(place) or _places.is_stock_shards(place)):
            return None, None
        self._queue.drain()
        _places.delete(_incoming(place))
        if not (access := _places.private_access(place)):
            return _incoming(place), None
        # Hidden, since `ckpt_path="last"` would pick a folder that a crash had left empty.
        folder, name = os.path.split(_incoming(place))
        _places.restrict(hidden := os.path.join(folder, f".{name}"), access)
        return hidden, access

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Wait for the saves so far, and read ours or Lightning's own file."""
        self.wait()
        wait_for_path(path)  # another plugin may be saving there
        place = source_of(path)
        checkpoint = _read(self._pl, place, self._options_for(place))
        if checkpoint is None:
            given = {"map_location": map_location, "weights_only": weights_only}
            options = {name: value for name, value in given.items() if value is not None}
            checkpoint = self._pl.plugins.TorchCheckpointIO().load_checkpoint(path, **options)
        elif map_location is not None:
            checkpoint = self._pl.utilities.move_data_to_device(checkpoint, _device(map_location, "cpu"))
        return checkpoint

    def remove_checkpoint(self, path: PathLike) -> None:
        """Remove it in the background, once the saves before have committed; if one fails, never."""
        place = _place(path)
        if place in self._link_targets.values() or _is_linked(place):
            self._deferred.append(place)
        else:
            self._queue.then(place, partial(self._delete, place, self._newest))
        if self._blocks:
            self.wait()

    def _nonfinite_keys(self, place: str) -> set[str]:
        return _places.nonfinite_keys(place, _WEIGHTS, self._options_for(place))

    def _delete(self, place: str, newest: str | None) -> None:
        if newest and (nans := self._nonfinite_keys(newest)) and (lost := nans - self._nonfinite_keys(place)):
            _log.warning("%r is kept, because %r holds NaN or infinity in %s", place, newest, min(lost))
        elif os.path.isabs(place):
            _places.delete(place)
        else:
            self._delete_stock_object(place)
            with suppress(gpuckpt.CheckpointNotFoundError):
                gpuckpt.remove(place, storage_options=self._storage_options)

    def _delete_stock_object(self, url: str) -> None:
        if _is_stock_file(self._pl, url, self._storage_options):
            # Not through Lightning, which would delete all that has this prefix.
            self._pl.core.saving.get_filesystem(url).rm_file(url)

    def _link(self, target: PathLike, link: PathLike) -> None:
        target, link = _place(target), _place(link)
        if target != link:
            self._link_targets[link] = target
            self._queue.hold_readers(link, self._queue.then(link, partial(_point, link, target)))
            self._remove_deferred()

    def _remove_deferred(self) -> None:
        deferred, self._deferred = self._deferred, []
        for place in deferred:
            self._queue.then(place, partial(self._delete, place, self._newest))

    def _is_leaving(self, link: PathLike) -> bool:
        return os.path.islink(link) and os.path.realpath(link) in map(os.path.realpath, self._deferred)

    def _wait_for(self, path: PathLike) -> None:
        if _place(path) in self._deferred:
            self._remove_deferred()
        self._queue.drain(_place(path))

    def wait(self) -> None:
        """Wait for every save and removal so far. Call it before anything else reads a new checkpoint.

        Raises:
            CheckpointError: A save failed.
            OSError: A removal or a link failed.
        """
        self._remove_deferred()
        self._queue.wait()

    def teardown(self) -> None:
        """As `wait`, and free the buffers. Until training starts again, a save blocks."""
        self._blocks = True
        self._remove_deferred()
        self._queue.close()


def plugin_of(trainer: Any) -> Plugin | None:
    plugin = getattr(getattr(trainer, "strategy", None), "checkpoint_io", None)
    return plugin if isinstance(plugin, Plugin) else None


def _device(map_location: Any, saved: str) -> Any:
    """Where `torch.load` would put a tensor that was saved on this device."""
    if isinstance(map_location, Mapping):
        return torch.device(map_location.get(saved, saved))
    if callable(map_location):
        storage = map_location(torch.UntypedStorage(0), saved)
        return torch.device(saved) if storage is None else storage.device
    if map_location is not None:
        return torch.device(map_location)
    device = torch.device(saved)
    return device if torch.get_device_module(device).is_available() else torch.device("cpu")


def load_module(
    pl: Any,
    cls: Any,
    path: PathLike,
    /,
    *,
    storage_options: Mapping[str, Any] | None = None,
    **arguments: Any,
) -> Any:
    if not {pl.LightningModule, pl.LightningDataModule}.intersection(getattr(cls, "__mro__", ())):
        raise TypeError(
            f"load_from_checkpoint takes a subclass of {pl.__name__}'s LightningModule or "
            f"LightningDataModule, and then the path; not {cls!r}"
        )
    wait_for_all()
    place = source_of(path)
    checkpoint = _read(pl, place, storage_options)
    if checkpoint is None:
        return cls.load_from_checkpoint(path, **arguments)

    saving, key = pl.core.saving, cls.CHECKPOINT_HYPER_PARAMS_KEY
    require(saving, f"Lightning {pl.__version__}", "_load_state", "_pl_migrate_checkpoint")
    map_location, strict, file, _ = (
        arguments.pop(name, None) for name in ("map_location", "strict", "hparams_file", "weights_only")
    )
    checkpoint = saving._pl_migrate_checkpoint(checkpoint)
    if file is not None:
        if not os.path.isfile(file):
            raise FileNotFoundError(f"hparams_file {os.fspath(file)!r} does not exist")
        is_csv = os.fspath(file).lower().endswith(".csv")
        read = saving.load_hparams_from_tags_csv if is_csv else saving.load_hparams_from_yaml
        checkpoint[key] = read(file)
    checkpoint.setdefault(key, {}).update(arguments)
    made = saving._load_state(cls, checkpoint, strict=strict, **arguments)
    if isinstance(made, pl.LightningDataModule):
        return made
    with gpuckpt.open(place, storage_options=storage_options) as reader:
        saved = next((reader[name].device for name in reader if name.startswith(_WEIGHTS)), "cpu")
    return made.to(_device(map_location, str(saved)))
