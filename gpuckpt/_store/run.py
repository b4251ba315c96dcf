"""What a manager needs of the place that holds a run's `step-<n>` checkpoints."""

import re
from typing import Protocol

from .contract import Inventory, Store

ABANDONED = "abandoned"
TAG, MOST_TAG_BYTES = "_local-tier", 256
TRAINER_STEP = re.compile(r"checkpoint-(0|[1-9][0-9]*)")  # as Transformers names a step
ACCELERATE_STATE = "gpuckpt"  # the checkpoint inside a folder of `save_state`
ACCELERATE_STOCK = "random_states_0.pkl"  # in one that Accelerate itself has written since


def step_name(step: int) -> str:
    return f"step-{step}"


def abandoned_name(step: int, attempt: int) -> str:
    """A step can be set aside many times, so attempts 1, 2, ... each have a name."""
    return f"{ABANDONED}/{step_name(step)}" + (f".{attempt}" if attempt > 1 else "")


class Run(Protocol):
    """Making one touches nothing. Its errors are `CheckpointError`s.

    The methods after `lock` are called only by the writer, and, but for `obstructed`, one at a time.
    """

    @property
    def store(self) -> Store:
        """The run's own place, which lists the steps."""

    def path(self, step: int) -> str:
        """What a save or a restore of this step is given, with the run's storage options."""

    def read_tag(self) -> bytes | None:
        """The small file TAG, by which a run knows the steps of its local tier. None if it has none."""

    def write_tag(self, tag: bytes) -> None: ...

    def lock(self) -> None:
        """Become the one writer, or raise `CheckpointExistsError`. Where there are no locks, do nothing."""

    def unlock(self) -> None:
        """It never raises, and may be repeated."""

    def sweep(self, inventory: Inventory, newest: int) -> bool:
        """Clear what dead saves and deletions left. True if something must wait for a later sweep.

        `newest` is the newest committed step, or -1. Where nothing tells a live writer from a dead one,
        only what lies below it is stale. A failure is logged, not raised.
        """

    def obstructed(self, step: int, inventory: Inventory) -> bool:
        """Whether something stands at this step that a save there must not, or cannot, replace.

        That is whatever is no commit, and a link to a checkpoint elsewhere. This blocks training.
        """

    def remove(self, step: int, inventory: Inventory) -> None:
        """As `Store.remove`. A step that only points to a checkpoint elsewhere is left alone."""

    def set_aside(self, step: int, inventory: Inventory) -> str:
        """Move what stands at this step, damaged or not, to the first free `abandoned_name`. Return that.

        The step disappears atomically and durably. At every moment a sound checkpoint is whole in at least
        one of the two places. `CheckpointNotFoundError` if nothing is there.
        """

    def put_back(self, step: int, name: str, inventory: Inventory) -> None:
        """Undo `set_aside`, which returned `name`. It never replaces what has come to the step since."""
