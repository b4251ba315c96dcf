"""How the ranks of one manager come to one decision. A single process is a group of one."""

from collections.abc import Callable
from operator import itemgetter
from typing import Protocol, TypeVar, cast

Part = TypeVar("Part")
Result = TypeVar("Result")


class Ranks(Protocol):
    @property
    def alone(self) -> bool: ...

    @property
    def size(self) -> int: ...

    @property
    def rank(self) -> int: ...

    @property
    def is_leader(self) -> bool:
        """Only the leader changes the run's directory."""

    def any_of(self, *flags: bool) -> tuple[bool, ...]:
        """For each flag, whether any rank has it, through the store. Only for the caller's thread."""

    def broadcast(self, decide: Callable[[], Result], topic: str = "manager") -> Result:
        """The leader calls `decide`, and every rank gets its result, as JSON has it, or its error.

        Calls in the background need a topic apart from the caller's.
        """

    def reduce(
        self, compute: Callable[[], Part], combine: Callable[[list[Part]], Result], topic: str = "manager"
    ) -> Result:
        """As `broadcast`, but every rank calls `compute`, and the leader combines the results."""


class _SingleProcess:
    alone = is_leader = True
    rank, size = 0, 1

    def any_of(self, *flags: bool) -> tuple[bool, ...]:
        return flags

    def broadcast(self, decide: Callable[[], Result], topic: str = "") -> Result:
        return decide()

    def reduce(
        self, compute: Callable[[], Part], combine: Callable[[list[Part]], Result], topic: str = ""
    ) -> Result:
        return combine([compute()])


class _ProcessGroup:
    alone = False

    def __init__(self, group: object) -> None:
        # Late, so that a single process never loads the distributed layer.
        from .._distributed.group import communicator_of

        self._group = communicator_of(group)
        self.rank, self.size = self._group.rank, self._group.size
        self.is_leader = self.rank == 0

    def any_of(self, *flags: bool) -> tuple[bool, ...]:
        return tuple(self._group.any_of(flags))

    def broadcast(self, decide: Callable[[], Result], topic: str = "manager") -> Result:
        return cast(Result, self._group.reduce(topic, decide if self.is_leader else int, itemgetter(0)))

    def reduce(
        self, compute: Callable[[], Part], combine: Callable[[list[Part]], Result], topic: str = "manager"
    ) -> Result:
        return cast(Result, self._group.reduce(topic, compute, combine))


def ranks_of(group: object) -> Ranks:
    return _SingleProcess() if group is None else _ProcessGroup(group)
