"""Measures what saves cost from the pace of the training loop, which calls the manager once for each step.

A step during which no save runs is *quiet*. The cost of the others is how much longer they take, so it
has the wait in the call, a GPU's stream that is held back, and the cores that the background takes.
"""

import math
import time
from collections import deque
from statistics import fmean, median
from weakref import WeakKeyDictionary

_QUIET_STEPS = 128  # that the usual pace is taken from
_PAUSE = 5  # a quiet step that is so many times the median is an evaluation, or the like
_QUIET_SHARE = 0.25  # of a quiet step, that each other step asks for, or the usual pace would go out of date
_FIRST_QUIET_STEPS = 3


class Work:
    """One save, from its call until the background has done with it."""

    def __init__(self) -> None:
        self.began, self.ended = time.monotonic(), math.inf
        self.stall = 0.0  # in the calls

    def end(self) -> None:
        self.ended = min(self.ended, time.monotonic())

    @property
    def age(self) -> float:
        return time.monotonic() - self.began

    @property
    def seconds(self) -> float:
        return max(self.stall, min(self.ended, time.monotonic()) - self.began)


class Pace:
    """Only the training's thread changes it."""

    def __init__(self) -> None:
        self._quiet: deque[float] = deque(maxlen=_QUIET_STEPS)
        self._usual: float | None = None
        self._works: list[Work] = []  # that were running after the last call began
        self._called: float | None = None
        self._stall = self._stalls = self._drags = 0.0
        self._quiet_owed = float(_FIRST_QUIET_STEPS)
        self._is_warm = False
        self.elapsed = 0.0
        self.idle = 0.0
        """The processor time of the calls that saved nothing. It matters where a step takes milliseconds."""
        self.drag_of: WeakKeyDictionary[Work, float] = WeakKeyDictionary()
        """What a save has added to the steps beside it, beyond its stall. Noise can make that negative."""

    @property
    def usual(self) -> float | None:
        """The seconds of a quiet step."""
        if self._usual is None and self._quiet:
            limit = _PAUSE * median(self._quiet)
            self._usual = fmean(seconds for seconds in self._quiet if seconds <= limit)
        return self._usual

    @property
    def is_up_to_date(self) -> bool:
        return self._quiet_owed < 1

    @property
    def is_busy(self) -> bool:
        return any(work.ended == math.inf for work in self._works)

    @property
    def lost(self) -> float:
        return self._stalls + self.idle + max(0.0, self._drags)

    @property
    def unticked(self) -> float:
        """The seconds since the last call, which `elapsed` does not have yet."""
        called = self._called  # once, since a save's thread asks too
        return 0.0 if called is None else time.monotonic() - called

    @property
    def is_paused(self) -> bool:
        return self._called is None

    def pause(self) -> None:
        """The time until the next call is no training step."""
        self.elapsed += self.unticked
        self._called = None

    def tick(self) -> None:
        """At the start of each step's first call."""
        now = time.monotonic()
        last, self._called, stall, self._stall = self._called, now, self._stall, 0.0
        if works := self._works:
            self._works = [work for work in works if work.ended > now]
            works = [work for work in works if last is not None and work.ended > last]
        if last is None:
            return
        self.elapsed += now - last
        if not works:
            if self._is_warm and not stall:  # the first step compiles and allocates
                self._quiet.append(now - last)
                self._usual, self._quiet_owed = None, max(0.0, self._quiet_owed - 1)
        elif (usual := self.usual) is not None:
            # The loop may have paused for its own reasons, and a save costs no more than it lasts.
            busy = min(now, max(work.ended for work in works)) - last
            drag = min(now - last - usual, max(busy, stall)) - stall
            self._drags += drag
            self.drag_of[works[-1]] = self.drag_of.get(works[-1], 0.0) + drag
            self._quiet_owed = min(self._quiet_owed + _QUIET_SHARE, _QUIET_STEPS)
        self._is_warm = True

    def add(self, work: Work) -> None:
        self._works.append(work)

    def waited(self, seconds: float) -> None:
        """Training has waited during a pause."""
        self._stalls += seconds
        self.elapsed += seconds

    def stalled(self, seconds: float) -> None:
        """The call has kept training waiting."""
        self._stall += seconds
        self._stalls += seconds
