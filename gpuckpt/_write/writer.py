"""The background half of one save: filled windows are checksummed and written, and their buffers given back.

On a file system, native threads do all of that, and Python only collects the buffers a few times. A bucket,
compression and a base need Python for each file, so there the native threads only checksum.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np

from .._core import native
from .._core.buffers import Buffers, HostBuffer
from .._core.errors import CheckpointError, listing, printable
from .._core.progress import Activity, Meter
from .._core.threads import IO_THREADS, Pool
from .._core.workers import jobs
from .._format.manifest import FileRecord
from .._store.batch import error_of
from .._store.contract import Output
from .._store.output import LocalOutput
from .documents import Share
from .nans import NaNFinder, nan_error
from .pieces import PieceWriter
from .plan import Plan
from .quota import BufferQuota
from .request import Request
from .stages import Stages

# How often buffers go back to the pool, for the next save, when this one needs none of them again.
_COLLECTIONS = 4


@dataclass(frozen=True)
class Workers:
    """What a writer may use of its Saver's."""

    pool: Buffers
    buffers: int  # the most that it may have at a time
    checksummers: int  # few, to leave cores to the training
    writers: Pool  # for Python's writes
    compressors: Pool | None
    span: Callable[[str], AbstractContextManager[object]]  # names a range for the profiler
    native_writers: int = IO_THREADS


class Writer:
    """The `Sink` of one save. Nothing runs until `start`, so that the snapshot has the cores and the GIL."""

    def __init__(
        self,
        plan: Plan,
        share: Share,
        request: Request,
        output: Output,
        workers: Workers,
        meter: Meter,
        cancelled: Callable[[], bool],
    ) -> None:
        self.plan, self._share, self._request, self._output = plan, share, request, output
        self._workers, self._meter, self._cancelled = workers, meter, cancelled
        self.error: BaseException | None = None
        self.nans = NaNFinder(plan.devices, plan.tensor_of, share.views.specs)
        self._quota = BufferQuota(workers.pool, workers.buffers, self.start, self._write_held)
        self.release = self._quota.release
        self._stages = Stages(plan.stage_tables, wants_crcs=workers.compressors is None)
        self._collector = Pool("collect", 1)
        self._lock = threading.Lock()
        self._buffers: dict[int, HostBuffer] = {}  # by window
        self._waiting: list[range] | None = []  # delivered before the start
        self._running = self._hashing_only = False
        self._pieces: PieceWriter | None = None
        self._written = 0

    @property
    def failed(self) -> bool:
        return self.error is not None or self._cancelled()

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self._stages.stop()

    def fail_torn(self, boxes: Sequence[int]) -> None:
        self.fail(self.torn_error(boxes))

    def torn_error(self, boxes: Sequence[int]) -> CheckpointError:
        keys = self._share.keys(set(self.plan.tensor_of[list(boxes)].tolist()))
        return CheckpointError(
            printable(f"{self._request.store.path} was not saved, because these tensors changed while ")
            + "overlap=True was still copying them. Call the save's fence() before anything but an "
            + f"optimizer's step writes to them, or save without overlap:{listing(keys)}"
        )

    def acquire(self, most: int, *, block: bool = True) -> list[HostBuffer]:
        # A save to the base comes first, since it may need every buffer.
        for ended in self._request.base.pending if self._request.base else ():
            if not ended.wait(None if block else 0):
                return []
        return self._quota.acquire(most, block=block)

    def assign(self, first: int, buffers: Sequence[HostBuffer]) -> None:
        self._buffers.update(enumerate(buffers, first))
        self._stages.buffers[first : first + len(buffers)] = [buffer.address for buffer in buffers]

    def add_producer(self) -> None:
        self._quota.count_producers(1)

    def remove_producer(self) -> None:
        self._quota.count_producers(-1)

    def deliver(self, windows: range) -> None:
        with self._lock:
            if self._waiting is not None:
                return self._waiting.append(windows)
        if self._running:
            self._stages.submit(windows)
            self._collector.submit(self._collect)
        else:
            self.release(list(map(self._buffers.pop, windows)))

    def start_relaying(self) -> int:
        """Start, and let every window pass through the stages, even if this save has failed or will."""
        self._stages.words[jobs.RELAYED] = 1
        return self.start()

    def start(self) -> int:
        with self._lock:
            waiting, self._waiting = self._waiting, None
            if (
                waiting is not None
                and self.plan.windows
                and (self._stages.words[jobs.RELAYED] or not self.failed)
            ):
                try:
                    self._run()
                except BaseException as error:
                    self.fail(error)
        for windows in waiting or ():
            self.deliver(windows)
        return self._stages.address if self._running else 0

    def _run(self) -> None:
        base, workers = self._request.base, self._workers
        if base or workers.compressors or not isinstance(self._output, LocalOutput) or not native.hasher():
            self._pieces = PieceWriter(
                self, self._stages, self._quota, self._output, base, workers.writers, workers.compressors
            )
        try:
            self._stages.run(workers.checksummers, 0 if self._pieces else workers.native_writers)
        except CheckpointError:
            self._stages.close()
            raise
        self._running = True
        if self._pieces is None:
            self._collector.submit(self._open_files)

    def data_files(self) -> list[str]:
        return self._share.documents(self.plan).data_files

    def _open_files(self) -> None:
        """Not on the thread that starts the save, since a rank may first have to hear where to write."""
        assert isinstance(self._output, LocalOutput)
        try:
            self._output.hand_over(self.data_files(), self._stages)
        except BaseException as error:
            self.fail(error)
        self._stages.open()

    def _collect(self) -> None:
        """Take the finished windows, until none is under way."""
        count, request = len(self.plan.windows), self._request
        each = self._pieces or request.progress or request.reject_nan or self._workers.buffers < count
        with self._workers.span("gpuckpt.write"):
            while finished := self._stages.take_finished(1 if each else -(-count // _COLLECTIONS)):
                buffers = list(map(self._buffers.pop, finished))
                try:
                    self._inspect(finished, buffers)
                    if self._pieces is None and not self.failed:
                        self.advance(sum([self.plan.windows[k].nbytes for k in finished]))
                except BaseException as error:
                    self.fail(error)
                if self._pieces is None or self._hashing_only or self.failed:
                    self.release(buffers)
                else:
                    for window, buffer in zip(finished, buffers, strict=True):
                        self._pieces.take(self.plan.windows[window], buffer)

    def _inspect(self, finished: list[int], buffers: list[HostBuffer]) -> None:
        stages = self._stages
        if failure := stages.write_failure():
            assert isinstance(self._output, LocalOutput)
            file, code = failure
            name = self.data_files()[file]
            raise self._output.write_error(name, error_of(code, name))
        if self.failed:
            return stages.stop()
        for k in np.flatnonzero(stages.window_nans[finished]).tolist():
            self.nans.attribute(self.plan.windows[finished[k]], buffers[k].bytes, stages.chunk_nans)
        if self._request.reject_nan and self.nans.found:
            stages.stop_writing()  # the rest is still scanned, so that the error has every key
        if not native.hasher():
            for number, buffer in zip(finished, buffers, strict=True):
                stages.hash_in_python(self.plan.windows[number], buffer.bytes)

    @property
    def is_wanted(self) -> bool:
        return not (self.failed or (self._request.reject_nan and self.nans.found))

    def activity(self) -> Activity:
        filled, finished = self._stages.counts()
        waits_for = f"its storage to take what it writes to {printable(self._request.store.path)}"
        if self._pieces is None and filled == finished < len(self.plan.windows):
            waits_for = "its tensors to be copied"
        return Activity(
            (filled, finished, int(self._stages.words[jobs.WRITE_CALLS]), self._written), waits_for
        )

    def advance(self, nbytes: int) -> None:
        self._written += nbytes
        self._meter.advance(nbytes)

    def _write_held(self) -> None:
        assert self._pieces is not None
        self._pieces.write_held()

    def may_reuse(self) -> bool:
        self.release(self.acquire(1))  # for the saves to the base
        return bool(self.start()) and self._pieces is not None and self._pieces.may_reuse()

    @contextmanager
    def hashing_only(self) -> Iterator[None]:
        """For files too large to hold in staging: a snapshot in this block only finds the unchanged ones."""
        assert self._pieces is not None
        self._hashing_only = True
        yield
        self._quota.wait()
        self._hashing_only = False
        self._pieces.compare_all()

    def wait(self) -> None:
        """Until nothing more will be written. Call it once the snapshot has returned; it may be repeated."""
        self.start()
        self._quota.wait()
        self._collector.close()
        if self._running:
            self._running = False
            self._stages.close()
        if self._request.reject_nan and self.nans.found:
            self.fail(nan_error(self._request.store.path, self._share.keys(self.nans.found)))

    def stop(self) -> None:
        """Give the save up. Afterwards nothing of it is running, and nothing leads back to this object."""
        self.fail(CheckpointError("the save was abandoned"))
        self.wait()
        self.error = CheckpointError()  # the first has a traceback that leads back here

    def records(self) -> list[FileRecord]:
        """Of the layout's files, in its order."""
        return self._pieces.index.records() if self._pieces else self._stages.records()

    def bytes_written(self, records: list[FileRecord]) -> int:
        reused = self._pieces.index.reused.values() if self._pieces else ()
        return sum([record.size for record in records]) - sum([record.size for record in reused])
