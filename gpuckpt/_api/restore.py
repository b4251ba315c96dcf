"""`restore`, which fills a target, and `load`, which needs none."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Self

from .._adapters.attribute_records import without_attributes
from .._core.errors import CheckpointError, MismatchError, listing, printable
from .._core.progress import Activity, Progress, reporter
from .._core.sharding import Rank
from .._core.source import Source
from .._core.view import Views
from .._interop.sources import open_source
from .._read.fill import fill
from .._state.build import Builder, read_metadata
from .._state.bulky import inflate
from .._state.custom import PLUGINS
from .._state.fresh import Destinations, Fresh, placement, restore_device
from .._state.kinds import shown
from .._state.literals import Literal, first_change, literals_in_call
from .._state.plan import RestorePlan
from .._state.prefix import select
from .._state.selection import Selection

if TYPE_CHECKING:
    from .._distributed.collective import Collective

_Progress = Callable[[int, int], None] | bool | None
_Fill = Callable[[Source, Sequence[int], Views, Progress | None], None]
PARTLY = "The target is partly filled: restore it again, or build it anew, before using it."


class RestoreStatus:
    """What `restore`, `restore_latest` or `Checkpoint.read` did.

    Attributes:
        path: The checkpoint that was read.
        step: Its step, if its folder is named `step-<n>` or `checkpoint-<n>`. Otherwise None.
        metadata: What was passed to the save as `metadata`.
        local: Whether `restore_latest` took it from the manager's local tier.

    Example:
        ```python
        import gpuckpt

        gpuckpt.save("checkpoint", {"step": 7, "old": 1}, metadata={"run": "a"})
        status = gpuckpt.restore("checkpoint", {"step": 0, "new": 2}, strict=False)
        assert status.state == {"step": 7, "new": 2} and status.metadata == {"run": "a"}
        assert (status.missing, status.unexpected) == (["new"], ["old"])
        ```
    """

    def __init__(self, source: Source, metadata: dict[Any, Any], state: Any) -> None:
        self.path, self.step, self.metadata = source.path, source.step, metadata
        self.local = False
        self._state, self._matched = state, False
        self._missing: list[str] = []
        self._unexpected: list[str] = []
        self._unread_from: tuple[str, int] | None = None
        self._unread_why = ""

    @property
    def missing(self) -> list[str]:
        """The keys that only the target has. They kept their values."""
        return self._missing

    @property
    def unexpected(self) -> list[str]:
        """The keys that only the checkpoint has, after `prefix` and `rename`."""
        return self._unexpected

    @property
    def state(self) -> Any:
        """The restored root: the target itself, unless that could not change in place."""
        self._unread_from = None
        return self._state

    def assert_consumed(self) -> Self:
        """Check that every key on both sides was matched.

        Returns:
            This status.

        Raises:
            AssertionError: `missing` or `unexpected` is not empty. The message lists the keys.
        """
        self.assert_existing_objects_matched()
        return self._require_none(self.unexpected, "has keys that were not restored")

    def assert_existing_objects_matched(self) -> Self:
        """Check that everything in the target was restored.

        Returns:
            This status.

        Raises:
            AssertionError: `missing` is not empty. The message lists the keys.
        """
        return self._require_none(self.missing, "lacks keys of the target")

    def assert_nontrivial_match(self) -> Self:
        """Check that something was restored.

        Returns:
            This status.

        Raises:
            AssertionError: Nothing matched.
        """
        if not self._matched:
            raise AssertionError(f"nothing in {printable(self.path)} matched the target")
        return self

    def _require_none(self, keys: list[str], fault: str) -> Self:
        if keys:
            raise AssertionError(f"{printable(self.path)} {fault}:{listing(map(shown, keys))}")
        return self

    def __repr__(self) -> str:
        counts = f"{len(self.missing)} missing, {len(self.unexpected)} unexpected"
        return f"<RestoreStatus of {self.path!r}: {counts}>"

    def __del__(self) -> None:
        if self._unread_from:
            warnings.warn_explicit(
                f"the state restored from {printable(self.path)} was never used: {self._unread_why} "
                "write `state = gpuckpt.restore(path, state).state`",
                UserWarning,
                *self._unread_from,
            )


def restore(
    path: str | os.PathLike[str],
    state: object,
    *,
    prefix: str = "",
    strict: bool = True,
    skip: Iterable[str] = (),
    rename: Mapping[str, str] | Callable[[str], str] | None = None,
    cast: bool = False,
    device: object = None,
    group: Any = None,
    progress: _Progress = None,
    storage_options: Mapping[str, Any] | None = None,
) -> RestoreStatus:
    """Fill `state` in place from the checkpoint at `path`.

    What cannot change in place, such as a number or a JAX array, is replaced in the nearest container
    that can. Keys, shapes, dtypes and the classes of optimizers and schedulers are checked before anything
    changes. The options apply in this order: `prefix`, `rename`, `skip`, `strict`, `cast`.

    Args:
        path: A checkpoint, another tool's file, or a run directory for its newest step. It may be in a
            bucket.
        state: The target: any nesting of containers, values, tensors and objects.
        prefix: Restores only the keys that begin with this, up to a `/` or a `.`, and takes it off them.
        strict: If True, a key that only one side has is an error. If False, the status lists it.
        skip: Globs. The keys that they match, and those below, are ignored on both sides.
        rename: A dict from saved keys, or leading parts of them, to the target's. Or a function that
            takes a saved key and returns the new one.
        cast: Converts tensors to the target's dtypes. Otherwise another dtype is an error.
        device: Where a PyTorch module on the `meta` device gets its memory, such as "cuda:1". By default
            PyTorch's default device, and for a `DTensor` that of its mesh. Other tensors stay where they are.
        group: A `torch.distributed` process group, or "jax" for the processes of a JAX job. Every rank makes
            the call and reads its own part. In a process group, what several want is read once, and passed
            on. Keys are compared over all ranks, and a failure on one is raised on all.
        progress: True for a bar, or a function of the bytes done and their total.
        storage_options: Settings for a bucket's client.

    Returns:
        The status. Its `state` is the restored root, which is new if the target could not change in place.

    Raises:
        MismatchError: The checkpoint does not fit the target; `prefix`, a rule of `rename` or a glob of
            `skip` matches no key; or `cast` would lose a value, and not just round it.
        CheckpointNotFoundError: There is no checkpoint at `path`.
        CorruptCheckpointError: What was read is damaged. The message says if the target is partly filled.
        UnsupportedStateError: The target holds something that cannot be restored into.
        DeviceError: This process has no such `device`.
        StorageError: The storage failed.

    Example:
        ```python
        import numpy as np

        import gpuckpt

        gpuckpt.save("checkpoint", {"w": np.ones(3), "step": 500})

        state = {"w": np.zeros(3), "step": 0}
        gpuckpt.restore("checkpoint", state)
        assert state["step"] == 500 and state["w"].all()
        ```
    """
    literals = literals_in_call(sys._getframe(1), "restore", 1, state)
    with _collective(group) as collective, reporter(progress, "restore") as report:
        if not isinstance(strict, bool):
            raise TypeError(f"strict must be True or False, not {type(strict).__name__}")
        selection = Selection(
            prefix, rename, skip, cast, Rank(collective.rank, collective.size) if collective else None
        )
        home = restore_device(device)
        opening = Activity(0, f"its storage, at {printable(str(path))}")
        with collective.watching(lambda: opening) if collective else nullcontext():
            source = open_source(path, storage_options)
            metadata = read_metadata(source)
        plan = RestorePlan(source, state, strict and not collective, selection=selection, device=home)
        filler: _Fill = fill
        if collective:
            # Late, to keep `import gpuckpt` quick.
            from .._distributed.restoring import agree_on_fit
            from .._distributed.shared_reads import SharedFill

            filler = SharedFill(collective, group, source, plan.origins)
            _agree_on_skip(collective, source, selection)
            plan.missing, plan.unexpected, plan.matched = agree_on_fit(collective, source, plan, strict)
        root = execute_plan(plan, report, strict, filler)
        if collective:
            with _changing_the_target():
                collective.exchange("filled", None, len)
    status = RestoreStatus(source, metadata, root)
    status._missing, status._unexpected, status._matched = plan.missing, plan.unexpected, plan.matched
    watch_for_unread(status, state, literals)
    return status


def watch_for_unread(status: RestoreStatus, state: object, literals: list[Literal]) -> None:
    """Have the status warn when it is dropped, if only it holds some of the restored values.

    The warning points at the line that called our caller.
    """
    status._unread_why, status._unread_from = "", None
    if status._state is not state:
        status._unread_why = f"a {type(status._state).__name__} cannot change in place, so"
    elif (key := first_change(literals)) is not None:
        status._unread_why = (
            f"{shown(key)} went into a container that nothing else holds; hand over objects themselves, "
            "not their state_dict(), and for numbers and JAX arrays"
        )
    if status._unread_why:
        caller = sys._getframe(2)
        status._unread_from = caller.f_code.co_filename, caller.f_lineno


def _collective(group: object) -> "AbstractContextManager[Collective | None]":
    if group is None:
        return nullcontext()
    from .._distributed.group import communicator_of  # only now, to keep `import gpuckpt` quick

    collective = communicator_of(group).collective("restore", "a collective restore")
    collective.declare_rounds("skip", "fit", "teams", "filled")
    return collective


def _agree_on_skip(collective: "Collective", source: Source, selection: Selection) -> None:
    """Each glob must match a key on some rank."""

    def check(reports: list[Any]) -> None:
        used = {glob for globs, unused in reports for glob in globs if glob not in unused}
        faults = {glob: fault for _, unused in reports for glob, fault in unused.items() if glob not in used}
        if faults:
            with collective.as_group_error():
                raise MismatchError(
                    f"{printable(source.path)} does not fit the ranks' targets, which were left unchanged:"
                    + listing(faults.values())
                )

    collective.exchange("skip", [selection.globs, selection.unused], check)


def execute_plan(
    plan: RestorePlan, report: Callable[[int, int], None] | None, strict: bool = True, filler: _Fill = fill
) -> Any:
    """Change the target as planned, and return its root. This may add to the plan's unmatched keys."""
    path = printable(plan.source.path)
    if plan.unsaved_attributes:
        warnings.warn(
            f"{path} has nothing for these attributes of a module, which keep their values. It holds only "
            "the module's state_dict(), or the generators of other ranks. Pass the keys in skip= if that is "
            f"expected:{listing(plan.unsaved_attributes)}",
            stacklevel=3,
        )
    if plan.generators_without_target:
        warnings.warn(
            f"{path} holds generators that the target's modules lack, and that cannot be made here. Make "
            f"them before the restore, or pass the keys in skip=:{listing(plan.generators_without_target)}",
            stacklevel=3,
        )
    for step in plan.match.steps:
        for plugin in PLUGINS if step.opened else ():
            plugin.before_restore(step.target)
    with _changing_the_target():
        plan.mark_targets_changed()
        _fill(plan.source, plan.destinations, report, filler)
        root = plan.finish()
        if strict and plan.match.stale:
            raise MismatchError(
                f"{path} lacks keys that their objects still have after loading; pass them in skip=, or "
                f"strict=False, to keep the target's values:{listing(plan.match.stale)}"
            )
    plan.missing += plan.unsaved_attributes + plan.match.stale
    plan.unexpected += plan.generators_without_target
    return root


def load(
    path: str | os.PathLike[str],
    *,
    prefix: str = "",
    framework: str | None = None,
    device: object = None,
    progress: _Progress = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Read a checkpoint into new objects, with no target.

    An object, such as a module or an optimizer, comes back as its state dict. No code in the checkpoint
    is run.

    Args:
        path: A checkpoint, another tool's file, or a run directory for its newest step. It may be in a
            bucket.
        prefix: Reads only the keys that begin with this, up to a `/` or a `.`, and takes it off them.
        framework: "numpy", "torch", "jax" or "cupy". By default each tensor is of the framework that
            saved it, except that CuPy's arrive as NumPy's.
        device: A device or its name, such as "cuda:1", or "saved" for where each tensor was. By default
            the host. NumPy arrays always stay on the host.
        progress: True for a bar, or a function of the bytes done and their total.
        storage_options: Settings for a bucket's client.

    Returns:
        The saved state, or its part at `prefix`.

    Raises:
        CheckpointNotFoundError: There is no checkpoint at `path`.
        CorruptCheckpointError: What was read is damaged.
        MismatchError: `prefix` matches no key, or the framework lacks a saved dtype.
        DeviceError: This process has no such device.
        CheckpointError: A framework that is needed is not installed.
        ValueError: `framework` or `device` is not one of those above.

    Example:
        ```python
        import torch

        import gpuckpt

        gpuckpt.save("checkpoint", {"model": torch.nn.Linear(4, 2), "step": 500})

        assert gpuckpt.load("checkpoint")["step"] == 500
        weights = gpuckpt.load("checkpoint", prefix="model", framework="numpy")
        assert weights["weight"].shape == (2, 4)
        ```
    """
    wanted = placement(framework, device)
    frameworks = None if framework is None else (framework,)
    with reporter(progress, "load") as report:
        source = open_source(path, storage_options)
        graph, _ = without_attributes(select(source.path, source.graph, prefix))
        graph = inflate(source, graph.root, graph)
        # A dry run finds the graph's faults before anything large is read, and the tensors that it holds.
        tensors: set[int] = set()
        Builder(source.path, graph, tensors.add, frameworks).build(graph.root)
        source.check_present(sorted(tensors))
        fresh, destinations = Fresh(source.path, graph, wanted), Destinations()
        fresh.allocate(tensors, destinations)
        _fill(source, destinations, report)
    return Builder(source.path, graph, fresh.get, frameworks).build(graph.root)


def _fill(
    source: Source,
    destinations: Destinations,
    report: Callable[[int, int], None] | None,
    filler: _Fill = fill,
) -> None:
    filler(source, destinations.tensors, destinations.views, report)
    destinations.views.owners.clear()  # so that each staged copy can go as soon as it has been used


@contextmanager
def _changing_the_target() -> Iterator[None]:
    """Adds to any error that the target is partly filled, and keeps the error's type and errno."""
    try:
        yield
    except CheckpointError as error:
        if PARTLY in str(error):  # as another rank told it
            raise
        if isinstance(error, OSError) and error.strerror is not None:
            error.strerror = f"{error.strerror}\n{PARTLY}"
            error.args = error.errno, error.strerror
        else:
            error.args = (f"{error}\n{PARTLY}",)
        raise
    except BaseException as error:  # a callback's own, or an interrupt
        error.add_note(PARTLY)
        raise
