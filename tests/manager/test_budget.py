"""`overhead=` and `stats`, on a clock that only the test's loop moves."""

import json
import logging
from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointManager
from tests.disk import held_back
from tests.manager.runs import hanging, state_at, steps_in, until


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, thread_time=float)
    clock.monotonic = lambda: clock.now
    for module in ("pace", "budget", "costs", "due"):
        monkeypatch.setattr(f"gpuckpt._manager.{module}.time", clock)
    return clock


class Loop:
    """Steps of a second. A save takes `stall` in the call, and adds `drag` to the `beside` next steps."""

    def __init__(self, clock, manager, stall, drag=0.0, beside=1):
        self.clock, self.manager, self.stall, self.drag, self.beside = clock, manager, stall, drag, beside
        self.step, self.saved, self.spent = 0, [], 0.0

    def state_dict(self):
        self.clock.now += self.stall
        self.saved.append(self.step)
        return state_at(self.step)

    def load_state_dict(self, _):
        raise AssertionError

    def one(self, seconds):
        self.clock.now += seconds
        self.step, count = self.step + 1, len(self.saved)
        self.manager.save(self.step, self)
        return len(self.saved) > count and self.step > 1  # the first call only prepares the buffers

    def run(self, steps, pace=lambda step: 1.0):
        end = self.step + steps
        while self.step < end or self.spent:
            with held_back():
                has_saved, self.spent = self.one(pace(self.step) - self.spent), 0.0
                if has_saved:
                    for _ in range(self.beside - 1):
                        self.check_none_is_scheduled()
                        assert not self.one(pace(self.step) + self.drag)
                    self.spent = 0.5  # of the step in which it ends
                    self.clock.now += self.drag + self.spent
            self.manager._timeline.wait()  # not `wait`, whose time would count as lost
        return self

    def check_none_is_scheduled(self):
        assert not self.manager._saving._due.schedule.includes(self.step + 1), "that save would have to wait"

    def share(self, after=0):
        saves = [step for step in self.saved if step > after]
        lost = (len(saves) - 1) * (self.stall + self.drag * self.beside)
        return lost / (lost + saves[-1] - saves[0])


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize(("stall", "drag", "beside"), [(0.5, 0, 1), (0.02, 0.4, 3)], ids=["stall", "drag"])
def test_saves_cost_the_budget_whether_in_the_call_or_beside_it(tmp_path, clock, local, stall, drag, beside):
    options = {"local": tmp_path / "local", "every": 10**6} if local else {"keep": 1}
    with CheckpointManager(tmp_path / "run", overhead=0.02, **options) as manager:
        loop = Loop(clock, manager, stall, drag, beside).run(600)
        assert 0.018 < loop.share(after=1) <= 0.02
        lost = (len(loop.saved) - 1) * (stall + drag * beside)
        assert manager.stats["checkpoint/lost_seconds"] == pytest.approx(lost)
        assert manager.stats["checkpoint/overhead"] == pytest.approx(lost / clock.now, rel=0.01)
    assert steps_in(tmp_path / ("local" if local else "run")) == loop.saved[-1:]
    assert not (local and manager.steps())


def test_noise_and_evaluations_do_not_upset_the_budget(tmp_path, clock):
    noise = np.random.default_rng(0).normal(1, 0.05, 2000)
    with CheckpointManager(tmp_path, overhead=0.02, keep=1) as manager:
        loop = Loop(clock, manager, 0.1, 0.3, 3).run(1500, lambda step: noise[step] + 30 * (step % 97 == 0))
    assert 0.012 < len(loop.saved) / clock.now < 0.022  # each costs a second


def test_the_budget_follows_a_cost_that_changes(tmp_path, clock):
    with CheckpointManager(tmp_path, overhead=0.1, keep=1) as manager:
        loop = Loop(clock, manager, 0.5).run(50)
        loop.stall = 2
        assert loop.run(400).share(after=300) == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize(("call", "left"), [(0.04, 0.06), (0.2, 0.025)])
def test_the_calls_that_save_nothing_count_too(tmp_path, clock, call, left):
    clock.thread_time = partial(next, count(step=call))
    with CheckpointManager(tmp_path, overhead=0.1, keep=1) as manager:
        assert Loop(clock, manager, 0.5).run(200).share(after=50) == pytest.approx(left, rel=0.15)
        assert manager.stats["checkpoint/overhead"] == pytest.approx(call + left, rel=0.15)


def test_the_budget_follows_steps_that_slow_down(tmp_path, clock):
    with CheckpointManager(tmp_path, overhead=0.1, keep=1) as manager:
        loop = Loop(clock, manager, 0.5)
        for _ in range(100):
            loop.one(0.001)
            manager._timeline.wait()
        assert loop.run(20).saved[-1] > 100
        assert loop.run(300).share(after=320) == pytest.approx(0.1, rel=0.1)


@pytest.mark.parametrize("local", [False, True])
def test_the_step_that_was_restored_can_be_saved_at_once(tmp_path, clock, local):
    options = {"local": tmp_path / "local", "every": 10} if local else {}
    with CheckpointManager(tmp_path / "run", **options) as manager:
        manager.save(3, state_at(3))
    with CheckpointManager(tmp_path / "run", **options) as manager:
        manager.restore_latest(state_at(0))
        manager.save(3, Loop(clock, manager, 0.5), force=True)
    assert manager.steps() == [3] and manager.stats["checkpoint/overhead"] == 1


def test_a_budget_saves_only_at_a_steps_first_call(tmp_path, clock):
    with CheckpointManager(tmp_path, overhead=0.9) as manager:
        saved = []
        for call in range(90):
            clock.now += 1
            if pending := manager.save(call // 3, state_at(call)):
                pending.wait()
                manager._timeline.wait()
                saved.append(call % 3)
    assert len(saved) > 5 and set(saved) == {0}


def test_a_budget_never_waits_for_the_save_before(tmp_path, clock):
    with CheckpointManager(tmp_path, overhead=0.9) as manager:
        loop = Loop(clock, manager, 0.001)
        with held_back():
            assert sum(loop.one(1) for _ in range(100)) == 1
        manager.wait()
        assert any(loop.one(1) for _ in range(100))


def test_a_budget_does_not_wait_for_the_buffers_of_a_slow_run_directory(tmp_path, clock):
    state, run = {"w": np.zeros(12_000)}, tmp_path / "run"
    with (
        gpuckpt.Saver(host_memory=1 << 17) as saver,
        CheckpointManager(run, every=100, overhead=0.9, local=tmp_path / "local", saver=saver) as manager,
        hanging(run),
    ):
        manager.save(0, state)
        until(lambda: manager.stats["checkpoint/local_saves"])
        for step in range(1, 50):
            clock.now += 1
            manager.save(step, state)
        assert manager.stats["checkpoint/local_saves"] == 1


def test_a_budget_leaves_the_way_clear_for_the_schedule(tmp_path, clock):
    with CheckpointManager(tmp_path, overhead=0.9, every=10, keep=1) as manager:
        saved = Loop(clock, manager, 0.01, beside=3).run(100).saved
    assert set(range(10, 101, 10)) < set(saved[1:])


def test_stats_are_plain_numbers_and_are_in_each_log_record(tmp_path, clock, caplog):
    caplog.set_level(logging.INFO, "gpuckpt")
    with CheckpointManager(tmp_path / "run", every=4, local=tmp_path / "local", local_every=3) as manager:
        assert manager.stats["checkpoint/recoverable_step"] == -1
        Loop(clock, manager, 0.5).run(7)
        stats = json.loads(json.dumps(manager.stats, allow_nan=False))
    assert {key.removeprefix("checkpoint/"): value for key, value in stats.items()} == {
        "lost_seconds": 1.5,
        "overhead": pytest.approx(1.5 / 8),
        "recoverable_step": 6,
        "recoverable_age_seconds": 1.5,
        "durable_step": 4,
        "durable_age_seconds": 4,
        "saves": 1,
        "local_saves": 3,
    }
