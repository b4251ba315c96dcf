"""Checkpoints for the Hugging Face `Trainer`."""

import dataclasses
import json
import math
import os
import warnings
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_callback import ExportableState, TrainerCallback, TrainerState

import gpuckpt

from . import _transformers_files as side_files
from . import _transformers_folders as folders
from . import _transformers_groups as groups
from . import _transformers_overlap as overlapping
from . import _transformers_peft as peft
from . import _transformers_pretrained as pretrained
from ._frequent import Frequent, Settings
from ._places import clear_stale_files, is_ours
from ._private import require, require_version
from ._queue import Queue
from ._shards import bare_name, is_dtensor, unsharded_buffers

__all__ = ["Trainer", "to_pretrained"]

_LEAST_VERSION = "5.3"
_PRIVATE = (
    "_save_checkpoint",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_scaler",
    "_load_rng_state",
    "_load_best_model",
    "_finalize_training",
    "_maybe_log_save_evaluate",
    "_evaluate",
    "_get_output_dir",
    "_push_from_checkpoint",
    "_finish_current_push",
)
# The settings by which Transformers' own reporters upload a checkpoint from `on_save`.
_UPLOADS = ("_log_model", "_log_artifacts", "_log_assets", "_should_upload_checkpoint", "sync_checkpoints")


def _needs_the_files(callback: Any) -> bool:
    hook = getattr(callback.on_save, "__func__", callback.on_save)
    if hook is TrainerCallback.on_save:
        return False
    settings = [getattr(callback, name) for name in _UPLOADS if hasattr(callback, name)]
    if not settings or not getattr(hook, "__module__", "").startswith("transformers."):
        return True
    return any(setting not in (None, False, "false", "end") for setting in settings)


def _about(folder: str) -> dict[str, Any]:
    with gpuckpt.open(folder) as reader:
        about = reader.metadata.get("transformers")
    if not isinstance(about, dict):
        raise gpuckpt.MismatchError(f"{os.fspath(folder)!r} is a checkpoint, but no Trainer saved it")
    return about


def _is_split_at_load(model: Any) -> bool:
    return bool(getattr(model, "is_distributed_loading_by_transformers", False))


def _drop_buffers(model: Any, state: dict[str, Any], *_: Any) -> None:
    buffers = unsharded_buffers(model)
    for key in [key for key in state if bare_name(key) in buffers]:
        del state[key]


@dataclasses.dataclass
class _Run:
    """What the first save of a training run works out, and the later ones use again."""

    files: dict[str, bytes]
    adapters: peft.Adapters | None
    _members: list[list[int]] | None = None
    _names: groups.Groups | None = None

    def names_in(self, model: Any, optimizer: Any) -> groups.Groups | None:
        members = [list(map(id, group["params"])) for group in optimizer.param_groups]
        if members != self._members:  # a callback may add a group, as it unfreezes layers
            self._members, self._names = members, groups.names(model, optimizer)
        return self._names


def to_pretrained(
    checkpoint: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    model: Any = None,
    prefix: str = "model",
) -> None:
    """Write a checkpoint's model, or its PEFT adapters, as a folder that `from_pretrained` loads.

    The folder gets the configs and the tokenizer too, and appears whole or not at all. One process does it
    in little memory, however many ranks saved the checkpoint.

    Args:
        checkpoint: A checkpoint, or a run for its newest.
        destination: A folder that does not exist yet, or is empty.
        model: For a checkpoint that has no config: a model like the saved one. It is filled and then saved.
        prefix: The model's key, in a checkpoint that `Trainer` did not write.

    Raises:
        CheckpointExistsError: `destination` is taken.
        MismatchError: The checkpoint has no config and no `model` is given, or does not fit `model`.
        CheckpointError: The checkpoint is missing or damaged.
        ValueError: `destination` is a URL.

    Example:
        ```python
        from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, TrainingArguments

        from gpuckpt.integrations.transformers import Trainer, to_pretrained

        model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
        dataset = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
        arguments = TrainingArguments("run", max_steps=1, dataloader_pin_memory=False)
        Trainer(model, arguments, train_dataset=dataset).train()

        to_pretrained("run/checkpoint-1", "pretrained")
        model = AutoModelForCausalLM.from_pretrained("pretrained")
        ```
    """
    pretrained.write(checkpoint, os.fspath(destination), model, prefix)


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, whose `checkpoint-<n>` folders are gpuckpt's, written in the background.

    Args:
        *args: As in the stock class.
        saver: A `Saver` to use and leave open. Without one, the buffers are freed when training ends.
        save_options: For each save: `chunks`, `compression`, `max_shard_bytes`, `overlap`, `pack_below`,
            `progress` and `reject_nan`.
        local: A folder in memory or on the node's own disk, for frequent checkpoints.
        local_every: Save there at multiples of this step. With neither this nor `overhead`, at each.
        overhead: The share of training time that extra checkpoints may cost, such as 0.01. They go to `local`
            if that is given.
        **kwargs: As in the stock class.

    Raises:
        TypeError: An option is unknown, or has the wrong type.
        ValueError: The run uses DeepSpeed, FSDP1, XLA, a pipeline, `save_on_each_node` or a URL.
        CheckpointError: This version of Transformers is older than 5.3, or lacks what the class builds on.

    Example:
        ```python
        from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

        from gpuckpt.integrations.transformers import Trainer

        model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
        dataset = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 16
        arguments = TrainingArguments("run", max_steps=2, save_steps=2, dataloader_pin_memory=False)
        Trainer(model, arguments, train_dataset=dataset).train()
        ```
    """

    control: Any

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
        require_version("Transformers", transformers.__version__, _LEAST_VERSION)
        require(transformers.Trainer, f"Transformers {transformers.__version__}", *_PRIVATE)
        self._gpuckpt_queue = Queue(saver, save_options or {}, Settings(local, local_every, overhead))
        self._gpuckpt_training = False
        self._gpuckpt_run: _Run | None = None
        self._gpuckpt_unconfirmed = False  # whether the last save may yet turn out torn
        with ExitStack() as self._gpuckpt_constructing:
            super().__init__(*args, **kwargs)
        del self._gpuckpt_constructing
        layout = getattr(getattr(self.model, "config", None), "distributed_config", None)
        unsupported = {
            "DeepSpeed": self.is_deepspeed_enabled,
            "XLA": self.args.device.type == "xla" or self.is_fsdp_xla_enabled,
            "FSDP1 (set version=2 in fsdp_config)": self.is_fsdp_enabled
            and self.accelerator.state.fsdp_plugin.fsdp_version != 2,
            # Older versions of Transformers keep plain tensors, which do not say what they are a part of.
            "a model that is split over ranks, unless into DTensors": self.get_tp_size() > 1
            and not any(map(is_dtensor, self.model.parameters())),
            "pipeline parallelism": (getattr(layout, "pp_size", None) or 1) > 1,
            "SageMaker's model parallelism": transformers.utils.is_sagemaker_mp_enabled(),
            "save_on_each_node": self.args.save_on_each_node and self.args.world_size > 1,
        }
        for what in filter(unsupported.get, unsupported):
            raise ValueError(f"gpuckpt's Trainer does not support {what}; use transformers.Trainer for that")
        if "://" in str(self.args.output_dir):
            raise ValueError("Transformers takes output_dir for a local folder, so it cannot be a URL")

    def create_accelerator_and_postprocess(self) -> None:
        """As in the stock class."""
        super().create_accelerator_and_postprocess()
        # The rest of the stock constructor refuses such a model's optimizer, which only it cannot save.
        if _is_split_at_load(self.model) and (undo := getattr(self, "_gpuckpt_constructing", None)):
            undo.callback(setattr, self.args, "save_only_model", self.args.save_only_model)
            self.args.save_only_model = True

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in the stock class. However it ends, every checkpoint is durable by then.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the newest finished one, which may
                be in `local`. With `local` and no checkpoint at all, True warns and starts afresh.
            *args: As in the stock class.
            **kwargs: As in the stock class.

        Returns:
            The stock class's `TrainOutput`.

        Raises:
            CheckpointError: A save failed, or the checkpoint cannot be restored.
            ValueError: There is no checkpoint to resume from.
        """
        resume_from_checkpoint = self._gpuckpt_start(resume_from_checkpoint)
        if resume_from_checkpoint and self.args.should_save:
            clear_stale_files(self.args.output_dir)
        self._gpuckpt_training, self._gpuckpt_run = True, None
        self._gpuckpt_queue.start_training()
        try:
            with self._gpuckpt_just_in_time(), self._gpuckpt_fences():
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._gpuckpt_training = self._gpuckpt_unconfirmed = False
            self._gpuckpt_run = None
            self._gpuckpt_queue.close()

    def _gpuckpt_start(self, asked: Any) -> Any:
        """Return the folder to resume from."""
        queue, run, found = self._gpuckpt_queue, os.fspath(self.args.output_dir), None
        if queue.settings:
            newest, group = partial(folders.newest, run, quietly=True), self._gpuckpt_group().get("group")
            queue.frequent = Frequent(queue.settings, run, newest, group)
            found = queue.frequent.resume(named=None if asked is True else "pass resume_from_checkpoint=True")
        if asked is True and (found := found or folders.newest(run)) is None:
            fault = f"there is no finished checkpoint in {run!r} to resume from"
            if queue.settings.local is None:
                raise ValueError(fault)
            # A script cannot tell a first start from one that has only a local step.
            warnings.warn(f"{fault}, so training starts afresh", stacklevel=3)
            return None
        return found or asked

    def _gpuckpt_just_in_time(self) -> ExitStack:
        """It puts a file in its step's folder before it saves, which would fail a save in flight there."""

        def execute(stock: Any) -> None:
            self._gpuckpt_queue.drain()
            stock()

        undo, name = ExitStack(), "execute_jit_checkpoint"
        for callback in self.callback_handler.callbacks:
            if manager := getattr(callback, "jit_manager", None):
                require(manager, f"Transformers {transformers.__version__}", name)
                setattr(manager, name, partial(execute, getattr(manager, name)))
                undo.callback(delattr, manager, name)
        return undo

    def _gpuckpt_fences(self) -> ExitStack:
        undo, handler = ExitStack(), self.callback_handler
        undo.callback(setattr, handler, "call_event", handler.call_event)
        overlap = self._gpuckpt_queue.overlap
        handler.call_event = overlapping.fenced(handler, overlap, lambda: [self._gpuckpt_optimizer()])
        return undo

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._gpuckpt_queue.overlap.fence()
        return super()._evaluate(*args, **kwargs)

    def _gpuckpt_gather(self, local: Any) -> list[Any]:
        every = [local] * self.args.world_size
        if len(every) > 1:
            torch.distributed.all_gather_object(every, local)
        return every

    def _gpuckpt_was_torn(self, *, wait: bool) -> bool:
        """Every rank calls this at the same points, and gets the same answer."""
        if not self._gpuckpt_unconfirmed:
            return False
        answers = self._gpuckpt_gather(self._gpuckpt_queue.torn(wait=wait))
        self._gpuckpt_unconfirmed = None in answers
        if torn := all(answers):
            self._gpuckpt_queue.catch_up(skip=True)  # the next save rotates for itself
        return torn

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self._gpuckpt_was_torn(wait=self.control.should_training_stop):
            self.control.should_save = True
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self._gpuckpt_save_if_due()

    def _gpuckpt_save_if_due(self) -> None:
        queue, state, args = self._gpuckpt_queue, self.state, self.args
        if queue.frequent is None or self.control.should_training_stop:
            return
        # A resume from an epoch's last step would skip what ends the epoch.
        ends_epoch = "epoch" in (args.save_strategy, args.eval_strategy) and state.epoch % 1 == 0
        left = -state.global_step % state.save_steps if args.save_strategy == "steps" else math.inf
        if not queue.frequent.is_due(
            state.global_step, lambda: ends_epoch or queue.is_busy(), steps_left=left
        ):
            return
        if queue.frequent.is_local:
            self.store_flos()
            with queue.locally():
                self._gpuckpt_save("", False)
        else:
            self._save_checkpoint(self.model_wrapped, self._trial)
            self.control = self.callback_handler.on_save(args, state, self.control)

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        if self._gpuckpt_was_torn(wait=True):
            self._save_checkpoint(self.model_wrapped, trial)
        self._gpuckpt_wait()
        # With a limit of 1 it would delete all but the best, in a way that a crash leaves half done.
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            output = super()._finalize_training(trial, *args, **kwargs)
        finally:
            self.args.save_total_limit = limit
        if limit == 1 and self.args.should_save and (best := self.state.best_model_checkpoint):
            folders.keep_only(self._get_output_dir(trial=trial), best)
        return output

    def _gpuckpt_wait(self) -> None:
        self._gpuckpt_queue.wait()
        self.accelerator.wait_for_everyone()

    def _gpuckpt_is_sharded(self) -> bool:
        return bool(self.is_fsdp_enabled or _is_split_at_load(self.model) or self.get_tp_size() > 1)

    def _gpuckpt_group(self, *, if_sharded: bool = False) -> dict[str, Any]:
        together = (self.args.world_size > 1 and not if_sharded) or self._gpuckpt_is_sharded()
        return {"group": torch.distributed.group.WORLD} if together else {}

    def _gpuckpt_optimizer(self) -> Any:
        # Without Accelerate's wrapper a stock optimizer is restored in place, with its own dtypes.
        wrapped = type(self.optimizer).__name__ == "AcceleratedOptimizer"
        return self.optimizer.optimizer if wrapped else self.optimizer

    def _gpuckpt_objects(self) -> dict[str, Any]:
        """All that is saved beside the model."""
        objects = {
            "optimizer": self._gpuckpt_optimizer(),
            "scheduler": self.lr_scheduler,
            "scaler": getattr(self.accelerator, "scaler", None),
            "rng": gpuckpt.RNGState(),
        }
        return {name: thing for name, thing in objects.items() if thing is not None}

    def _gpuckpt_trainer_state(self) -> bytes:
        callbacks = [*self.callback_handler.callbacks, self.control]
        stateful = [callback for callback in callbacks if isinstance(callback, ExportableState)]
        self.state.stateful_callbacks |= TrainerState(stateful_callbacks=stateful).stateful_callbacks
        return (json.dumps(dataclasses.asdict(self.state), indent=2, sort_keys=True) + "\n").encode()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        queue, is_leader, step = self._gpuckpt_queue, self.args.should_save, self.state.global_step
        run = os.path.abspath(self._get_output_dir(trial=trial))
        folder = folders.folder_of(run, step)
        # With one save in flight at most, the folders say all that there is to know.
        queue.drain()
        self._gpuckpt_was_torn(wait=True)  # if so, this save takes its place
        if self.args.push_to_hub and self.args.hub_always_push:
            self._finish_current_push()  # or a push that starts late would upload a save in flight
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        if best_step := self.state.best_global_step:
            best = folders.folder_of(self._get_output_dir(trial=trial), best_step)
            if best_step == step or folders.is_finished(best):
                self.state.best_model_checkpoint = best

        Path(folder, folders.SENTINEL).unlink(missing_ok=True)  # the commit does its job
        if in_the_way := is_leader and folders.is_in_the_way(folder):
            folders.inherit_rights(folder)
        elif is_leader:
            folders.drop_adapters(folder)
        pushes = self.args.push_to_hub and self.args.hub_strategy != "end"
        is_needed = pushes or any(map(_needs_the_files, self.callback_handler.callbacks))
        is_last = self.control.should_training_stop or not self._gpuckpt_training
        # The weights that earned the best score cannot be saved again a step later.
        overlap = not (in_the_way or is_needed or is_last) and queue.overlap.allows(
            by_default=best_step != step and overlapping.can_fence(self)
        )
        pushes_now = pushes and (self.push_in_progress is None or self.push_in_progress.is_done())
        ranks = self._gpuckpt_gather((in_the_way, pushes_now, overlap))
        (in_the_way, pushes_now, _), overlap = ranks[0], all(allowed for *_, allowed in ranks)
        self._gpuckpt_save(folders.beside(folder) if in_the_way else folder, overlap)
        self._gpuckpt_unconfirmed = overlap and queue.overlap.forced is None
        if is_leader and in_the_way:
            queue.then(folder, partial(folders.move_in, folder))
        if is_leader and (limit := self.args.save_total_limit or 0) > 0:
            best = self.state.best_model_checkpoint and os.path.abspath(self.state.best_model_checkpoint)
            queue.then(run, partial(folders.rotate, run, step, best, limit))

        # Ranks may differ in their callbacks, so what waits for them is no collective.
        if is_needed:
            queue.wait()
        if in_the_way or is_last:
            self._gpuckpt_wait()
        if pushes_now:  # on every rank, since shards are gathered
            self.save_model(_internal_call=True)  # the Hub gets weights that `from_pretrained` reads
            self._push_from_checkpoint(folder)

    def _gpuckpt_save(self, folder: str, overlap: bool) -> None:
        is_leader, queue = self.args.should_save, self._gpuckpt_queue
        run = self._gpuckpt_run or _Run(
            side_files.unchanging(self) if is_leader else {},
            peft.Adapters(self.model) if peft.is_adapted(self.model) else None,
        )
        self._gpuckpt_run = run if self._gpuckpt_training else None
        state = run.adapters.state(is_leader=is_leader) if run.adapters else {"model": self.model_wrapped}
        if not self.args.save_only_model:
            state |= self._gpuckpt_objects()
        about = {"parts": list(state), "ranks": self.args.world_size}
        about["adapters"] = adapters = peft.folders(self.model) if run.adapters else {}
        if "optimizer" in state:
            about["groups"] = run.names_in(self.model, state["optimizer"])
        files, trainer_state = {}, self._gpuckpt_trainer_state()
        if is_leader:
            files = run.files | side_files.configs(self.model) | {folders.STATE: trainer_state}
            state["trainer_state_crc32"] = zlib.crc32(trainer_state)
        options: dict[str, Any] = self._gpuckpt_group() | {"files": files or None}
        options["overlap"] = overlap and [self._gpuckpt_optimizer()]
        with ExitStack() as undo:
            if not is_leader and self._gpuckpt_is_sharded():
                undo.enter_context(self.model_wrapped.register_state_dict_post_hook(_drop_buffers))
            queue.save(folder, state, block=False, metadata={"transformers": about}, **options)
        if (
            is_leader
            and not queue.is_saving_locally
            and (adapters or any(side_files.SLASH in name for name in files))
        ):
            queue.then(folder, partial(pretrained.complete, folder, files, adapters))

    def _gpuckpt_restore_model(self, folder: str, model: Any) -> None:
        _about(folder)
        target = peft.saved_in(folder, model) if peft.is_adapted(model) else model
        gpuckpt.restore(folder, target, prefix="model", cast=True, **self._gpuckpt_group(if_sharded=True))

    def _gpuckpt_restore(self, folder: str, name: str, **options: Any) -> None:
        thing, saved = self._gpuckpt_objects().get(name), name in _about(folder)["parts"]
        if saved and thing is not None:
            gpuckpt.restore(folder, thing, prefix=name, **options)
        elif saved:
            self._gpuckpt_warn(folder, f"has a {name}, and this run has none")
        elif thing is not None:
            self._gpuckpt_warn(folder, f"has no {name} state, which therefore starts afresh")

    def _gpuckpt_warn(self, folder: str, fault: str) -> None:
        if self.args.should_save:
            warnings.warn(f"the resume is not exact: {os.fspath(folder)!r} {fault}", stacklevel=3)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = resume_from_checkpoint
        self._gpuckpt_queue.wait()
        if not is_ours(folder):
            super()._load_from_checkpoint(folder, model)
            return
        self._gpuckpt_restore_model(folder, self.model if model is None else model)
        # Transformers reads this file itself. People do edit it, so a change is no error.
        saved = gpuckpt.load(folder, prefix="trainer_state_crc32")
        if zlib.crc32(Path(folder, folders.STATE).read_bytes()) != saved:
            self._gpuckpt_warn(folder, f"has a {folders.STATE} that was edited or damaged after the save")

    def _load_best_model(self) -> None:
        if is_ours(best := self.state.best_model_checkpoint):
            self._gpuckpt_restore_model(best, self.model)
        elif folders.is_finished(best):
            super()._load_best_model()
        else:
            raise gpuckpt.CheckpointNotFoundError(f"the best checkpoint, {best!r}, is no longer there")

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not is_ours(checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        optimizer, options = self._gpuckpt_optimizer(), self._gpuckpt_group(if_sharded=True)
        saved, ours = _about(checkpoint).get("groups"), groups.names(self.model, optimizer)
        if saved and ours and groups.are_regrouped(saved, ours):
            groups.restore(checkpoint, optimizer, saved, ours, **options)
            groups.restore_scheduler(checkpoint, self.lr_scheduler, saved, ours)
        else:
            self._gpuckpt_restore(checkpoint, "optimizer", **options)
            self._gpuckpt_restore(checkpoint, "scheduler")

    def _load_scaler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not is_ours(checkpoint):
            super()._load_scaler(checkpoint)
        else:
            self._gpuckpt_restore(checkpoint, "scaler")

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is None or not is_ours(checkpoint):
            super()._load_rng_state(checkpoint)
        elif (ranks := _about(checkpoint)["ranks"]) != self.args.world_size:
            self._gpuckpt_warn(
                checkpoint, f"has the random state of {ranks} ranks, not {self.args.world_size}"
            )
        else:
            self._gpuckpt_restore(checkpoint, "rng", **self._gpuckpt_group())
