"""Spaces saves so that they cost a given share of the training time."""

import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from numbers import Real
from statistics import fmean

from .pace import Pace, Work
from .ranks import Ranks

_SAVES = 16  # whose costs are averaged
_LEAST_TO_TRIM = 4
_LEAST_FOR_SAVES = 0.25  # of the budget, however much of it the other calls take
_FIRST_SECONDS = 60  # steps that are this slow are saved before their pace is known


def parse_overhead(share: object) -> float | None:
    if share is None:
        return None
    if isinstance(share, bool) or not isinstance(share, Real):
        raise TypeError(f"overhead takes a share of the training time, such as 0.01, not {share!r}")
    if not 0 < float(share) < 1:
        raise ValueError(f"overhead={share!r} must be between 0 and 1; 0.01 is 1% of the training time")
    return float(share)


class Budget:
    """Every rank makes the same calls. They confer only when a save may be due."""

    def __init__(self, share: float, ranks: Ranks) -> None:
        self._share, self._ranks = share, ranks
        self.pace = Pace()
        self._saves: deque[Work] = deque(maxlen=_SAVES)
        self._is_cold = True  # the only save is the first, which also made the plan and the buffers
        self._calls_left = self._looks = 0
        self._round_trip = self._look_at = math.inf

    def add(self, work: Work) -> None:
        """For each save that the budget pays for, also one that it did not ask for."""
        if self._is_cold and self._saves:
            self._is_cold = False
            self._saves.clear()
        self._saves.append(work)
        self.pace.add(work)
        self._looks = 0

    def _cost(self) -> float:
        """Of one save. Until the usual pace is known, all the time that it runs."""
        drags = self.pace.drag_of
        costs = sorted(own.stall + drags[own] if own in drags else own.seconds for own in self._saves)
        # Without the extremes: an evaluation that ran beside a save would count as its cost.
        mean = fmean(costs[1:-1] if len(costs) >= _LEAST_TO_TRIM else costs)
        return max(mean, fmean(work.stall for work in self._saves))

    def _calls_to_wait(self, is_busy: Callable[[], bool], steps_free: float, seconds_free: float) -> int:
        pace = self.pace
        if not self._saves:
            return 0 if (pace.is_up_to_date or pace.elapsed > _FIRST_SECONDS) and not is_busy() else 1
        last, usual = self._saves[-1], pace.usual or math.inf
        since = last.age
        share = max(self._share - pace.idle / (pace.elapsed or math.inf), self._share * _LEAST_FOR_SAVES)
        if (early := self._cost() / share - since) > 0:
            # The cost of a save that is still running is only a guess, and may yet fall.
            return max(1, math.ceil((early if last.ended < math.inf else min(early, since)) / usual))
        if last.ended == math.inf or is_busy():
            self._looks += 1
            return 1 if self._ranks.alone else self._looks  # each look is a round trip for every rank
        if not pace.is_up_to_date and since < last.seconds / self._share:
            return 1
        # A save that the schedule will soon ask for would have to wait for this one.
        is_soon = (steps_free - 1) * (pace.usual or 0) < last.seconds * 1.5 and steps_free < math.inf
        return 1 if is_soon or seconds_free < last.seconds * 1.5 else 0

    def is_due(
        self, is_busy: Callable[[], bool], steps_free: float = math.inf, seconds_free: float = math.inf
    ) -> bool:
        """At each call with no other reason to save. The next scheduled save is so far away."""
        self._calls_left -= 1
        # Ranks can only count calls. One process can see that its steps have slowed down.
        started = time.monotonic()
        if self._calls_left > 0 and not (self._ranks.alone and started >= self._look_at):
            return False
        own = partial(self._calls_to_wait, is_busy, steps_free, seconds_free)
        self._calls_left = self._ranks.reduce(own, lambda every: max(every))
        self._look_at = started + self._calls_left * (self.pace.usual or 0)
        if self._calls_left and self._saves and not self._ranks.alone:
            # A longer one was a wait for a slower rank, which training would have met anyway.
            self._round_trip = min(self._round_trip, time.monotonic() - started)
            self._saves[-1].stall += self._round_trip
        return not self._calls_left
