"""Decides whether a call of `save` is to save to the run directory. All ranks come to the same answer."""

import math
import time
from typing import NamedTuple

from .policy import Best, Evaluations, Schedule
from .ranks import Ranks
from .signals import Listener


class Reasons(NamedTuple):
    signalled: bool
    scheduled: bool
    scored: bool


class Due:
    def __init__(
        self,
        schedule: Schedule,
        local_schedule: Schedule,
        best: Best | None,
        listener: Listener,
        ranks: Ranks,
    ) -> None:
        self.schedule, self.local_schedule = schedule, local_schedule
        self.listener, self._ranks = listener, ranks
        self.evaluations = Evaluations(best) if best else None
        self._last_save = time.monotonic()

    def reasons(self, step: int, new: bool, metrics: object, metadata: object) -> Reasons:
        seconds, evaluations = self.schedule.seconds, self.evaluations
        signalled, periodic, late = self.listener.heard, self.schedule.includes(step), self.seconds_left <= 0
        is_new_score, is_evaluation = (
            evaluations.observe(step, metrics, metadata) if evaluations else (False, False)
        )
        scored = is_evaluation if new else is_new_score
        if self.listener.signals or seconds is not None:
            signalled, late, scored = self._ranks.any_of(signalled, late, scored)
        elif evaluations:
            scored = not (new and periodic) and any(self._ranks.any_of(scored))
        return Reasons(signalled, late or periodic, scored)

    @property
    def seconds_left(self) -> float:
        seconds = self.schedule.seconds
        return math.inf if seconds is None else seconds - (time.monotonic() - self._last_save)

    def saved(self, age: float | None) -> None:
        """Count from the newest step's age, or a job that is shorter than `every_seconds` never saves."""
        if age is not None:
            self._last_save = time.monotonic() - age
