"""What a Saver keeps between saves, in one process: buffers, plans and threads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

import numpy as np

from .._core import budget, native
from .._core.buffers import READ_BYTES, HostPool
from .._core.disk import BLOCK
from .._core.graph import Graph
from .._core.process import Latch, PerProcess
from .._core.source import Int64Array
from .._core.threads import IO_THREADS, Pool, run_all
from .._core.view import HOST, Spec, Views
from .._core.windows import Sink
from .._cuda import driver
from .._cuda.stagers import LEAST_DEVICE_MEMORY, Stagers
from .._format.layout import LayoutOptions
from . import fingerprints, host
from .compress import scratch_bytes
from .plan import Plan, make_plan
from .request import Request
from .reuse import CHECKERS, buffers_to_compare
from .writer import Workers, Writer

STREAM_WINDOW_BYTES = 16 << 20
STREAM_BUFFERS = 5
_MOST_STREAM_BUFFERS = 8  # with a base: a file of the default size, and two to go on with
_MOST_THREADS = 16  # more do not copy faster: the memory bus is full
_PLANS = 8
_LEAST_SHARED_CAP = 64 << 20

_shared_pool = PerProcess(lambda: HostPool(None))


class Resources:
    """Allocates nothing until the first save. Call every method but `close` within `snapshotting`."""

    def __init__(self, host_memory: int | None, device_memory: int | None, threads: int | None) -> None:
        self._host_memory, self._device_memory = host_memory, device_memory
        self._threads = threads or min(_MOST_THREADS, budget.cores())
        self._lock = threading.Lock()
        self.snapshot_thread: int | None = None
        self.identity = object()  # the key of its cached group plans, which must not keep it alive
        self.is_closed = False
        self._pool: HostPool | None = None
        self._copiers, self._writers = Pool("copy", self._threads - 1), Pool("write", IO_THREADS)
        self._preparer = Pool("prepare", 1)
        self._compressors: dict[int, Pool] = {}  # by size
        self._plans: list[tuple[tuple[Sequence[Spec], LayoutOptions, int], Plan]] = []
        self._tables = fingerprints.Tables()
        self._stagers = Stagers(device_memory, self._threads)

    @contextmanager
    def snapshotting(self) -> Iterator[None]:
        with self._lock:
            if self.is_closed:
                raise ValueError("this Saver is closed")
            self.snapshot_thread = threading.get_ident()
            try:
                yield
            finally:
                self.snapshot_thread = None

    @property
    def pool(self) -> HostPool:
        if self._pool is None:
            self._pool = _shared_pool.get() if self._host_memory is None else HostPool(self._host_memory)
            self._pool.join()
        return self._pool

    def window_bytes(self, views: Views, options: LayoutOptions, block: bool) -> int:
        small = block and all(chosen.nbytes <= STREAM_WINDOW_BYTES - BLOCK for chosen in options.chunks)
        size = min(self.pool.buffer_bytes, STREAM_WINDOW_BYTES) if small else self.pool.buffer_bytes
        if views.devices and (cap := self._device_memory or 0) >= LEAST_DEVICE_MEMORY:
            size = min(size, cap // 2 // BLOCK * BLOCK)
        return size

    def plan(self, views: Views, options: LayoutOptions, block: bool) -> Plan:
        wanted = (
            views.specs,
            options._replace(deferrable=views.deferrable),
            self.window_bytes(views, options, block),
        )
        for k, (key, plan) in enumerate(self._plans):
            if key == wanted:
                self._plans.insert(0, self._plans.pop(k))
                return plan
        plan = make_plan(*wanted)
        self._plans = [(wanted, plan), *self._plans[: _PLANS - 1]]
        return plan

    def workers(self, plan: Plan, request: Request) -> Workers:
        """Let the pool grow to what this save needs, within its cap."""
        if plan.windows:
            native.kernels_are_at_hand()  # import them here: a worker's import would slow the training
        buffers, scratch, compressors = len(plan.windows), self._bookkeeping(plan), None
        if request.block:
            to_compare = buffers_to_compare(plan) if request.base else 0
            buffers = min(buffers, max(STREAM_BUFFERS, min(to_compare + 2, _MOST_STREAM_BUFFERS)))
        if request.base and scratch:
            scratch = min(scratch + CHECKERS * READ_BYTES, self.pool.cap() // 2)
        if request.layout.compression:
            # As many compress as fit in a quarter of the cap.
            each = max(1, scratch_bytes(plan.layout))
            count = max(1, min(self._threads, self.pool.cap() // 4 // each))
            compressors = self._compressors.setdefault(count, Pool("compress", count))
            scratch += count * each
        return Workers(
            pool=self.pool,
            buffers=min(buffers, self.pool.allow(buffers, scratch)),
            # A caller that waits has no use for its cores.
            checksummers=self._threads if request.block else max(1, self._threads // 2),
            writers=self._writers,
            compressors=compressors,
            span=driver.nvtx if plan.devices.keys() - {HOST} else nullcontext,
        )

    def _bookkeeping(self, plan: Plan) -> int:
        """What the plan, the manifest and the threads take of a given cap. A tiny cap is all for staging."""
        cap = self._host_memory or 0
        if cap < _LEAST_SHARED_CAP:
            return 0
        return min(cap // 2, (4 << 20) + 1280 * len(plan.tensor_of) + 256 * len(plan.stage_tables.chunks))

    def snapshot(self, writer: Writer, views: Views, request: Request, buffers: int) -> list[Latch]:
        """Return once the caller may go on, with a latch for each GPU whose tensors must not change yet."""
        plan = writer.plan
        if request.base and buffers_to_compare(plan) > buffers and writer.may_reuse():
            with writer.hashing_only():
                self.copy(plan, writer, views, request.block, overlap=False)
            # A second pass could see other bytes than the first, so it is not overlapped either.
            return self.copy(plan, writer, views, request.block, overlap=False)
        return self.copy(plan, writer, views, request.block, overlap=not request.block)

    def copy(self, plan: Plan, sink: Sink, views: Views, block: bool, *, overlap: bool) -> list[Latch]:
        if block:
            sink.start()
        # The host comes first: a drain takes every free buffer, and the caller would wait for the disk.
        if HOST in plan.devices:
            host.snapshot(plan.devices[HOST], views.addresses, sink, self._threads, self._copiers)
        on_gpus = {device: own for device, own in plan.devices.items() if device != HOST}
        return self._stagers.snapshot(on_gpus, views, sink, small=block, overlap=overlap) if on_gpus else []

    def fingerprint(self, views: Views) -> Callable[[], Int64Array]:
        """Hash each box where it lies. The state may then change, and the function gives the hashes."""
        sums = np.zeros(len(views.addresses), np.int64)
        tables, later = self._tables.of(views.specs), []
        for device, table in tables.items():
            if device == HOST:
                fingerprints.add(
                    sums, table, host.fingerprint(table, views.addresses, self._threads, self._copiers)
                )
            else:
                later.append((table, self._stagers.fingerprint(device, table, views)))

        def result() -> Int64Array:
            while later:
                table, read = later.pop()
                fingerprints.add(sums, table, read())
            return sums

        return result

    def warm_up(self, views: Views, request: Request, ranks: int) -> None:
        """In the background, make the plan and the buffers for such a save by one of so many ranks."""
        described = Views(views.specs, devices=views.devices, deferrable=views.deferrable)

        def make_plan_and_buffers() -> None:
            with self.snapshotting():
                plan = self.plan(described, request.layout, False) if ranks == 1 else None
                self._stagers.warm_up(sorted(views.devices))
            # A rank's plan needs the others. It will write its shards, and about its share of the rest.
            own = sum(spec.nbytes if spec.sharding else spec.nbytes // ranks for spec in views.specs)
            self._fill_pool(plan.nbytes if plan else own, sorted(described.devices), plan)

        views = described  # so that no tensor is kept alive
        self._in_background(make_plan_and_buffers)

    def warm_up_like(self, read_graph: Callable[[], Graph], ranks: int) -> None:
        """As `warm_up`, for a state that is known only as an earlier checkpoint of it."""

        def make_buffers() -> None:
            tensors = read_graph().tensors
            on_gpu = any(info.device.startswith("cuda") for info in tensors)
            nbytes = sum(info.nbytes for info in tensors) // ranks
            self._fill_pool(nbytes, driver.devices_in_use() if on_gpu else [], None)

        self._in_background(make_buffers)

    def _in_background(self, work: Callable[[], None]) -> None:
        def run() -> None:
            # Whatever is wrong, the save will meet it again and report it.
            with suppress(Exception):
                work()

        self._preparer.submit(run)

    def _fill_pool(self, nbytes: int, gpus: list[int], plan: Plan | None) -> None:
        with self.snapshotting():
            pool = self.pool
            count = len(plan.windows) if plan else -(-nbytes // pool.buffer_bytes)
            pool.allow(count, self._bookkeeping(plan) if plan else min(pool.cap() // 2, nbytes // 64))
        size = (
            max([window.size for window in plan.windows], default=0)
            if plan
            else min(nbytes, pool.buffer_bytes)
        )
        # A few at a time, and only new ones, so that a save which comes meanwhile is not kept waiting.
        while not self.is_closed and (buffers := pool.grow(count, self._threads)):
            try:
                if gpus:
                    self._stagers.pin_all(buffers, [size] * len(buffers), gpus[0])
                else:
                    run_all(lambda buffer: buffer.touch(size), buffers, self._threads)
            finally:
                pool.release(buffers)
        native.kernels()

    def close(self) -> None:
        """Refuse more saves."""
        with self._lock:
            self.is_closed = True

    def free(self) -> None:
        """Call it after every save has ended."""
        self._preparer.close()
        try:
            self._stagers.close()
        finally:
            for pool in (self._copiers, *self._compressors.values(), self._writers):
                pool.close()
            self._plans, self._tables = [], fingerprints.Tables()
            own_pool, self._pool = self._pool, None
            if own_pool is not None:
                own_pool.leave()
