"""What a plugin cannot see: where `ModelCheckpoint` goes past it to the disk, and when training runs.

A plugin is never shown the trainer or its callbacks, so their classes are wrapped. For a trainer with
another plugin, each wrapper only calls what it wraps.
"""

import os
import tempfile
import warnings
from contextlib import suppress
from functools import wraps
from importlib import import_module
from typing import Any

import torch

import gpuckpt

from .._core.disk import DOCUMENT
from . import _lightning_frequent, _lightning_overlap, _lightning_sharded, _places
from ._lightning_io import Plugin, plugin_of
from ._lightning_values import decode, encode


def _refuse_unsupported(trainer: Any) -> None:
    strategy = trainer.strategy
    if isinstance(getattr(strategy.checkpoint_io, "checkpoint_io", None), Plugin):
        raise ValueError(
            "gpuckpt's CheckpointIO writes in the background by itself; pass it to the Trainer without "
            f"{type(strategy.checkpoint_io).__name__}"
        )
    if (plugin := plugin_of(trainer)) and isinstance(strategy, plugin._pl.strategies.DeepSpeedStrategy):
        raise ValueError(
            f"{type(strategy).__name__} keeps checkpoints in a format of its own; leave gpuckpt's "
            "CheckpointIO out of the Trainer's plugins"
        )


def _save_checkpoint(stock: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    _refuse_unsupported(trainer)
    if (plugin := plugin_of(trainer)) is None:
        stock(trainer, *args, **kwargs)
        return
    # Outside a run, no teardown may follow, to wait for the save and to raise its failure.
    before, plugin._optimizers = plugin._blocks, list(trainer.optimizers)
    plugin._blocks |= trainer.state.status != "running"
    try:
        stock(trainer, *args, **kwargs)
    finally:
        plugin._blocks, plugin._optimizers = before, []


def _last_in_a_bucket(trainer: Any) -> str | None:
    """Lightning lists these without their URL's scheme, and then looks for them on the local disk."""
    times = {}
    for callback in trainer.checkpoint_callbacks:
        if hasattr(callback, "save_last") and "://" in (folder := str(callback.dirpath)):
            for found in callback._find_last_checkpoints(trainer):
                url = f"{folder.rstrip('/')}/{os.path.basename(found)}"
                for file in filter(callback._fs.isfile, (url, f"{url}/{DOCUMENT}")):
                    times[url] = callback._fs.modified(file)
    # A bucket's times are whole seconds. Within one, "last-v1" follows "last".
    return max(times, key=lambda url: (times[url], len(url), url), default=None)


def _parse_ckpt_path(stock: Any, connector: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kw: Any) -> Any:
    """Lightning trains from scratch if it finds no "last", so it must miss none."""
    trainer = connector.trainer
    if ckpt_path != "last" or plugin_of(trainer) is None:
        return stock(connector, state_fn, ckpt_path, *args, **kw)
    for callback in trainer.checkpoint_callbacks:
        found = callback._find_last_checkpoints(trainer) if hasattr(callback, "save_last") else ()
        if found and all(os.path.islink(path) and not os.path.exists(path) for path in found):
            raise gpuckpt.CheckpointNotFoundError(
                f"{min(found)!r} is a link that leads nowhere; name another checkpoint as ckpt_path, or "
                "delete the link to train from scratch"
            )
    return _last_in_a_bucket(trainer) or stock(connector, state_fn, ckpt_path, *args, **kw)


def _parse_cli_ckpt_path(stock: Any, cli: Any) -> None:
    """`LightningCLI` takes the model's hyperparameters from a checkpoint only if that is a file."""
    command = cli.config.get("subcommand")
    path = cli.config[command].get("ckpt_path") if command else None
    if not (path and _places.is_ours(os.fspath(path))):
        stock(cli)
        return
    try:
        hyperparameters = decode(gpuckpt.load(path, prefix="hyper_parameters"), dict)
    except gpuckpt.MismatchError:  # it has none
        return
    with tempfile.TemporaryDirectory() as folder:
        cli.config[command]["ckpt_path"] = file = os.path.join(folder, "hyperparameters.ckpt")
        torch.save({"hyper_parameters": hyperparameters}, file)
        stock(cli)
    cli.config[command]["ckpt_path"] = path


def _file_exists(stock: Any, callback: Any, filepath: Any, trainer: Any) -> Any:
    # The version counter would give the name of a save in flight to another. Its own "last" it reuses anyway.
    if (plugin := plugin_of(trainer)) and filepath != callback.last_model_path:
        plugin._wait_for(filepath)
        # Lightning has asked to remove this link's target, and so takes the link's name to be free.
        if plugin._is_leaving(filepath):
            filepath = f"{filepath}.absent"  # the call is a collective, so it must still be made
    return stock(callback, filepath, trainer)


def _link_checkpoint(stock: Any, trainer: Any, filepath: Any, linkpath: Any) -> None:
    # A link to a save in flight dangles after a crash, and `ckpt_path="last"` then starts from scratch.
    if (plugin := plugin_of(trainer)) is None:
        stock(trainer, filepath, linkpath)
    elif trainer.is_global_zero:
        plugin._link(filepath, linkpath)


def _on_train_start(stock: Any, callback: Any, trainer: Any, pl_module: Any) -> None:
    _refuse_unsupported(trainer)
    if plugin := plugin_of(trainer):
        plugin._blocks = False  # since an earlier `validate` or `fit`
        # What cannot be saved is refused now, and not after the first epoch.
        for owner in (pl_module, trainer.datamodule):
            if owner is not None:
                encode(dict(owner.hparams), (owner.CHECKPOINT_HYPER_PARAMS_KEY,))
    if plugin and trainer.is_global_zero:
        if trainer.ckpt_path:  # a new run may share its folder with jobs whose locks cannot be seen from here
            _places.clear_stale_files(callback.dirpath)
        for logger in trainer.loggers:
            if getattr(logger, "_log_model", False):
                warnings.warn(
                    f"{type(logger).__name__}'s log_model uploads files, so it will pass over gpuckpt's "
                    "checkpoints, which are folders",
                    stacklevel=2,
                )
    stock(callback, trainer, pl_module)


def _on_train_end(stock: Any, callback: Any, trainer: Any, pl_module: Any) -> None:
    stock(callback, trainer, pl_module)
    # Only rank 0 has saves to wait for, and any rank may read them from the module's `on_train_end` on.
    if plugin := plugin_of(trainer):
        _lightning_overlap.save_torn_again(plugin, trainer, wait=True)
        plugin.teardown()
        trainer.strategy.barrier("gpuckpt")


def _fabric_load(stock: Any, fabric: Any, *args: Any, **kwargs: Any) -> Any:
    """Only rank 0 has saves to wait for. The others would read the checkpoint from before."""
    with suppress(NotImplementedError):  # from the strategies that take no plugin
        if plugin := plugin_of(fabric):
            plugin._queue.drain()
            fabric.barrier()
    return stock(fabric, *args, **kwargs)


def _around(stock: Any, hook: Any) -> Any:
    return wraps(stock)(lambda *args, **kwargs: hook(stock, *args, **kwargs))


def install(pl: Any) -> None:
    callback, cli = pl.callbacks.ModelCheckpoint, None
    connector = getattr(pl.trainer.connectors.checkpoint_connector, "_CheckpointConnector", None)
    with suppress(ImportError):  # from a jsonargparse that does not fit
        cli = import_module(f"{pl.__name__}.cli").LightningCLI
    fabric = import_module(pl.plugins.CheckpointIO.__module__.partition(".plugins")[0]).Fabric
    sharded = pl.strategies.FSDPStrategy, pl.strategies.ModelParallelStrategy
    for owner, name, hook in (
        *((strategy, name, hook) for strategy in sharded for name, hook in _lightning_sharded.HOOKS.items()),
        (fabric, "load", _fabric_load),
        (fabric, "load_raw", _fabric_load),
        (pl.Trainer, "save_checkpoint", _save_checkpoint),
        (callback, "file_exists", _file_exists),
        (callback, "_link_checkpoint", _link_checkpoint),
        (callback, "on_train_start", _on_train_start),
        (callback, "on_train_end", _on_train_end),
        (connector, "_parse_ckpt_path", _parse_ckpt_path),
        (connector, "_parse_ckpt_path", _lightning_frequent.parse_ckpt_path),
        (connector, "_restore_modules_and_callbacks", _lightning_frequent.restore),
        (cli, "_parse_ckpt_path", _parse_cli_ckpt_path),
        (callback, "_save_checkpoint", _lightning_overlap.save_by_callback),
        (pl.trainer.call, "_call_callback_hooks", _lightning_overlap.call_callbacks),
        (pl.trainer.call, "_call_lightning_module_hook", _lightning_overlap.call_module),
        (pl.plugins.Precision, "optimizer_step", _lightning_overlap.optimizer_step),
    ):
        if stock := getattr(owner, name, None):  # if not, making the plugin says so
            wrapper = _around(stock, hook)
            setattr(owner, name, staticmethod(wrapper) if hook is _link_checkpoint else wrapper)
