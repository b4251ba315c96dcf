"""Saving and removing."""

import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack

from .._adapters import overlap
from .._core.buffers import LEAST_HOST_MEMORY
from .._core.process import PerProcess, finalize, shielded, spawn
from .._core.sharding import Rank
from .._read.root import inventory
from .._state.walk import Capture, capture
from .._store import open_store
from .._write.chunks import choose_chunks
from .._write.coordinator import Coordinator, Single
from .._write.job import SaveJob
from .._write.options import Checked, PathLike, SaveOptions, Size, check_save_options, parse_count, parse_size
from .._write.pending import (
    Observer,
    PendingSave,
    SaveReport,
    outstanding,
    raise_earlier_failure,
    running,
    take_failure,
)
from .._write.request import Request, request_for
from .._write.resources import Resources


class Saver:
    """Owns the staging buffers and threads that saves use, and keeps them between saves.

    `gpuckpt.save` and `gpuckpt.save_async` share one default Saver. Make your own to set limits. Sizes are
    bytes, or text such as `"512 MiB"`.

    Args:
        host_memory: A hard cap on host staging, of at least 64 KiB. By default, the Savers of a process that
            name no cap share half of the free memory, divided among the ranks on the machine.
        device_memory: Staging to reserve on each GPU. By default a save borrows what the framework has free.
        threads: How many cores copy and checksum. By default this rank's share of the machine's, up to 16.

    Raises:
        ValueError: A size is too small, or its text is not a size.

    Example:
        ```python
        import numpy as np
        import gpuckpt

        with gpuckpt.Saver(host_memory="256 MiB", threads=2) as saver:
            saver.save_async("step-1", {"weight": np.ones((512, 512))})
        # Leaving the block has waited for the save.
        ```
    """

    def __init__(
        self,
        *,
        host_memory: Size | None = None,
        device_memory: Size | None = None,
        threads: int | None = None,
    ) -> None:
        self._host_memory = (
            None if host_memory is None else parse_size("host_memory", host_memory, LEAST_HOST_MEMORY)
        )
        self._device_memory = None if device_memory is None else parse_size("device_memory", device_memory)
        self._threads = None if threads is None else parse_count("threads", threads)
        self._closed = False
        self._own = PerProcess(
            partial(_new_resources, weakref.ref(self), self._host_memory, self._device_memory, self._threads)
        )

    def _resources(self) -> Resources:
        resources = self._own.get()
        if resources.snapshot_thread == threading.get_ident():
            raise RuntimeError(
                "a signal handler cannot use a Saver in the middle of its snapshot on a per-thread CUDA "
                "stream; set a flag in the handler, and save from the training loop"
            )
        return resources

    def _resources_to_save(self) -> Resources:
        if self._closed:
            raise ValueError("this Saver is closed")
        if sys.is_finalizing():
            raise RuntimeError("Python is shutting down, and runs no threads; save from an atexit handler")
        return self._resources()

    def _start(
        self,
        path: PathLike,
        state: object,
        options: SaveOptions,
        *,
        block: bool,
        observer: Observer | None = None,
        id: str | None = None,
        joined_files: Callable[[Capture], dict[str, bytes]] | None = None,
    ) -> PendingSave:
        started, resources = time.perf_counter(), self._resources_to_save()
        coordinator = _coordinator(options.get("group"), resources)
        try:
            request, captured = _walk(path, state, options, coordinator.rank, block)
            if observer is not None:
                observer.walked(captured.tensors)
            if joined_files is not None:
                request = replace(request, joined_files=joined_files(captured), id=id)
            pending = PendingSave(request.store.path, started, observer)
            job = SaveJob(request, captured, resources, coordinator, pending)
        except BaseException as error:
            coordinator.end(error, lambda: None)  # or the other ranks would wait for this one
            raise
        del captured
        job.start()
        # Only now, so that an old failure never costs a new checkpoint.
        raise_earlier_failure(outstanding(resources), pending)
        return pending

    def save(self, path: PathLike, state: object, **options: Unpack[SaveOptions]) -> SaveReport:
        """Do what [`gpuckpt.save`][gpuckpt.save] does, within this Saver's limits."""
        return self._start(path, state, options, block=True).wait()

    def save_async(self, path: PathLike, state: object, **options: Unpack[SaveOptions]) -> PendingSave:
        """Do what [`gpuckpt.save_async`][gpuckpt.save_async] does, within this Saver's limits."""
        return self._start(path, state, options, block=False)

    def prepare(self, state: object, **options: Unpack[SaveOptions]) -> None:
        """Get ready in the background to `save_async` such a state, so that the first save is quick.

        This makes the plan, and the host buffers, which are pinned if the state is on a GPU. Call it after
        the first optimizer step, when the state has its full size. A `CheckpointManager` does it by itself.

        Args:
            state: What will be saved. Its `state_dict` methods and hooks run, as they do in a save.
            **options: Those that the saves will have.

        Raises:
            UnsupportedStateError: The state holds something that cannot be saved.

        Example:
            ```python
            import numpy as np
            import gpuckpt

            state = {"weight": np.ones((512, 512))}
            with gpuckpt.Saver() as saver:
                saver.prepare(state)
                state["weight"] += 1  # training goes on meanwhile
                saver.save_async("step-1", state)
            ```
        """
        if self._closed:
            raise ValueError("this Saver is closed")
        group = options.get("group")
        rank = None if group is None else _rank_in(group)
        request, captured = _walk(".", state, {**options, "base": None, "storage_options": None}, rank, False)
        self._resources().warm_up(captured.views, request, 1 if rank is None else rank.size)

    def wait(self) -> None:
        """Wait for every save so far.

        Raises:
            CheckpointError: A save failed, and its error has not been raised before.
        """
        saves = outstanding(self._resources())
        for pending in saves:
            pending._ended.wait()
        if failure := take_failure(saves):
            raise failure

    def close(self) -> None:
        """Wait for every save, and free the buffers and threads. Leaving a `with` block does the same.

        Raises:
            CheckpointError: A save failed, and its error has not been raised before.
        """
        self._free()
        self.wait()

    def _free(self) -> None:
        resources, self._closed = self._resources(), True
        shielded(lambda: _close(resources))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _coordinator(group: object, resources: Resources) -> Coordinator:
    if group is None:
        return Single()
    from .._distributed.saving import GroupSave  # only now, to keep `import gpuckpt` quick

    return GroupSave(group, resources.identity)


def _rank_in(group: object) -> Rank:
    from .._distributed.group import communicator_of  # as above

    communicator = communicator_of(group)
    return Rank(communicator.rank, communicator.size)


def _walk(
    path: PathLike, state: object, options: SaveOptions, rank: Rank | None, block: bool
) -> tuple[Request, Capture]:
    """The caller's part of a save: check the options, and describe the state."""
    checked = check_save_options(options)
    return describe(request_for(path, options, checked, block=block), checked, state, options, rank)


def describe(
    request: Request, checked: Checked, state: object, options: SaveOptions, rank: Rank | None
) -> tuple[Request, Capture]:
    captured = capture(state, options.get("metadata"), rank)
    if checked.overlap and not request.block and captured.views.devices:
        overlap.mark(captured.views, [*captured.optimizers, *checked.optimizers])
    chunks = choose_chunks(options.get("chunks"), captured.graph)
    return replace(request, layout=request.layout._replace(chunks=chunks)), captured


def _close(resources: Resources) -> None:
    resources.close()
    for pending in outstanding(resources):
        pending._ended.wait()
    resources.free()


def _new_resources(saver: "weakref.ref[Saver]", *settings: int | None) -> Resources:
    resources = Resources(*settings)
    # A Saver that is dropped unclosed must not keep its threads and pinned memory for ever.
    finalize(saver(), partial(_close_dropped, resources))
    return resources


def _close_dropped(resources: Resources) -> None:
    if resources.is_closed:
        return
    if all(pending.done() for pending in outstanding(resources)):
        _close(resources)
    else:  # the collector may call this on a thread that those saves wait for
        spawn(lambda: _close(resources), "gpuckpt-close")


_shared = Saver()


def save(path: PathLike, state: object, **options: Unpack[SaveOptions]) -> SaveReport:
    """Write a checkpoint, through a small buffer. On return it survives a power cut.

    Args:
        path: A folder that does not exist yet or is empty, or a URL such as `s3://bucket/name`.
        state: Modules, optimizers, tensors and Python values, nested in dicts, lists and the like.
        **options: Any of those below. Sizes are bytes, or text such as `"16 MiB"`.

    Keyword Args:
        overwrite (bool): Replace a checkpoint at `path`, atomically. False by default.
        metadata (dict): Python values and containers, such as a config. It is readable without a target.
        files (dict[str, bytes]): Plain files for the top of the folder. They are committed, checksummed and
            removed with the checkpoint.
        storage_options (dict): Settings of the object store, for a URL.
        reject_nan (bool): Fail, and commit nothing, if a floating tensor holds a NaN. False by default.
        compression (str): `"zstd"`, which is lossless. None by default.
        base (str | PathLike): An earlier checkpoint, or a run. Files that have not changed since are linked,
            and not written again.
        overlap (bool | Optimizer | list[Optimizer]): For `save_async`: let parameters and optimizer state
            leave a full GPU during the next step. Name optimizers that are not in the state.
        group (ProcessGroup | str): A `torch.distributed` group, or "jax" for the processes of a JAX job. All
            make this call, and save one checkpoint together.
        progress (Callable | bool): `f(bytes_done, bytes_total)`, called from other threads; True shows a bar.
        chunks (dict | Callable): `{glob over keys: chunk shape}`, or `f(key, shape, dtype)` that returns a
            shape or None.
        max_shard_bytes (int | str): The largest data file: 64 MiB by default, and at least 64 KiB.
        pack_below (int | str): Smaller tensors share one array: 64 KiB by default. With 0 each has its own.

    Returns:
        The checkpoint's path and size, and how long the save took.

    Raises:
        CheckpointExistsError: The path is taken.
        UnsupportedStateError: The state holds something that cannot be saved.
        NaNError: `reject_nan` found a NaN.
        StorageError: The storage failed or is full. A checkpoint that was being replaced is still whole.
        DeviceError: A GPU failed.

    Example:
        ```python
        import numpy as np
        import gpuckpt

        state = {"weight": np.ones((512, 512), np.float32), "step": 100}
        report = gpuckpt.save("step-100", state, metadata={"lr": 3e-4})
        assert report.nbytes == 1 << 20
        ```
    """
    return _shared.save(path, state, **options)


def save_async(path: PathLike, state: object, **options: Unpack[SaveOptions]) -> PendingSave:
    """Snapshot a state, and write it in the background. On return you may change or free the state.

    A failure in the background is raised by `wait`, or else by the next save, or else at exit.

    Args:
        path: A folder that does not exist yet or is empty, or a URL.
        state: As for [`save`][gpuckpt.save].
        **options: Those of [`save`][gpuckpt.save].

    Returns:
        The save in flight.

    Raises:
        CheckpointExistsError: The path is taken.
        UnsupportedStateError: The state holds something that cannot be saved.
        CheckpointError: An earlier save failed. This one goes ahead, and is the error's `pending`.

    Example:
        ```python
        import numpy as np
        import gpuckpt

        weight = np.zeros(1000)
        pending = gpuckpt.save_async("step-1", {"weight": weight})
        weight += 1  # the checkpoint has the zeros
        pending.wait()
        assert not gpuckpt.load("step-1")["weight"].any()
        ```
    """
    return _shared.save_async(path, state, **options)


def remove(path: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> None:
    """Delete a checkpoint, atomically. Files that you have added to its folder stay.

    It first waits for this process's saves to that path.

    Args:
        path: The checkpoint's folder or URL.
        storage_options: Settings of the object store, for a URL.

    Raises:
        CheckpointNotFoundError: No checkpoint is there. Nothing else is ever deleted.
        StorageError: The storage failed.

    Example:
        ```python
        import gpuckpt

        gpuckpt.save("scratch", {"step": 1})
        gpuckpt.remove("scratch")
        ```
    """
    store = open_store(path, storage_options, through_link=False)
    # Otherwise a save that was asked for earlier would bring it back.
    for pending in running():
        if pending._path == store.path:
            pending._ended.wait()
    shielded(lambda: store.remove(inventory))
