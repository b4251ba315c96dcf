"""The plugin's `local` and `overhead` in Lightning: where the extra saves are made, and how a fit resumes."""

import warnings
from typing import Any

import torch

from ._frequent import Frequent
from ._lightning_io import Plugin, plugin_of

_NO_LAST = ".*there is no last checkpoint available"


def _callback(plugin: Plugin, trainer: Any) -> Any:
    """The `ModelCheckpoint` whose "last" a restart takes."""
    # A link could only point to the checkpoint before.
    kinds = (True,) if plugin._queue.settings.local is None else (True, "link")
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "save_last", None) in kinds:
            return callback
    raise ValueError(
        "CheckpointIO's local= and overhead= need a ModelCheckpoint(save_last=True) to resume from"
    )


def _check_loaders(plugin: Plugin, trainer: Any) -> None:
    """From the middle of an epoch, Lightning resumes a plain loader at its first batch."""
    callback = _callback(plugin, trainer)
    if callback._every_n_train_steps or callback._train_time_interval:  # the user's own saves fall there too
        return
    if not all(hasattr(loader, "load_state_dict") for loader in trainer.fit_loop._combined_loader.flattened):
        raise ValueError(
            "CheckpointIO's local= and overhead= save in the middle of an epoch, and a resume would read "
            "the training loader from its start again. Use torchdata's StatefulDataLoader; or, if that does "
            "no harm, give the ModelCheckpoint an every_n_train_steps or a train_time_interval"
        )


def parse_ckpt_path(
    parse: Any, connector: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any
) -> Any:
    """Around the lookup of "last", which comes before the ranks have met. A local step may yet be found."""
    plugin = plugin_of(connector.trainer)
    if plugin is None or plugin._queue.settings.local is None or state_fn != "fit":
        return parse(connector, state_fn, ckpt_path, *args, **kwargs)
    plugin._wants_last = ckpt_path == "last"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _NO_LAST)
        return parse(connector, state_fn, ckpt_path, *args, **kwargs)


def restore(stock: Any, connector: Any, path: Any = None, *args: Any, **kwargs: Any) -> None:
    """Around the start of a resume, which a fresh fit passes through too."""
    trainer = connector.trainer
    if (plugin := plugin_of(trainer)) and plugin._queue.settings and trainer.state.fn == "fit":
        strategies, run, wants_last = (
            plugin._pl.strategies,
            str(_callback(plugin, trainer).dirpath),
            plugin._wants_last,
        )

        def last() -> str | None:
            found = connector._parse_ckpt_path(
                trainer.state.fn, "last", model_provided=True, model_connected=True
            )
            return None if found is None else str(found)

        plugin._queue.stop_frequent()
        plugin._queue.frequent = frequent = Frequent(
            plugin._queue.settings,
            run,
            last,
            torch.distributed.group.WORLD if trainer.world_size > 1 else None,
            writes_alone=not isinstance(
                trainer.strategy, strategies.FSDPStrategy | strategies.ModelParallelStrategy
            ),
            storage_options=plugin._storage_options if "://" in run else None,
        )
        path = frequent.resume(named=None if wants_last else 'pass ckpt_path="last"') or path
        if wants_last and path is None and trainer.is_global_zero:
            warnings.warn('ckpt_path="last" is set, but there is no last checkpoint available', stacklevel=2)
    stock(connector, path, *args, **kwargs)


def after_step(plugin: Plugin, trainer: Any) -> None:
    queue, loop = plugin._queue, trainer.fit_loop
    if queue.frequent is None or loop.epoch_loop._should_accumulate() or not trainer.global_step:
        return
    if not queue.frequent.has_begun:
        _check_loaders(plugin, trainer)

    def is_busy() -> bool:
        # A resume skips the validation that follows its step, and so would lose that one's checkpoint.
        return bool(
            queue.is_busy()
            or trainer.is_last_batch
            or loop.epoch_loop._should_check_val_fx(loop._data_fetcher)
        )

    if not queue.frequent.is_due(trainer.global_step, is_busy):
        return
    callback = _callback(plugin, trainer)
    if queue.frequent.is_local:
        with queue.locally():
            trainer.save_checkpoint(f"{callback.dirpath}/local.ckpt")  # the plugin ignores this path
    else:
        callback._save_last_checkpoint(trainer, callback._monitor_candidates(trainer))
