"""A checkpoint manager for torchtitan, which its config selects."""

import copy
import os
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.stateful import Stateful
from torch.torch_version import TorchVersion

if TorchVersion(version("torchtitan")) < (0, 4):
    raise ImportError(
        f"gpuckpt.integrations.torchtitan needs torchtitan 0.4 or later, and this is {version('torchtitan')}"
    )

from torchtitan.components import checkpointer as stock  # type: ignore[import-untyped]
from torchtitan.config import derive, override  # type: ignore[import-untyped]
from torchtitan.observability import structured_logger  # type: ignore[import-untyped]
from torchtitan.tools import filesystem  # type: ignore[import-untyped]

import gpuckpt

from .._write.options import SaveOptions, check_save_options
from ._dcp_state import for_a_group
from ._frequent import Frequent, Settings
from ._overlap import Overlap
from ._private import require
from .dcp import Reader

__all__ = ["CheckpointManager", "use_gpuckpt"]

require(
    stock.CheckpointManager,
    f"torchtitan {version('torchtitan')}",
    *("_save", "dcp_save", "_load_checkpoint", "_is_resumable_checkpoint"),
    *("_maybe_wait_for_staging", "_wait_for_saving", "_close"),
)

_ROOT, _DCP_ROOT, _DCP_DATA = "zarr.json", ".metadata", ".distcp"
# torchtitan's own manager takes a step without this file for an abandoned one: it would start the run afresh
# and delete the step. With it, that manager fails to load, and deletes nothing.
_NOTICE = {_DCP_ROOT: b"# This is a gpuckpt checkpoint. Load it with gpuckpt.integrations.torchtitan.\n"}


class CheckpointManager(stock.CheckpointManager):  # type: ignore[misc]
    """torchtitan's checkpoint manager, writing gpuckpt checkpoints in the background.

    Select it by setting `checkpointer` in a trainer's config to a `CheckpointManager.Config`. The schedule,
    the retention and the Hugging Face export are torchtitan's own. A run resumes from the steps that the
    stock manager wrote, and goes on in gpuckpt's format.

    Example:
        ```python
        from gpuckpt.integrations.torchtitan import CheckpointManager

        config.checkpointer = CheckpointManager.Config(interval=500, keep_latest_k=3)
        ```
    """

    @dataclass(kw_only=True, slots=True)
    class Config(stock.CheckpointManager.Config):  # type: ignore[misc]
        """The fields of torchtitan's own `Config`, and these.

        Attributes:
            async_mode: `"disabled"` makes each save block. The other modes are all the same here.
            overlap: Whether the state may leave a full GPU during the next forward and backward pass. By
                default it may, once a step has shown that the pass writes to no parameter.
            compression: `"zstd"`, or None.
            host_memory: A cap on each rank's host staging, such as `"32 GiB"`.
            storage_options: Settings of the object store, if `folder` is a URL.
            local: A folder in memory or on the node's own disk, for frequent checkpoints.
            local_every: Save there at multiples of this step. With neither this nor `overhead`, at each.
            overhead: The share of training time that extra checkpoints may cost, such as 0.01. They go to
                `local` if that is given.
        """

        async_mode: str = "async"
        overlap: bool | None = None
        compression: str | None = None
        host_memory: int | str | None = None
        storage_options: dict[str, Any] | None = None
        local: str | None = None
        local_every: int | None = None
        overhead: float | None = None

    folder: str

    def __init__(self, config: Config, *, optimizers: Any, **parts: Any) -> None:
        self._options: SaveOptions = {
            "compression": config.compression,
            "storage_options": config.storage_options,
            "overwrite": True,  # as the stock manager does, after a resume from an earlier step
            "files": _NOTICE,
        }
        check_save_options({**self._options, "overlap": config.overlap or False})
        self._saver = gpuckpt.Saver(host_memory=config.host_memory)
        self._overlap, self._optimizers = Overlap(config.overlap), optimizers.optimizers
        self._blocks, self._has_stepped = config.async_mode == "disabled", False
        # Or the base class would make a Gloo group that nothing uses.
        config = copy.copy(config)
        config.async_mode = "disabled"
        super().__init__(config, optimizers=optimizers, **parts)
        self._frequent, self._is_extra = None, False
        if settings := Settings(config.local, config.local_every, config.overhead):
            self._frequent = Frequent(
                settings, self.folder, self._newest, dist.group.WORLD, storage_options=config.storage_options
            )

    def _newest(self) -> str | None:
        return None if (step := self._find_load_step()) < 0 else str(self._create_checkpoint_id(step))

    def load(self, step: int = -1) -> bool:
        """As in the stock class. The newest step may be in `local`."""
        local = self._frequent and self._frequent.resume(
            named=None if step == -1 else "leave load_step at -1"
        )
        if not local:
            return bool(super().load(step))
        folder, self.folder = self.folder, os.path.dirname(local)
        try:
            return bool(super().load(self._parse_step(os.path.basename(local))))
        finally:
            self.folder = folder

    def _should_save(self, curr_step: int, last_step: bool = False) -> bool:
        return self._is_extra or bool(super()._should_save(curr_step, last_step))

    def _is_busy(self) -> bool:
        pending = getattr(self, "save_future", None)
        if pending is not None and pending.done():
            self.maybe_wait_for_saving()
        return getattr(self, "save_future", None) is not None

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        """torchtitan calls it after every step."""
        frequent, self._is_extra = None if self.load_only else self._frequent, False
        if frequent is None:
            return self._save_to_folder(curr_step, last_step)
        is_scheduled = self._should_save(curr_step, last_step)
        is_due = frequent.is_due(
            curr_step, lambda: is_scheduled or self._is_busy(), steps_left=-curr_step % self.interval
        )
        self._is_extra = is_due and not frequent.is_local
        if not (is_scheduled or self._is_extra):
            self._save_to_folder(curr_step, last_step)
            if is_due:
                frequent.save_locally(self._saver, *self._arguments(self._flattened_model_states_sd()))
            return is_due
        with frequent.trainers_save() as work:
            has_saved = self._save_to_folder(curr_step, last_step)
        if pending := getattr(self, "save_future", None):
            pending.add_done_callback(lambda _: work.end())
        else:
            work.end()
        return has_saved

    def _save_to_folder(self, curr_step: int, last_step: bool) -> bool:
        if last_step or self._blocks or self.load_only:
            return bool(super()._save(curr_step, last_step))
        self._overlap.before_forward(self._optimizers)
        is_first, self._has_stepped = not self._has_stepped, True
        if not self._should_save(curr_step):
            if is_first:  # so that the first save finds its buffers made and pinned
                state, options = self._arguments(self._flattened_model_states_sd())
                self._saver.prepare(state, **options)
            return False
        structured_logger.add_step_tag("checkpoint_save")
        self.maybe_wait_for_saving()
        self._purge_stale_checkpoints(saving_step=curr_step)
        self._remove_stock_files(path := self._create_checkpoint_id(curr_step))
        state, options = self._arguments(self._flattened_model_states_sd())
        options["overlap"] = self._overlap.allows(by_default=True) and self._optimizers
        self.save_future: Any = self._saver.save_async(path, state, **options)
        self._overlap.unfenced.append(self.save_future)
        return True

    def dcp_save(
        self, state_dict: dict[str, Any], checkpoint_id: str, *args: Any, to_hf: bool = False, **kwargs: Any
    ) -> None:
        """A blocking save: the last step's, or any with `async_mode="disabled"`."""
        if to_hf:
            super().dcp_save(state_dict, checkpoint_id, *args, to_hf=True, **kwargs)
        else:
            self._remove_stock_files(checkpoint_id)
            state, options = self._arguments(state_dict)
            self._saver.save(checkpoint_id, state, **options)

    def _arguments(self, states: dict[str, Any]) -> tuple[object, SaveOptions]:
        state = {key: it.state_dict() if isinstance(it, Stateful) else it for key, it in states.items()}
        return for_a_group(state), {**self._options, "group": dist.group.WORLD}

    def _stock_files(self, path: str) -> list[str]:
        names = self._storage.listdir(path) if self._storage.isdir(path) else []
        data = [name for name in names if name.endswith(_DCP_DATA)]
        return data and [*(name for name in names if name.startswith(_DCP_ROOT)), *data]

    def _remove_stock_files(self, path: str) -> None:
        """Those that the stock manager left at this step, as when it was killed. It too replaces them."""
        remove = filesystem.rmtree if filesystem.is_remote(path) else os.remove
        for name in self._stock_files(path) if dist.get_rank() == 0 else ():
            remove(filesystem.join(path, name))

    def _is_ours(self, path: str) -> bool:
        return bool(self._storage.isfile(filesystem.join(path, _ROOT)))

    def _is_resumable_checkpoint(self, checkpoint_dir: str) -> bool:
        # In a bucket the notice arrives before the commit, so it alone shows nothing.
        return self._is_ours(checkpoint_dir) or _DCP_ROOT in self._stock_files(checkpoint_dir)

    def _load_checkpoint(self, states: dict[str, Any], checkpoint_id: str, **options: bool) -> None:
        if options["from_hf"] or not self._is_ours(checkpoint_id):
            super()._load_checkpoint(states, checkpoint_id, **options)
            return
        state = self._flattened_model_states_sd(states)
        settings = self._options["storage_options"] if "://" in checkpoint_id else None
        dcp.load(state, storage_reader=Reader(checkpoint_id, storage_options=settings))
        if stock.MODEL in states:
            states[stock.MODEL].load_state_dict(state)

    def _maybe_wait_for_staging(self) -> None:
        """torchtitan calls it before every update, which makes it the fence."""
        self._overlap.before_update(self._optimizers)

    def _wait_for_saving(self) -> None:
        pending, self.save_future = self.save_future, None
        pending.wait()

    def _close(self) -> None:
        super()._close()
        with self._saver:
            if self._frequent:
                self._frequent.close()


@override(target=stock.CheckpointManager.Config, exact=True)  # type: ignore[untyped-decorator]
def use_gpuckpt(config: Any, **fields: Any) -> CheckpointManager.Config:
    """An override that puts gpuckpt's manager in the place of a recipe's stock one, with its settings.

    Args:
        config: The recipe's `checkpointer`, which torchtitan passes.
        **fields: Any fields of `CheckpointManager.Config` to change. Saves are asynchronous unless
            `async_mode` is among them.

    Returns:
        The config that takes its place.

    Raises:
        ValueError: A field is unknown.

    Example:
        ```sh
        ./run_train.sh --override gpuckpt.integrations.torchtitan.use_gpuckpt
        ```
    """
    ours: CheckpointManager.Config = derive(
        config, CheckpointManager.Config, **{"async_mode": "async"} | fields
    )
    return ours
