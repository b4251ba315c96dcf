"""Checkpoints for Hugging Face Accelerate."""

import logging
import os
import secrets
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import accelerate

import gpuckpt

from .._adapters.accelerate_loader import POSITION
from .._distributed.group import communicator_of
from .._manager.policy import parse_step
from . import _accelerate_folders as folders
from . import _accelerate_saves as saves
from . import _accelerate_state as states
from ._accelerate_loaders import Position, position_of
from ._frequent import Frequent, Settings
from ._private import require, require_version
from ._queue import Queue

__all__ = ["Accelerator"]

_LEAST_VERSION = "1.6.0"  # the first with FSDP2
# Accelerate has no public way to what it has prepared, or to its hooks.
_PRIVATE = (
    "_models",
    "_optimizers",
    "_schedulers",
    "_dataloaders",
    "_custom_objects",
    "_save_model_state_pre_hook",
    "_load_model_state_pre_hook",
)
_ENGINES = {"deepspeed": "DeepSpeed", "megatron_lm": "Megatron-LM"}
_PATIENCE_SECONDS = 30
_log = logging.getLogger("gpuckpt")


def _refuse(unsupported: dict[str, Any]) -> None:
    for what in filter(unsupported.get, unsupported):
        raise ValueError(f"gpuckpt's Accelerator does not support {what}; use the stock class for that")


def _is_asked_for(engine: str, kwargs: dict[str, Any]) -> bool:
    by_launcher = os.environ.get(f"ACCELERATE_USE_{engine.upper()}", "").lower() == "true"
    return by_launcher or any(name.startswith(engine) and it is not None for name, it in kwargs.items())


def _local(folder: str | os.PathLike[str]) -> str:
    if "://" in (text := os.fspath(folder)):
        raise ValueError(f"Accelerate's checkpoints are local folders, so {text!r} cannot be one")
    return os.path.abspath(os.path.expanduser(text))


def _contents(weights: list[dict[str, Any]]) -> list[list[tuple[str, int]]]:
    return [[(key, id(tensor)) for key, tensor in each.items()] for each in weights]


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """`accelerate.Accelerator`, whose `save_state` writes in the background and `load_state` resumes exactly.

    Args:
        *args: As in the stock class.
        saver: A `Saver` to use and leave open. Without one, `end_training` frees the buffers.
        save_options: For each save: `chunks`, `compression`, `max_shard_bytes`, `overlap`, `pack_below`,
            `progress` and `reject_nan`.
        local: A folder in memory or on the node's own disk, for frequent checkpoints.
        local_every: Save there at multiples of this step. With neither this nor `overhead`, at each.
        overhead: The share of training time that extra checkpoints may cost, such as 0.01. They go to `local`
            if that is given. With any of these three, call `maybe_save_state` after each step.
        **kwargs: As in the stock class.

    Raises:
        TypeError: An option is unknown, or has the wrong type.
        ValueError: The run uses DeepSpeed, Megatron-LM, FSDP1, XLA or `save_on_each_node`.
        CheckpointError: Accelerate is older than 1.6, or lacks something that the class builds on.

    Example:
        ```python
        import torch

        from gpuckpt.integrations.accelerate import Accelerator

        accelerator = Accelerator()
        model = accelerator.prepare(torch.nn.Linear(4, 1))
        accelerator.save_state("checkpoint")
        accelerator.load_state("checkpoint")
        accelerator.end_training()
        ```
    """

    def __init__(
        self,
        *args: Any,
        saver: gpuckpt.Saver | None = None,
        save_options: Mapping[str, Any] | None = None,
        local: str | os.PathLike[str] | None = None,
        local_every: int | None = None,
        overhead: float | None = None,
        **kwargs: Any,
    ) -> None:
        require_version("Accelerate", accelerate.__version__, _LEAST_VERSION)
        self._gpuckpt_queue = Queue(saver, save_options or {}, Settings(local, local_every, overhead))
        self._gpuckpt_saves = saves.Saves(self._gpuckpt_queue)
        # Before the stock class starts the engine.
        _refuse({title: _is_asked_for(engine, kwargs) for engine, title in _ENGINES.items()})
        super().__init__(*args, **kwargs)
        require(self, f"Accelerate {accelerate.__version__}", *_PRIVATE)
        kind = self.distributed_type.value.lower()
        _refuse(
            {title: kind == engine for engine, title in _ENGINES.items()}
            | {
                "FSDP1, only fsdp_version=2": kind == "fsdp" and not self.is_fsdp2,
                "XLA": kind == "xla",
                "save_on_each_node": self.project_configuration.save_on_each_node and self.num_processes > 1,
            }
        )
        if self._gpuckpt_queue.settings and not self.project_configuration.automatic_checkpoint_naming:
            raise ValueError(
                "local= and overhead= need a ProjectConfiguration with automatic_checkpoint_naming"
            )

    def _gpuckpt_frequent(self, *, anew: bool = False) -> Frequent | None:
        queue = self._gpuckpt_queue
        if queue.settings.local is not None and (
            self._save_model_state_pre_hook or self._load_model_state_pre_hook
        ):
            raise ValueError(
                "local= does not work with hooks that save or load state, whose files it would lack"
            )
        if queue.settings and (anew or queue.frequent is None):
            run = _local(self._gpuckpt_run())

            def newest() -> str | None:
                folder = folders.newest(run, quietly=True)
                return folder if folder is None or folders.is_stock(folder) else folders.checkpoint_in(folder)

            queue.stop_frequent()
            # Its tag goes beside `checkpoints`, in which the stock class takes every name for a checkpoint's.
            queue.frequent = Frequent(
                queue.settings, os.path.dirname(run), newest, states.group_of(self).get("group")
            )
        return queue.frequent

    def maybe_save_state(self, step: int) -> bool:
        """Save if `local_every` or `overhead` asks for it. All ranks call it after each update.

        At a step with a `save_state` of your own, call that first.

        Args:
            step: The number of the update.

        Returns:
            Whether a save was started: to `local` if that is given, and otherwise as by `save_state`.

        Raises:
            CheckpointError: An earlier save failed.
            ValueError: Neither `local` nor `overhead` was given.
        """
        queue = self._gpuckpt_queue
        if (frequent := self._gpuckpt_frequent()) is None:
            raise ValueError("maybe_save_state needs Accelerator(local=...) or Accelerator(overhead=...)")
        if not frequent.is_due(parse_step(step), queue.is_busy):
            return False
        if not frequent.is_local:
            self.save_state()
            return True
        about = {"accelerate": {"ranks": self.num_processes, "hooks": None}}
        with states.to_save(self, self._models) as state, queue.locally():
            queue.save("", state, block=False, metadata=about, **states.group_of(self))
        return True

    def save_state(
        self, output_dir: str | os.PathLike[str] | None = None, safe_serialization: bool = True, **kwargs: Any
    ) -> Path:
        """Snapshot all that was prepared or registered, and write it in the background. All ranks call it.

        Args:
            output_dir: The folder, which may hold other files. Automatic naming overrides it.
            safe_serialization: Ignored: nothing is ever pickled.
            **kwargs: Ignored, as the stock class ignores them without DeepSpeed.

        Returns:
            The folder. It exists, and the checkpoint appears in it once it is durable.

        Raises:
            CheckpointError: This save cannot start, or an earlier one failed. In that case this one is
                written first.
            ValueError: There is no folder to save to, or the automatic name is taken.
        """
        config = self.project_configuration
        is_automatic, number = config.automatic_checkpoint_naming, config.iteration
        if is_automatic:
            output_dir = os.path.join(self._gpuckpt_run(), f"checkpoint_{number}")
        elif output_dir is None:
            raise ValueError("save_state needs an output_dir, unless automatic_checkpoint_naming is on")
        folder, optimizers = _local(output_dir), states.optimizers_of(self)
        self._gpuckpt_frequent()

        def begin() -> dict[str, Any]:
            # Only an automatic save can be replaced by the next, and only mid-epoch does a step follow.
            is_mid_epoch = any(position_of(loader).is_mid_epoch for loader in self._dataloaders)
            by_default = is_automatic and is_mid_epoch and saves.can_be_full(self.device)
            overlap = self._gpuckpt_saves.may_overlap(optimizers, by_default=by_default)
            return {"overlap": overlap} | (self._gpuckpt_open(folder) if self.is_main_process else {})

        ranks = self._gpuckpt_gather(begin)
        if ranks[0]["is_taken"] and is_automatic:
            raise ValueError(
                f"{folder!r} already holds a checkpoint; call load_state() to go on from the newest, or set "
                "project_configuration.iteration"
            )
        token, limit = ranks[0]["token"], config.total_limit
        models = self._gpuckpt_run_save_hooks(folder, token) if ranks[0]["has_hooks"] else self._models

        def afterwards() -> None:
            if not self.is_main_process:
                return
            folders.supersede_stock(folder)
            if token:
                folders.move_in(folder, token)
            if is_automatic and limit is not None:
                folders.rotate(os.path.dirname(folder), number, limit)

        config.iteration += 1
        with states.to_save(self, models) as state:
            self._gpuckpt_saves.start(
                folders.checkpoint_in(folder),
                state,
                afterwards,
                metadata={"accelerate": {"ranks": self.num_processes, "hooks": token}},
                overlap=all(rank["overlap"] for rank in ranks) and optimizers,
                **states.group_of(self),
            )
        return Path(output_dir)

    def _gpuckpt_run(self) -> str:
        if self.project_dir is None:
            raise ValueError("automatic_checkpoint_naming needs a project_dir")
        return os.path.join(self.project_dir, "checkpoints")

    def _gpuckpt_gather(self, function: Callable[[], Any], what: str = "save_state") -> list[Any]:
        """Through the group's store, so that it waits for no GPU, and names a rank that does not call."""
        if not (group := states.group_of(self).get("group")):
            return [function()]
        # The stock class lets rank 0 save alone, and the group's timeout is many minutes away.
        hint = f"{what} is still waiting; every rank must call it, so not under `if is_main_process`"
        timer = threading.Timer(_PATIENCE_SECONDS, _log.warning, [hint])

        def then_wait() -> Any:
            result = function()
            timer.start()
            return result

        try:
            return communicator_of(group).all_gather(what, then_wait)
        finally:
            timer.cancel()

    def _gpuckpt_open(self, folder: str) -> dict[str, Any]:
        """What rank 0 finds at the folder, and so decides for all."""
        has_hooks = bool(self._save_model_state_pre_hook)
        if has_hooks:
            self._gpuckpt_saves.drain()  # an earlier save may yet move its hooks' files here
            folders.recover(folder)
        is_taken = folders.is_finished(folder)
        os.makedirs(folder, exist_ok=True)
        token = secrets.token_hex(4) if has_hooks and is_taken else None
        return {"is_taken": is_taken, "has_hooks": has_hooks, "token": token}

    def _gpuckpt_run_save_hooks(self, folder: str, token: str | None) -> list[Any]:
        """The models to save: as rank 0's hooks have left their weights, if they changed any."""
        weights = [] if self.is_fsdp2 else [self.get_state_dict(it, unwrap=False) for it in self._models]
        before = [dict(each) for each in weights]
        folder = folders.for_hooks(folder, token) if token else folder

        def run() -> bool:
            os.makedirs(folder, exist_ok=True)
            for hook in self._save_model_state_pre_hook.values():
                hook(self._models, weights, folder)
            return _contents(weights) != _contents(before)

        is_changed = self._gpuckpt_gather(run)[0]
        if self.is_main_process:
            folders.sync(folder)  # or a commit could outlast them in a power cut
        return list(self._models) if not is_changed else weights if self.is_main_process else []

    def load_state(
        self,
        input_dir: str | os.PathLike[str] | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Wait for the saves in flight, and resume from a folder of ours or of the stock class.

        Args:
            input_dir: What `save_state` wrote. With automatic naming, by default the newest finished one,
                which may be in `local`.
            load_kwargs: For a stock folder only, as in the stock class.
            **kwargs: `strict=False` lets the models' keys differ, and `cast=True` the dtypes. `map_location`
                matters only for a stock folder.

        Raises:
            CheckpointNotFoundError: There is no finished checkpoint.
            MismatchError: The checkpoint does not fit what was prepared and registered.
            CheckpointError: An earlier save failed, or the checkpoint is damaged.
            ValueError: There is no `input_dir`, and no automatic naming.
        """
        config, cast = self.project_configuration, kwargs.pop("cast", False)
        if input_dir is None and not config.automatic_checkpoint_naming:
            raise ValueError("load_state needs an input_dir, unless automatic_checkpoint_naming is on")

        local = None
        if self._gpuckpt_queue.settings:
            self._gpuckpt_gather(self.wait_for_saves, "load_state")
            frequent = self._gpuckpt_frequent(anew=True)
            assert frequent is not None
            local = frequent.resume(named=None if input_dir is None else "pass no input_dir")

        def find() -> str | None:
            self.wait_for_saves()
            if not self.is_main_process:
                return None
            found = (
                folders.newest(run := _local(self._gpuckpt_run())) if input_dir is None else _local(input_dir)
            )
            if found is None:
                if local:
                    return ""
                raise gpuckpt.CheckpointNotFoundError(
                    f"there is no finished checkpoint in {run!r} to resume from"
                )
            if not folders.is_finished(found):
                raise gpuckpt.CheckpointNotFoundError(f"{found!r} holds no checkpoint of a finished save")
            folders.recover(found)
            return os.path.basename(found)

        name = self._gpuckpt_gather(find, "load_state")[0]
        folder = _local(os.path.join(self._gpuckpt_run(), name) if input_dir is None else input_dir)
        if not local and folders.is_stock(folder):
            for loader in self._dataloaders:
                position_of(loader).forget()
            super().load_state(folder, **kwargs, **({"load_kwargs": load_kwargs} if load_kwargs else {}))
        else:
            for unknown in kwargs.keys() - {"strict", "map_location"}:
                raise TypeError(f"load_state has no option {unknown!r}; it takes strict and cast")
            restore = states.Restore(self, local or folders.checkpoint_in(folder))
            self._gpuckpt_gather(restore.check, "load_state")
            # Under FSDP the stock class loads the models itself, whatever the hooks do.
            models = [] if self.is_fsdp2 else list(self._models)
            for hook in self._load_model_state_pre_hook.values():
                hook(models, folder)
            models = self._models if self.is_fsdp2 else models
            restore.run(models, strict=kwargs.get("strict", True), cast=cast)
        if config.automatic_checkpoint_naming and (number := folders.number_of(folder)) is not None:
            config.iteration = max(config.iteration, number + 1)

    def wait_for_saves(self) -> None:
        """Wait until every checkpoint so far is durable. Call it before anything else reads or moves one.

        Raises:
            CheckpointError: A save failed, and its error has not been raised before.
        """
        self._gpuckpt_saves.wait()

    def end_training(self) -> None:
        """Wait for every save and free the buffers, and then do as the stock class does.

        Raises:
            CheckpointError: A save failed, and its error has not been raised before.
        """
        try:
            self._gpuckpt_saves.close()
        finally:
            super().end_training()

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        """As in the stock class. The loader keeps its position, so that a resume goes on from there."""
        loader = super().prepare_data_loader(*args, **kwargs)
        if POSITION not in vars(loader):
            Position(loader, self._gpuckpt_saves.fence)
        return loader

    def backward(self, *args: Any, **kwargs: Any) -> None:
        """As in the stock class. The last one before an update ends with an overlapped save's fence."""
        super().backward(*args, **kwargs)
        if self.sync_gradients:
            self._gpuckpt_saves.before_update(states.optimizers_of(self))

    def unwrap_model(self, *args: Any, **kwargs: Any) -> Any:
        """As in the stock class, after an overlapped save's fence: the caller may be about to change it."""
        self._gpuckpt_saves.fence()
        return super().unwrap_model(*args, **kwargs)
