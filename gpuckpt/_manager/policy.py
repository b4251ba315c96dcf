"""The manager's arguments, parsed: when a save is due, and which steps are kept."""

import math
import operator
import time
import weakref
from bisect import bisect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import Any, NamedTuple, Self

from .._write.options import parse_count

Metrics = Mapping[str, float]
_SPACED_SECONDS = 10  # calls this far apart are taken for epochs, not for training steps


def parse_step(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        number = None
    if number is None or isinstance(step, bool):
        raise TypeError(f"step takes an int, not {type(step).__name__}")
    if number < 0:
        raise ValueError(f"step={number} must be at least 0")
    return number


def parse_metrics(metrics: object) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics takes a dict of names and numbers, not {type(metrics).__name__}")
    parsed = {}
    for name, value in metrics.items():
        if not isinstance(name, str):
            raise TypeError(f"metrics: a name must be a str, not {type(name).__name__}")
        try:
            # Not `float`, which would read text, and warns of a loss that still has its gradient.
            number = value.item() if hasattr(value, "item") else value
        except (ValueError, RuntimeError):
            number = None
        if not isinstance(number, Real):
            raise TypeError(f"metrics: {name!r} must be one real number, not this {type(value).__name__}")
        parsed[name] = float(number)
    return parsed


def _count(name: str, count: object) -> int | None:
    return None if count is None else parse_count(name, count)


@dataclass(frozen=True)
class Schedule:
    every: int | None
    seconds: float | None

    @classmethod
    def parse(cls, every: object, seconds: object, *, default: int | None = 1) -> Self:
        if seconds is None:
            return cls(_count("every", every) or default, None)
        if isinstance(seconds, timedelta):
            seconds = seconds.total_seconds()
        if isinstance(seconds, bool) or not isinstance(seconds, Real):
            raise TypeError(f"every_seconds takes a number or a timedelta, not {type(seconds).__name__}")
        if not float(seconds) > 0:
            raise ValueError(f"every_seconds={seconds!r} must be more than 0")
        return cls(_count("every", every), float(seconds))

    def includes(self, step: int) -> bool:
        return self.every is not None and step % self.every == 0

    def steps_left(self, step: int) -> float:
        return math.inf if self.every is None else -step % self.every


def parse_local_schedule(overhead: float | None, local: object, local_every: object) -> Schedule:
    if local is None and local_every is not None:
        raise ValueError("local_every needs local=, the folder to save to, such as '/dev/shm/run'")
    return Schedule(_count("local_every", local_every) or (None if local is None or overhead else 1), None)


def parse_schedules(
    every: object, seconds: object, overhead: float | None, local: object, local_every: object
) -> tuple[Schedule, Schedule]:
    """Those of the run directory, and of the local tier."""
    if local is not None and (overhead or local_every is not None) and every is None and seconds is None:
        raise ValueError(
            "with local=, say how often the run directory is saved too, by every= or every_seconds="
        )
    return Schedule.parse(every, seconds, default=None if overhead else 1), parse_local_schedule(
        overhead, local, local_every
    )


class Best(NamedTuple):
    metric: str
    mode: str
    most: int

    @classmethod
    def parse(cls, rule: object) -> Self:
        form = "keep_best takes a metric, 'min' or 'max', and a count, such as ('loss', 'min', 2)"
        if not isinstance(rule, tuple | list) or len(rule) != 3 or not isinstance(rule[0], str):
            raise TypeError(f"{form}; not {rule!r}")
        if (mode := rule[1].strip().lower() if isinstance(rule[1], str) else "") not in ("min", "max"):
            raise ValueError(f"{form}; not {rule[1]!r}")
        return cls(rule[0], mode, parse_count("keep_best's count", rule[2]))

    def rank(self, metrics: Mapping[int, Metrics | None]) -> list[int]:
        """The best first, and of equals the earlier. A step with no such metric, or NaN, has no rank."""
        scores = {step: (values or {}).get(self.metric, math.nan) for step, values in metrics.items()}
        ranked = [step for step, score in scores.items() if not math.isnan(score)]
        sign = 1 if self.mode == "min" else -1
        return sorted(ranked, key=lambda step: (sign * scores[step], step))

    def is_worse(self, new: Metrics, old: Metrics) -> bool:
        """Whether `old` has a score, and `new` has a worse one or NaN."""
        return self.metric in new and self.rank({0: new, 1: old})[:1] == [1]

    def score(self, *sources: object) -> float | None:
        """The metric, from the first of these dicts that has a number of that name."""
        for source in sources:
            if isinstance(source, Mapping) and self.metric in source:
                with suppress(TypeError):
                    return parse_metrics({self.metric: source[self.metric]})[self.metric]
        return None


class Evaluations:
    """Tells an evaluation's score, which makes a save due, from other values of the `keep_best` metric.

    A loop may pass its last evaluation's score again at every call, or a new training loss at every call,
    or call only when it has evaluated. In the last case, steps or time have passed between the calls.
    """

    def __init__(self, best: Best) -> None:
        self._best = best
        self._score: float | None = None  # as the last call gave it
        self._tensor: weakref.ref[Any] | None = None  # that the last call gave it in
        self._leaders: list[float] = []  # the best scores so far, signed so that less is better
        self.start_at(0, scored=True)  # the first call may be the first of many with a new score

    def start_at(self, step: int, *, scored: bool) -> None:
        """Training goes on from this step, which was saved with a score or without."""
        self._step, self._time, self._was_new = step, time.monotonic(), scored
        self._leaders.clear()

    def observe(self, step: int, metrics: object, metadata: object) -> tuple[bool, bool]:
        """At each call of `save`: whether it gives a new score, and whether that is an evaluation's."""
        name, was_new, last = self._best.metric, self._was_new, self._tensor and self._tensor()
        spaced = step > self._step + 1 or time.monotonic() > self._time + _SPACED_SECONDS
        self._step, self._time = step, time.monotonic()
        given = next((it[name] for it in (metrics, metadata) if isinstance(it, Mapping) and name in it), None)
        self._tensor = (
            weakref.ref(given) if hasattr(given, "item") and type(given).__weakrefoffset__ else None
        )
        if was_new and not spaced and self._tensor and given is not last:
            self._score = None  # reading a training loss at every call would wait for the GPU each time
            return True, False
        before, score = self._score, self._best.score(metrics, metadata)
        self._score, self._was_new = score, False
        if score is None or math.isnan(score) or score == before:
            return False, False
        self._was_new = True
        return True, (spaced and self._leads(score)) or not was_new

    def _leads(self, score: float) -> bool:
        """Whether `keep_best` would keep it, among those that were asked about."""
        signed, most = score if self._best.mode == "min" else -score, self._best.most
        place = bisect(self._leaders, signed)
        self._leaders.insert(place, signed)
        del self._leaders[most:]
        return place < most


@dataclass(frozen=True)
class Retention:
    last: int | None
    every: int | None
    best: Best | None

    @classmethod
    def parse(cls, keep: object, every: object, best: object) -> Self:
        rule = None if best is None else Best.parse(best)
        return cls(_count("keep", keep), _count("keep_every", every), rule)

    def may_keep(self, step: int, metrics: Metrics) -> bool:
        """Whether a step may stay for another reason than being one of the last."""
        is_ranked = self.best is not None and self.best.metric in metrics
        return self.keeps_all or is_ranked or (self.every is not None and step % self.every == 0)

    @property
    def keeps_all(self) -> bool:
        return not (self.last or self.every or self.best)
