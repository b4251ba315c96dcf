"""What checkpoints have cost a job so far, and how much of its work a crash would lose."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .._core.errors import printable
from .._write.pending import SaveReport
from .budget import Budget
from .pace import Pace, Work

_log = logging.getLogger("gpuckpt")


class Costs:
    def __init__(self, budget: Budget | None, *, has_local: bool) -> None:
        self.budget, self._has_local, self._pace = budget, has_local, Pace()
        self._paces = [self._pace, *([budget.pace] if budget else ())]
        self._called, self._cpu = time.monotonic(), 0.0
        self._governed: Work | None = None  # that this call has begun
        self._has_saved = False
        self._counts = {False: 0, True: 0}  # by whether they were local
        self._durable = self._recoverable = -1, self._called  # a step, and when training was there

    def enter(self, *, is_repeat: bool) -> None:
        """At the start of each call of the training loop, which may make several for one step."""
        self._called, self._cpu = time.monotonic(), time.thread_time()
        for pace in self._paces:
            if pace.is_paused or not is_repeat:
                pace.tick()

    def begin(self, *, local: bool) -> Work:
        """This call starts a save. With a local tier, the budget pays for that tier alone."""
        work, self._has_saved = Work(), True
        self._pace.add(work)
        if self.budget and local == self._has_local:
            self.budget.add(work)
            self._governed = work
        return work

    def leave(self) -> None:
        if self._has_saved:
            stall, governed = time.monotonic() - self._called, self._governed
            self._has_saved, self._governed = False, None
            for pace in self._paces:
                pace.stalled(stall)
            if governed:
                governed.stall += stall
        else:
            # Not the clock's time: training would have met a wait for a slower rank anyway.
            seconds = time.thread_time() - self._cpu
            for pace in self._paces:
                pace.idle += seconds

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a wait for saves. It is all lost time, and the step that it falls in tells nothing."""
        if self._pace.is_busy:
            for pace in self._paces:
                pace.pause()
            started = time.monotonic()
            yield
            self._pace.waited(time.monotonic() - started)
        else:
            yield

    def restored(self, step: int, durable: int) -> None:
        for pace in self._paces:
            pace.pause()
        now, self._has_saved = time.monotonic(), False
        self._recoverable, self._durable = (step, now), (durable, now)

    def stats(self) -> dict[str, float]:
        now, lost = time.monotonic(), self._pace.lost
        found = {
            "lost_seconds": lost,
            "overhead": lost and lost / max(lost, self._pace.elapsed + self._pace.unticked),
            "recoverable_step": self._recoverable[0],
            "recoverable_age_seconds": now - self._recoverable[1],
            "durable_step": self._durable[0],
            "durable_age_seconds": now - self._durable[1],
            "saves": self._counts[False],
            "local_saves": self._counts[True],
        }
        return {f"checkpoint/{name}": value for name, value in found.items()}

    def saved(self, step: int, work: Work, report: SaveReport, *, local: bool, resumes: bool = True) -> None:
        """Count and log a save that has committed. Any thread may call this."""
        self._counts[local] += 1
        if resumes:
            self._recoverable = max(self._recoverable, (step, work.began))
        if not local:
            self._durable = step, work.began
        stall, stats = report.stall_seconds or report.total_seconds, self.stats()  # the caller may be waiting
        rate = report.nbytes / max(report.total_seconds, 1e-9)
        _log.info(
            "saved step %d to %s: %s bytes (%s written), stall %.1f ms, %.1f MB/s; "
            "%.2f s lost so far, %.2f%% of training; step %d, of %.1f s ago, is recoverable",
            *(step, printable(report.path), f"{report.nbytes:,}", f"{report.bytes_written:,}"),
            *(1e3 * stall, rate / 1e6, stats["checkpoint/lost_seconds"], 100 * stats["checkpoint/overhead"]),
            *(stats["checkpoint/recoverable_step"], stats["checkpoint/recoverable_age_seconds"]),
            extra={
                "step": step,
                "local": local,
                "nbytes": report.nbytes,
                "bytes_written": report.bytes_written,
                "stall_seconds": stall,
                "bytes_per_second": rate,
                "stats": stats,
            },
        )
