"""One save, from the call to the commit.

The caller only walks the state and waits. Each save has a thread of its own for the rest, so that Ctrl-C
loses no buffer or lock, and a signal handler that saves simply queues behind the save that it interrupted.
"""

import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from enum import Enum, auto

from .._core.errors import CheckpointError, printable
from .._core.process import EXIT, Latch, after_fork, spawn
from .._core.progress import Activity, Meter, reporter
from .._core.threads import take
from .._core.view import Views
from .._state.asset import private_files
from .._state.walk import Capture
from .._store import restrict
from .coordinator import Coordinator, Written
from .pending import PendingSave, watch
from .plan import Plan
from .request import Request
from .resources import Resources
from .writer import Workers, Writer

# CUDA's handle for "this thread's stream", which means nothing on another thread.
_PER_THREAD_STREAM = 2
_MOST_WAITING = 32
_jobs: list["SaveJob"] = []  # those that are running, the oldest first
after_fork(_jobs.clear)


class State(Enum):
    NEW = auto()
    SNAPSHOTTING = auto()  # the caller waits
    WRITING = auto()
    COMMITTING = auto()
    DURABLE = auto()


class SaveJob:
    """Takes a save through its states; `_run` shows the order.

    `fill` takes the place of the snapshot, for a save whose bytes do not come from tensors in memory.
    """

    def __init__(
        self,
        request: Request,
        captured: Capture,
        resources: Resources,
        coordinator: Coordinator,
        pending: PendingSave,
        fill: Callable[[Writer], None] | None = None,
    ) -> None:
        self._request, self._resources, self._coordinator = request, resources, coordinator
        self._captured: Capture | None = captured._replace(tensors=[], optimizers=())
        self._pending, self._fill, self._state = pending, fill, State.NEW
        # A one-shot token, popped atomically by the save's thread, or by a caller that was interrupted first.
        self._unclaimed = [True]
        self._interruption: BaseException | None = None
        self._caller_may_leave, self._caller_left = Latch(), Latch()
        self._bar = ExitStack()
        self._writer: Writer | None = None

    def start(self) -> PendingSave:
        """The caller's part. It raises what goes wrong before the caller may leave."""
        pending, block = self._pending, self._request.block or EXIT.has_passed
        pending._awaited = True
        try:
            uses = self._captured.views.devices.values() if self._captured else ()
            if any(_PER_THREAD_STREAM in use.streams for use in uses):
                self._snapshot()
            spawn(self._run, "gpuckpt-snapshot")
            (pending._ended if block else self._caller_may_leave).wait()
        except BaseException as error:
            self._interruption = error
            self._coordinator.cancel()
            self._caller_left.set()
            if take(self._unclaimed):
                self._end(error)
            pending._awaited = False
            pending._ended.wait()
            raise
        pending._mark_return()
        if pending._error is not None and (block or self._state is State.SNAPSHOTTING):
            raise pending._take_error()
        pending._awaited = False
        self._caller_left.set()
        return pending

    def _run(self) -> None:
        if not take(self._unclaimed):
            return
        _jobs.append(self)
        try:
            self._coordinator.watch(self._activity)
            if self._state is State.NEW:
                self._snapshot()
            self._let_the_caller_go()
            self._write()
            self._commit()
        except BaseException as error:
            self._end(error)
        else:
            self._end(None)
        finally:
            _jobs.remove(self)

    def _activity(self) -> Activity:
        """A save may wait for earlier ones, so it moves on for as long as any of them does."""
        running = _jobs.copy()
        own = [job._own_activity() for job in running[: running.index(self) + 1 if self in running else 0]]
        return Activity([activity.mark for activity in own], own[0].waits_for if own else "")

    def _own_activity(self) -> Activity:
        writer, mark = self._writer, (self._state, self._coordinator.waits)
        if writer is None or self._state is State.COMMITTING:
            return Activity(mark, f"its storage, at {printable(self._pending._path)}")
        activity = writer.activity()
        return activity._replace(mark=(mark, activity.mark))

    def _snapshot(self) -> None:
        """Begin the transaction, plan, and copy the tensors into staging. The state may then change."""
        self._state = State.SNAPSHOTTING
        captured, self._captured = self._captured, None
        assert captured is not None
        with self._resources.snapshotting():
            self._queue_up(self._resources)
            views = self._begin(captured)
            self._copy(self._resources.plan(views, self._share.layout, self._request.block), views)

    def _queue_up(self, owner: object) -> None:
        self._earlier = watch(self._pending, owner)
        # Each save that waits for its turn holds a thread and a descriptor.
        for earlier in self._earlier[:-_MOST_WAITING]:
            earlier.wait()

    def _begin(self, captured: Capture) -> Views:
        """Return what this process is to write."""
        request = self._request
        self._progress = self._bar.enter_context(reporter(request.progress, f"saving {request.store.path}"))
        self._output = self._coordinator.begin(request)
        restrict(self._output, private_files(captured.graph))
        self._share = share = self._coordinator.share(captured, self._resources)
        # The share lasts until the commit, and must not keep the tensors alive for so long.
        views, share.views = share.views, Views(share.views.specs)
        return views

    def _new_writer(self, plan: Plan, workers: Workers) -> Writer:
        self._meter = Meter(self._progress, plan.nbytes)
        self._writer = Writer(
            plan, self._share, self._request, self._output, workers, self._meter, self._coordinator.stopped
        )
        return self._writer

    def _copy(self, plan: Plan, views: Views) -> None:
        workers = self._resources.workers(plan, self._request)
        writer = self._new_writer(plan, workers)
        if self._fill is not None:
            self._fill(writer)
        else:
            self._pending._fences = self._resources.snapshot(writer, views, self._request, workers.buffers)

    def _let_the_caller_go(self) -> None:
        self._state = State.WRITING
        self._caller_may_leave.set()
        if (thread := threading.current_thread()).name == "gpuckpt-snapshot":
            thread.name = "gpuckpt-commit"
            # Otherwise the caller would wait out a switch interval for the GIL.
            self._caller_left.wait(0 if self._request.block else 0.05)

    def _write(self) -> None:
        writer = self._writer
        assert writer is not None
        writer.start()
        self._coordinator.describe(writer.plan.layout)
        small_files = self._share.documents(writer.plan).contents | self._share.files
        self._small_bytes = sum(map(len, small_files.values()))
        if not writer.failed:
            self._output.put_all(small_files)
        writer.wait()
        if writer.error is not None:
            raise writer.error

    def _commit(self) -> None:
        self._state, writer = State.COMMITTING, self._writer
        assert writer is not None
        # Writes overlap freely, but of two saves to one path the later must win.
        for earlier in self._earlier:
            earlier.wait()
        if self._coordinator.stopped():  # then windows were left out, with no error of the writer's own
            raise CheckpointError("the save was interrupted")
        self._meter.finish()  # now, so that a callback that raises cannot make a committed save look failed
        records, paths = writer.records(), self._share.documents(writer.plan).paths
        totals = self._coordinator.commit(Written(writer.plan.layout, paths, records, writer.nans.result()))
        written = totals.bytes_written + self._small_bytes + writer.bytes_written(records)
        self._pending._mark_durable(totals.tensors, totals.nbytes, written)
        self._state = State.DURABLE

    def _end(self, error: BaseException | None) -> None:
        writer, interrupted = self._writer, self._interruption is not None
        failure = None if self._state is State.DURABLE else self._interruption or error
        error = self._coordinator.end(failure, writer.stop if writer else lambda: None)
        with suppress(Exception):  # a closed terminal does not fail a save
            self._bar.close()
        # A failure that is kept, or one in a cycle, must not keep a whole state in memory.
        self._writer = self._captured = self._interruption = None
        if error is not None and not interrupted:
            traceback.clear_frames(error.__traceback__)
        self._pending._end(None if interrupted else error)  # the caller is raising its own
        self._caller_may_leave.set()
