"""Checkpoints for `lightning.pytorch`."""

import os
from typing import Any, TypeVar

import lightning.pytorch as pl

from . import _lightning_hooks, _lightning_io, _lightning_random

__all__ = ["CheckpointIO", "RNGCallback", "load_from_checkpoint"]
_T = TypeVar("_T")


class CheckpointIO(_lightning_io.Plugin, pl.plugins.CheckpointIO):  # type: ignore[misc]
    """For `Trainer(plugins=[...])`: each checkpoint is a gpuckpt folder, written in the background.

    Args:
        saver: A `Saver` to use and leave open. Without one, the buffers are freed when training ends.
        storage_options: For a bucket, as for `gpuckpt.save`.
        local: A folder in memory or on the node's own disk, for frequent checkpoints.
        local_every: Save there at multiples of this step. With neither this nor `overhead`, at each.
        overhead: The share of training time that extra checkpoints may cost, such as 0.01. They go to `local`
            if that is given.
        **save_options: For each save: `chunks`, `compression`, `max_shard_bytes`, `overlap`, `pack_below`,
            `progress` and `reject_nan`.

    Raises:
        TypeError: An option is unknown, or has the wrong type.
        ValueError: An option has a wrong value.
        CheckpointError: This version of Lightning is older than 2.5.3, or lacks what the plugin builds on.

    Example:
        ```python
        from lightning.pytorch import Trainer

        from gpuckpt.integrations.lightning import CheckpointIO

        trainer = Trainer(plugins=[CheckpointIO(compression="zstd")], logger=False)
        ```
    """

    _pl = pl


class RNGCallback(_lightning_random.Randomness, pl.Callback):  # type: ignore[misc]
    """Keeps each rank's random state in the checkpoint, so that a resumed run equals an unbroken one.

    It covers `random`, NumPy, PyTorch and the training loaders, and works with any checkpoint plugin.

    Example:
        ```python
        from lightning.pytorch import Trainer

        from gpuckpt.integrations.lightning import RNGCallback

        trainer = Trainer(callbacks=[RNGCallback()], logger=False)
        ```
    """

    _pl = pl


def load_from_checkpoint(cls: type[_T], path: str | os.PathLike[str], **kwargs: Any) -> _T:
    """Make a module from a checkpoint of either format. `cls.load_from_checkpoint` reads only Lightning's.

    Args:
        cls: A subclass of `LightningModule` or `LightningDataModule`.
        path: The checkpoint's path or URL. Saves that are still running are awaited first.
        **kwargs: As for `cls.load_from_checkpoint`; and `storage_options`, for a bucket.

    Returns:
        An instance of `cls`, with the saved hyperparameters and weights.

    Raises:
        TypeError: `cls` is no such subclass.
        CheckpointError: The checkpoint is missing or damaged, or a save that was running failed.

    Example:
        ```python
        import torch
        from lightning.pytorch import LightningModule, Trainer

        from gpuckpt.integrations.lightning import CheckpointIO, load_from_checkpoint


        class Model(LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)


        trainer = Trainer(plugins=[CheckpointIO()], logger=False)
        trainer.strategy.connect(Model())
        trainer.save_checkpoint("model.ckpt")
        model = load_from_checkpoint(Model, "model.ckpt")
        ```
    """
    made: _T = _lightning_io.load_module(pl, cls, path, **kwargs)
    return made


_lightning_hooks.install(pl)
