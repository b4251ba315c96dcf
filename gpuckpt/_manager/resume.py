"""Restores the newest step that is sound."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from .._api.reader import Reader
from .._api.restore import PARTLY, RestoreStatus, restore
from .._core.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    listing,
    printable,
)
from .._interop.sources import open_source, passed_over
from .directory import RunDirectory
from .divergence import some_keys
from .history import History, before_divergence
from .local.recovery import Found, LocalStep, gather
from .ranks import Ranks

_MAX_RETRIES = 64


@dataclass(frozen=True)
class Resumed:
    status: RestoreStatus | None
    later: frozenset[int]
    """The committed steps above the restored one."""
    warnings: list[str]
    durable: int = -1
    """The run directory's step that was restored, or that the local one follows."""
    local: LocalStep | None = None
    """The step that was restored, if it was a local one."""
    is_newest: bool = False
    """Whether no local step is later than that."""
    owed: Sequence[LocalStep] = ()
    """Ascending, the local steps up to it that a crash kept from the run directory."""


def resume(
    directory: RunDirectory,
    ranks: Ranks,
    state: object,
    step: int | None,
    options: dict[str, Any],
    found: Found | None,
) -> Resumed:
    if isinstance(options.get("skip"), Iterator):  # a second attempt needs it too
        options = options | {"skip": list(options["skip"])}
    search = _Search(directory, ranks, state, options, found)
    try:
        return search.newest() if step is None else search.exactly(step)
    except BaseException as error:
        if (spoiled := {*search.partly_restored, *search.partly_local}) and not _changed_the_target(error):
            error.add_note(f"An attempt at step {max(spoiled)} came first. {PARTLY}")
        raise


def _changed_the_target(error: BaseException) -> bool:
    return PARTLY in str(error) or PARTLY in getattr(error, "__notes__", ())


def _first_line(fault: str) -> str:
    """Without the sentence that leads into a list."""
    line = fault.partition("\n")[0]
    return (line.rpartition(". ")[0] or line[:-1]) if line.endswith(":") else line


class _Search:
    """Tries the steps from the newest down, and remembers which were damaged."""

    def __init__(
        self,
        directory: RunDirectory,
        ranks: Ranks,
        state: object,
        options: dict[str, Any],
        found: Found | None,
    ) -> None:
        self._directory, self._ranks, self._state, self._options = directory, ranks, state, options
        self._where = printable(directory.run.store.path)
        self._damaged: dict[int, str] = {}
        self._foreign: dict[int, str] | None = None  # another tool's steps, listed only if ours will not do
        self.partly_restored: set[int] = set()  # the steps that left some of their values in the target
        self._found = found
        self._unusable: dict[int, str] = {}  # local steps, and why
        self.partly_local: dict[int, set[str]] = {}  # as `partly_restored`, with their keys

    def _with_foreign(self, own: list[int], below: float = math.inf) -> list[int]:
        found = self._ranks.broadcast(lambda: list(self._directory.foreign_steps().items()))
        self._foreign = {step: path for step, path in found if step < below and step not in own}
        return sorted([*own, *self._foreign])

    def _is_foreign(self, step: int) -> bool:
        return step in (self._foreign or ())

    def _path(self, step: int) -> str:
        return (self._foreign or {}).get(step) or self._directory.run.path(step)

    def _restore(self, step: int) -> RestoreStatus:
        status = restore(self._path(step), self._state, **self._options)
        status.step = step
        return status

    def exactly(self, step: int) -> Resumed:
        steps = self._ranks.broadcast(self._directory.steps)
        if step not in steps and step not in (every := self._with_foreign(steps)):
            newest = max(steps or every, default=-1)
            for local in self._local_steps_after(newest):
                if local.step == step:
                    return self._resumed_locally(local, self._restore_locally(local, newest), newest, steps)
            held = ", ".join(["..."] * (len(every) > 10) + [str(number) for number in every[-10:]])
            raise CheckpointNotFoundError(f"{self._where} has no step {step}; it has {held or 'none at all'}")
        return Resumed(
            self._restore(step),
            frozenset(n for n in steps if n > step),
            self._divergence_warnings(step, steps),
            step,
        )

    def _local_steps_after(self, durable: int) -> list[LocalStep]:
        """Those that go on from this step of the run directory, the newest first."""
        if self._found is None or not self._found.steps:
            return []
        anchor = self._ranks.broadcast(partial(self._directory.anchor, durable))
        return [own for own in self._found.steps if own.step >= durable and own.record.goes_on_from(anchor)]

    @property
    def _local(self) -> RunDirectory:
        assert self._found is not None
        return self._found.nodes.folder.directory

    def _restore_locally(self, local: LocalStep, durable: int) -> RestoreStatus:
        assert self._found is not None
        # With no step to fall back to, damage must show before the target changes.
        gather(self._found.nodes, local, verify=durable < 0)
        options: dict[str, Any] = self._options | {"storage_options": None}
        status = restore(self._local.run.path(local.step), self._state, **options)
        status.step, status.local = local.step, True
        return status

    def _newest_local(self, durable: int, own: list[int]) -> Resumed | None:
        for local in self._local_steps_after(durable):
            if local.step in self._unusable:
                continue
            try:
                status = self._restore_locally(local, durable)
            except (
                CorruptCheckpointError,
                CheckpointNotFoundError,
                CheckpointExistsError,
                StorageError,
            ) as error:
                self._unusable[local.step] = str(error).replace(f"\n{PARTLY}", "")
                if _changed_the_target(error):
                    self.partly_local[local.step] = self._local_keys(local.step)
            else:
                self._check_nothing_is_mixed(local.step, status, self._local_keys)
                return self._resumed_locally(local, status, durable, own)
        return None

    def _resumed_locally(
        self, local: LocalStep, status: RestoreStatus, durable: int, own: list[int]
    ) -> Resumed:
        assert self._found is not None
        earlier = [other for other in self._local_steps_after(durable) if durable < other.step <= local.step]
        return Resumed(
            status,
            frozenset(n for n in own if n > durable),
            self._warnings(local.step) + self._divergence_warnings(local.step, own, is_local=True),
            durable,
            local,
            local == self._found.steps[0],
            [
                other
                for other in reversed(earlier)
                if other.record.owed and other.step not in {*own, *self._unusable}
            ],
        )

    def newest(self) -> Resumed:
        for _ in range(_MAX_RETRIES):
            own = steps = self._ranks.broadcast(self._directory.steps)
            self._foreign = None
            if self._damaged.keys() >= set(own):
                # Another tool's steps above ours are of a line of training that was left.
                steps = self._with_foreign(own, max(own, default=math.inf))
            if not steps and not self._damaged and not self.partly_restored:
                if not self._ranks.broadcast(self._directory.check_is_fresh):
                    continue
                if resumed := self._newest_local(-1, own):
                    return resumed
                if self.partly_local:
                    raise CorruptCheckpointError("\n".join(self._unusable.values()))
                return Resumed(None, frozenset(), self._warnings(-1))
            for step in reversed(steps):
                if resumed := self._newest_local(step, own):
                    return resumed
                if step in self._damaged:
                    continue
                if status := self._attempt(step):
                    self._check_nothing_is_mixed(step, status, self._keys)
                    later = frozenset(n for n in own if n > step)
                    warnings = self._warnings(step) + self._divergence_warnings(step, own)
                    return Resumed(status, later, warnings, step)
                if step not in self._damaged:
                    break  # it was deleted, so there is a newer one
            else:
                if self._foreign is not None:
                    raise self._none_sound()
        raise CheckpointNotFoundError(
            f"the newest step in {self._where} was deleted during each of {_MAX_RETRIES} reads; its writer "
            "must keep more steps, or save less often"
        )

    def _attempt(self, step: int) -> RestoreStatus | None:
        try:
            return self._restore(step)
        except CheckpointError as error:
            if _changed_the_target(error):
                self.partly_restored.add(step)
            # Any error may come from a step that was being deleted, so ask the leader whether it is still
            # there. But in a group another kind of error may mean a dead rank, which would not answer.
            if not self._ranks.alone and not isinstance(
                error, CorruptCheckpointError | CheckpointNotFoundError
            ):
                raise
            if not self._ranks.broadcast(partial(self._is_there, step)):
                return None
            is_partial = self._is_foreign(step) and isinstance(error, CheckpointNotFoundError)
            if is_partial or isinstance(error, CorruptCheckpointError):
                self._damaged[step] = str(error).replace(f"\n{PARTLY}", "")
            elif not isinstance(error, CheckpointNotFoundError):
                raise
        return None

    def _is_there(self, step: int) -> bool:
        return (
            step in self._directory.foreign_steps() if self._is_foreign(step) else self._directory.has(step)
        )

    def _check_nothing_is_mixed(
        self, step: int, status: RestoreStatus, keys: Callable[[int], set[str]]
    ) -> None:
        """With strict=False, a key that this step lacks may hold what a failed attempt put there."""
        if not (self._damaged or self._unusable):
            return
        suspects = chain(
            map(self._keys, self.partly_restored.intersection(self._damaged)), self.partly_local.values()
        )
        (mixed,) = self._ranks.any_of(bool(status.missing) and any(newer - keys(step) for newer in suspects))
        if mixed:
            status._unread_from = None
            raise CorruptCheckpointError(
                "\n".join([*self._unusable.values(), *self._damaged.values()])
                + f"\nStep {step} lacks some of the damaged step's keys, so the target may now hold a mix of "
                f"the two. Build it anew, and call restore_latest(..., step={step})."
            )

    def _keys(self, step: int) -> set[str]:
        options = self._directory.storage_options
        foreign = self._is_foreign(step)
        return set(
            Reader(open_source(self._path(step), options) if foreign else self._directory.source(step))
        )

    def _local_keys(self, step: int) -> set[str]:
        with suppress(CheckpointError):
            return set(Reader(self._local.source(step)))
        return {"(any key)"}

    def _none_sound(self) -> CheckpointError:
        if not self._damaged:
            return CheckpointNotFoundError(f"every step in {self._where} was deleted during the restore")
        faults = listing(_first_line(fault) for fault in self._damaged.values())
        return CorruptCheckpointError(
            f"no checkpoint in {self._where} is sound. To start afresh, move them away or use another "
            f"directory. `gpuckpt verify` tells more of each:{faults}"
        )

    def _warnings(self, step: int) -> list[str]:
        def name(number: int) -> str:
            return os.path.basename(self._path(number))

        damaged = [
            f"{name(newer)} in {self._where} is damaged, so {name(step)} was restored instead: {fault}"
            for newer, fault in self._damaged.items()
            if newer > step
        ]
        return (
            damaged + passed_over(self._directory.run.store, step, self._damaged) + self._local_warnings(step)
        )

    def _local_warnings(self, step: int) -> list[str]:
        if (found := self._found) is None:
            return []
        others = [*found.foreign, *(own.step for own in found.steps)]
        reasons = dict.fromkeys(others, "it was left by another run, or is from before a rollback")
        reasons |= dict.fromkeys(found.damaged, "it is damaged") | self._unusable
        where = printable(found.nodes.folder.path)
        return [
            f"step-{n} in {where} is passed over: {why}" for n, why in sorted(reasons.items()) if n > step
        ]

    def _divergence_warnings(self, step: int, steps: list[int], *, is_local: bool = False) -> list[str]:
        directory = self._local if is_local else self._directory
        where = printable(directory.run.store.path)

        def warnings() -> list[str]:
            saved = directory.info(step)
            if not (saved and saved.nonfinite):
                return []
            members = History(self._directory).members(
                [n for n in steps if n <= step and n not in self._damaged]
            )
            members = {**members, step: saved} if is_local else members
            # A step that records nothing about NaN is kept to be safe, but may hold the same.
            recorded = {n for n, earlier in members.items() if earlier and earlier.nonfinite is not None}
            return [
                f"step-{step} in {where} holds NaN or infinity in {some_keys(keys)}. The last step "
                f"from before that is step-{last}; to go back, call restore_latest(state, step={last})"
                for last, keys in before_divergence(members).items()
                if last in recorded
            ]

        return self._ranks.broadcast(warnings)
