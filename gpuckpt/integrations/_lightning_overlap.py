"""Overlapped saves in Lightning: which saves, where their fences go, and what follows a torn one."""

from collections.abc import Iterable
from typing import Any

import torch

from ._lightning_frequent import after_step
from ._lightning_io import Plugin, plugin_of
from ._overlap import module_of

_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")
# The modules whose hooks write to no parameter. Weight averaging and pruning are not among them.
_HARMLESS = (
    "gpuckpt.",
    *(package + "core." for package in _PACKAGES),
    *(
        f"{package}callbacks.{name}"
        for package in _PACKAGES
        for name in (
            "callback",
            "device_stats_monitor",
            "early_stopping",
            "gradient_accumulation_scheduler",
            "lr_monitor",
            "model_checkpoint",
            "progress.",
            "throughput_monitor",
            "timer",
        )
    ),
)
# From these on, other code than the training step's runs.
_LEAVING = ("on_validation_model_eval", "on_train_end", "on_exception")
_EACH_STEP = ("batch", "backward", "optimizer", "zero_grad", "gradient", "scheduler")


def _fence_before(plugin: Plugin, hook: str, owners: Iterable[Any]) -> None:
    overlap = plugin._queue.overlap
    if not overlap.unfenced or (overlap.forced and any(word in hook for word in _EACH_STEP)):
        return
    if hook in _LEAVING or not all(module_of(getattr(owner, hook)).startswith(_HARMLESS) for owner in owners):
        overlap.fence()


def _can_fence(plugin: Plugin, trainer: Any) -> bool:
    """Whether only hooks, and the training step, run code that is not Lightning's own."""
    parts = [trainer, trainer.strategy, trainer.precision_plugin, *trainer.checkpoint_callbacks]
    return (
        trainer.lightning_module.automatic_optimization
        and type(plugin).save_checkpoint is Plugin.save_checkpoint
        and all(module_of(type(part)).startswith(_PACKAGES) for part in parts)
    )


def save_torn_again(plugin: Plugin, trainer: Any, *, wait: bool) -> None:
    """Every rank calls this at the same points. Rank 0 takes part in every save, so it tells the others."""
    queue, (step, saves) = plugin._queue, plugin._unconfirmed
    if not saves:
        return
    torn = trainer.strategy.broadcast(queue.torn(wait=wait))
    if torn is None:
        return
    plugin._unconfirmed = step, {}
    if torn:
        for path, weights_only in saves.items():
            trainer.save_checkpoint(path, weights_only)
        queue.catch_up()


def save_by_callback(stock: Any, callback: Any, trainer: Any, filepath: Any) -> None:
    """Around `ModelCheckpoint._save_checkpoint`."""
    plugin = plugin_of(trainer)
    if plugin is None or trainer.state.status != "running":
        stock(callback, trainer, filepath)
        return
    if plugin._unconfirmed[0] != trainer.global_step:
        save_torn_again(plugin, trainer, wait=True)
    _fence_before(plugin, "on_save_checkpoint", trainer.callbacks)
    # The weights that earned a score cannot be saved again a step later.
    is_replaceable = callback.monitor is None or filepath == callback.last_model_path
    plugin._may_overlap = is_replaceable and _can_fence(plugin, trainer)
    try:
        stock(callback, trainer, filepath)
    finally:
        plugin._may_overlap = False
    if is_replaceable and plugin._queue.overlap.forced is None:
        saves = plugin._unconfirmed[1] | {filepath: callback.save_weights_only}
        plugin._unconfirmed = trainer.global_step, saves


def call_callbacks(stock: Any, trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> None:
    """Around the call of one hook of all callbacks."""
    if (plugin := plugin_of(trainer)) is None:
        stock(trainer, hook_name, *args, **kwargs)
        return
    _fence_before(plugin, hook_name, trainer.callbacks)
    if hook_name == "on_train_start":
        plugin._queue.start_training()
        plugin._unconfirmed = None, {}
        if isinstance(trainer.strategy, plugin._pl.strategies.FSDPStrategy):
            plugin._queue.overlap.switch_off("FSDPStrategy hands over copies on the host")
    elif hook_name == "on_before_optimizer_step":
        plugin._queue.overlap.before_update(trainer.optimizers)
    stock(trainer, hook_name, *args, **kwargs)
    if (
        hook_name == "on_train_batch_end"
        and plugin._unconfirmed[0] != trainer.global_step
        and not trainer.fit_loop.epoch_loop._should_accumulate()
    ):
        save_torn_again(plugin, trainer, wait=False)
    if hook_name == "on_train_batch_end":
        after_step(plugin, trainer)


def call_module(stock: Any, trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> Any:
    """Around the call of one of the module's hooks."""
    if plugin := plugin_of(trainer):
        _fence_before(plugin, hook_name, [kwargs.get("pl_module") or trainer.lightning_module])
    result = stock(trainer, hook_name, *args, **kwargs)
    if plugin and hook_name == "on_train_batch_start" and trainer.lightning_module.automatic_optimization:
        plugin._queue.overlap.before_forward(trainer.optimizers)
    return result


def optimizer_step(
    stock: Any, precision: Any, optimizer: Any, model: Any, closure: Any, **kwargs: Any
) -> Any:
    """Around `Precision.optimizer_step`.

    Lightning runs the forward and backward pass as the closure of `step`, and `step` waits for a save as
    soon as it is called. PyTorch's own optimizers begin with their closure, so for them it can run before.
    """
    plugin = plugin_of(getattr(model, "_trainer", None))
    if plugin and plugin._queue.overlap.unfenced:
        if (
            module_of(type(optimizer)).startswith("torch.optim.")
            and not isinstance(optimizer, torch.optim.LBFGS)  # which calls it many times
            and not optimizer._optimizer_step_pre_hooks
        ):
            loss = precision._wrap_closure(model, optimizer, closure)
            return optimizer.step(closure=lambda: loss, **kwargs)
        plugin._queue.overlap.fence()
    return stock(precision, optimizer, model, closure, **kwargs)
