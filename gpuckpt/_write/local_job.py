"""The jobs of a local tier: the local save, and the run directory's save that may follow it."""

import threading
from collections.abc import Callable
from dataclasses import replace
from weakref import WeakKeyDictionary

from .._core.errors import StorageError
from .._core.view import Views
from .._state.walk import Capture
from .coordinator import Coordinator
from .job import SaveJob, State
from .pending import PendingSave
from .plan import Plan
from .relay import Relay, RelayPool, RelaySink
from .request import Request
from .resources import Resources

_uncompressed_plans: WeakKeyDictionary[Plan, Plan] = WeakKeyDictionary()


def _uncompressed(plan: Plan) -> Plan:
    """The same windows, so that one snapshot serves both saves."""
    if plan not in _uncompressed_plans:
        places = plan.layout.places
        places = replace(places, arrays=[array._replace(compression=None) for array in places.arrays])
        _uncompressed_plans[plan] = replace(plan, layout=replace(plan.layout, places=places))
    return _uncompressed_plans[plan]


class RelayedJob(SaveJob):
    """A save whose bytes come from a `LocalJob`. Only its own thread touches its storage, which may hang.

    So `request` only says how the save is laid out, until `resolve` has given the real one.
    """

    def __init__(
        self,
        request: Request,
        captured: Capture,
        resources: Resources,
        coordinator: Coordinator,
        pending: PendingSave,
        resolve: Callable[[], Request],
    ) -> None:
        super().__init__(
            request, captured._replace(views=Views(captured.views.specs)), resources, coordinator, pending
        )
        self._resolve = resolve
        self._relay: Relay | None = None
        self._withdrawn_for: BaseException | None = None

    def launch(self, plan: Plan) -> Relay:
        """Call it within the local save's snapshot."""
        relay, self._plan = Relay(self._resources.pool), plan
        workers = self._resources.workers(plan, self._request)
        self._workers = replace(workers, pool=relay, buffers=max(1, len(plan.windows)))
        self._queue_up(self._resources)
        self._relay = relay
        try:
            threading.Thread(target=self._run, name="gpuckpt-commit", daemon=False).start()
        except RuntimeError:
            self._relay = None
            raise
        return relay

    def withdraw(self, error: BaseException) -> None:
        """The caller raises this error, so it is not reported again."""
        self._withdrawn_for = error
        if self._relay is not None:
            self._relay.error = self._relay.error or error

    def go_on_alone(self) -> None:
        """The local save has ended."""
        if self._relay is None:
            self._end(self._withdrawn_for)
        else:
            self._relay.close()

    def _snapshot(self) -> None:
        self._state = State.SNAPSHOTTING
        captured, self._captured = self._captured, None
        assert captured is not None and self._relay is not None
        self._request = self._resolve()
        self._begin(captured)
        self._relay.feed(self._new_writer(self._plan, self._workers))

    def _end(self, error: BaseException | None) -> None:
        if self._relay is not None:
            self._relay.abandon()
        self._interruption, self._withdrawn_for = self._withdrawn_for, None
        super()._end(error)


class LocalJob(SaveJob):
    """A save that is never compressed, and that does not queue behind its Saver's other saves.

    `admit` is given the plan, and raises a `StorageError` if there is no room for it.
    """

    def __init__(
        self,
        request: Request,
        captured: Capture,
        resources: Resources,
        coordinator: Coordinator,
        pending: PendingSave,
        owner: object,
        admit: Callable[[Plan], None],
        follower: RelayedJob | None,
        *,
        in_memory: bool,
    ) -> None:
        super().__init__(request, captured, resources, coordinator, pending)
        self._owner, self._admit, self._follower = owner, admit, follower
        self._in_memory = in_memory

    def _queue_up(self, owner: object) -> None:
        super()._queue_up(self._owner)

    def _copy(self, plan: Plan, views: Views) -> None:
        resources, follower = self._resources, self._follower
        self._request = replace(self._request, layout=self._request.layout._replace(compression=None))
        workers = resources.workers(plan, self._request)
        if self._in_memory:  # its writers wait for no disk, and many would crowd the training off the cores
            workers = replace(workers, native_writers=workers.checksummers)
        relay = follower.launch(plan) if follower else None
        resources.pool.make_room(len(plan.windows))
        writer = self._new_writer(
            _uncompressed(plan), replace(workers, pool=RelayPool(relay)) if relay else workers
        )
        try:
            self._admit(plan)
        except StorageError as error:
            writer.fail(error)  # not raised yet: other ranks may still need this one for the plan
        if relay or not writer.failed:
            sink = RelaySink(writer, relay, lambda: self._interruption is not None) if relay else writer
            self._pending._fences = resources.copy(plan, sink, views, False, overlap=True)

    def _end(self, error: BaseException | None) -> None:
        follower, self._follower = self._follower, None
        raised = self._interruption or (error if self._state in (State.NEW, State.SNAPSHOTTING) else None)
        if follower and raised is not None:
            follower.withdraw(raised)
        try:
            super()._end(error)
        finally:
            if follower:
                follower.go_on_alone()
