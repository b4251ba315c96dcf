"""Which step resumes when there is a local tier."""

import errno
import random
import shutil
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointManager
from tests.disk import data_files, flip, manifest_of
from tests.manager.runs import DAMAGES, hanging, refusing, state_at, steps_in, until

PASSED_OVER = "left by another run, or is from before a rollback"


class Job:
    def __init__(self, folder):
        self.run, self.local = folder / "run", folder / "local"

    def manager(self, **options):
        return CheckpointManager(self.run, **{"every": 10, "local": self.local} | options)

    def train(self, last, *, start=None, offset=0, **options):
        with self.manager(**options) as manager:
            status = manager.restore_latest(state_at(0), step=start)
            for step in range(status.step + 1 if status else 1, last + 1):
                manager.save(step, state_at(step + offset))

    def resumed(self, **options):
        """The step, whether it was local, and the value."""
        with self.manager() as manager:
            status = manager.restore_latest(state := state_at(-1), **options)
        assert (state["w"] == state["value"]).all()
        return status and (status.step, status.local, state["value"])

    def lose_the_run_directorys_saves(self, steps, **options):
        """As a job that is killed while they are on their way."""
        with self.manager(**options) as manager:
            manager.restore_latest(state_at(0))
            manager.save(steps[0], state_at(steps[0]))
            manager.wait()
            with refusing(self.run, errno.EIO):
                for step in steps[1:]:
                    with suppress(gpuckpt.StorageError):
                        manager.save(step, state_at(step), metadata={"at": step})
                with suppress(gpuckpt.StorageError):
                    manager.wait()


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.mark.parametrize("last", [3, 10, 23])
def test_the_newest_step_resumes_and_says_where_it_was(job, last):
    job.train(last)
    assert job.resumed() == (last, True, last) and job.resumed(step=last) == (last, last != 10, last)
    shutil.rmtree(job.local)
    assert job.resumed() == ((last // 10 * 10, False, last // 10 * 10) if last >= 10 else None)


def test_short_jobs_reach_the_run_directory_by_the_clock(job):
    for last in (2, 4):
        job.train(last, every=None, every_seconds=3600)
    assert steps_in(job.run) == [3]


def test_a_newer_step_in_the_run_directory_wins(job):
    job.train(13)
    job.train(20, local=None)
    assert job.resumed() == (20, False, 20)


def test_a_local_step_has_its_metadata_and_generators_and_keeps_the_line(job):
    with job.manager(keep=1) as manager:
        for step in range(1, 13):
            manager.save(step, state_at(step), metadata={"at": step})
    draw = random.random()
    with job.manager(keep=1) as manager:
        assert manager.restore_latest(state_at(0)).metadata == {"at": 12} and random.random() == draw
        assert manager.save(12, state_at(12)) is None
        manager.save(20, state_at(20))
    assert manager.steps() == [20]


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("last", [3, 13])
def test_a_damaged_local_step_is_passed_over_and_replaced(job, damage, last):
    job.train(last)
    DAMAGES[damage](job.local / f"step-{last}")
    with pytest.warns(UserWarning, match=f"(?s)step-{last} in .*local is passed over.*damaged"):
        assert job.resumed() == ((10, False, 10) if last > 10 else None)
    with pytest.warns(UserWarning, match="passed over"):
        job.train(last + 1, offset=100)
    assert job.resumed() == (last + 1, True, last + 101) and steps_in(job.local) == [last + 1]


def test_with_nothing_to_fall_back_to_damage_leaves_the_target_as_it_was(job):
    def state(value):
        return {f"w{k}": np.full(1 << 20, value, np.float32) for k in range(4)}

    with job.manager() as manager:
        manager.save(1, state(1))
    flip(data_files(job.local / "step-1")[-1], 3 << 20)
    with pytest.warns(UserWarning, match="passed over"):
        assert manager.restore_latest(target := state(0)) is None
    assert not any(array.any() for array in target.values())


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_local_step_outlives_damage_to_the_step_that_it_follows(job, damage):
    job.train(13)
    DAMAGES[damage](job.run / "step-10")
    assert job.resumed() == (13, True, 13)


@pytest.mark.parametrize("last", [3, 13])
@pytest.mark.parametrize("how", ["deleted", "emptied", "another", "copied"])
def test_another_runs_local_steps_are_never_taken(job, last, how):
    job.train(last)
    old, wanted = job.run, None
    if how in ("deleted", "emptied"):
        shutil.rmtree(job.run)
        how == "emptied" and job.run.mkdir()
    else:
        job.run = job.run.with_name("other")
    if how == "copied":
        shutil.copytree(old, job.run)
        wanted = (10, False, 10) if last > 10 else None
    with pytest.warns(UserWarning, match=PASSED_OVER):
        assert job.resumed() == wanted


@pytest.mark.parametrize(("last", "wanted"), [(10, None), (20, 10), (23, 10)])
def test_a_step_that_was_deleted_from_the_run_directory_does_not_come_back(job, last, wanted):
    job.train(last)
    shutil.rmtree(job.run / f"step-{last // 10 * 10}")
    with pytest.warns(UserWarning, match=PASSED_OVER):
        assert job.resumed() == (wanted and (wanted, False, wanted))
    assert steps_in(job.run) == [10] * bool(wanted)


def test_a_job_that_did_not_resume_deletes_no_later_local_step(job):
    job.train(7)
    with job.manager() as manager:
        with pytest.raises(gpuckpt.CheckpointExistsError, match="has step 7 of this run"):
            manager.save(1, state_at(1))
        assert manager.restore_latest(state_at(0)).step == 7
        manager.save(8, state_at(8))
    assert job.resumed() == (8, True, 8)


@pytest.mark.parametrize("again", [{"force": True}, {"metrics": {"loss": 0.1}}], ids=["forced", "best"])
def test_a_local_step_that_a_second_call_makes_due_outlives_a_crash(job, again):
    options = {"keep_best": ("loss", "min", 1)}
    with job.manager(**options) as manager:
        manager.save(10, state_at(10), metrics={"loss": 0.5})
        manager.wait()
        with refusing(job.run, errno.EIO):
            for step, more in [(15, {}), (15, again), (16, {}), (17, {})]:
                with suppress(gpuckpt.StorageError):
                    manager.save(step, state_at(step), **more)
            with suppress(gpuckpt.StorageError):
                manager.wait()
    assert steps_in(job.run) == [10]
    with job.manager(**options) as manager:
        assert manager.restore_latest(state_at(0)).step == 17
    assert job.resumed(step=15) == (15, False, 15) and manager.best_step == (10 if "force" in again else 15)


def test_local_steps_are_not_called_recoverable_until_a_rollback_is_settled(job):
    job.train(20)
    with job.manager() as manager, hanging(job.run):
        manager.restore_latest(state_at(0), step=10)
        for step in (11, 12):
            manager.save(step, state_at(step))
        until(lambda: manager.stats["checkpoint/local_saves"] == 2)
        assert manager.stats["checkpoint/recoverable_step"] == 10
    assert job.resumed() == (12, True, 12)


def test_a_run_that_was_begun_again_does_not_take_the_first_ones_steps(job):
    job.train(13)
    for step in job.run.glob("step-*"):
        shutil.rmtree(step)
    job.train(10, offset=100, local=None)
    with pytest.warns(UserWarning, match=PASSED_OVER):
        assert job.resumed() == (10, False, 110)


@pytest.mark.parametrize(
    ("start", "last", "elsewhere", "wanted"),
    [(10, 12, "node", 11), (20, 22, "node", 20), (10, 20, None, 20), (10, 30, None, 30)],
    ids=["behind the newest", "to the newest", "with no tier, to the same step", "with no tier, beyond"],
)
def test_a_step_from_before_a_rollback_on_another_node_is_never_taken(job, start, last, elsewhere, wanted):
    job.train(35 if last == 30 else 25)
    job.train(last, start=start, offset=100, local=elsewhere and job.local.with_name(elsewhere))
    with pytest.warns(UserWarning, match=PASSED_OVER):
        assert job.resumed() == (wanted, False, wanted + 100 * (wanted != start))


@pytest.mark.parametrize("every", [1, 10], ids=["a new number", "a number that is taken"])
def test_the_first_local_step_after_a_rollback_settles_it_in_the_run_directory(job, every):
    job.train(35)
    job.train(23, start=10, offset=100, local_every=every)
    assert steps_in(job.run) == ([10, 11, 20] if every == 1 else [10, 20])
    assert steps_in(job.run / "abandoned") == [20, 30]
    assert job.resumed() == ((23, True, 123) if every == 1 else (20, True, 120))


def test_steps_that_a_crash_kept_from_the_run_directory_go_there_at_the_resume(job):
    job.train(10)
    job.lose_the_run_directorys_saves([11, 20, 30, 31])
    assert steps_in(job.run) == [10]
    with job.manager(keep=1, keep_every=20) as manager:
        assert manager.restore_latest(state_at(0)).step == 31
        manager.save(32, state_at(32))
    assert manager.steps() == [20, 30] and steps_in(job.local) == [32]
    for step in (20, 30):
        gpuckpt.verify(manager.path(step))
        assert job.resumed(step=step) == (step, False, step)
        assert gpuckpt.open(manager.path(step)).metadata == {"at": step}
        assert "local.json" not in manifest_of(job.run / f"step-{step}")["user_files"]["name"]
    assert job.resumed() == (32, True, 32)


def test_such_a_step_outlives_a_job_that_stepped_back_and_crashed_too(job):
    job.lose_the_run_directorys_saves([1, 10, 11])
    DAMAGES["flipped bit"](job.local / "step-11")

    def copy_nothing(*_):
        until(lambda: manager.stats["checkpoint/local_saves"])

    with (
        mock.patch("gpuckpt._manager.local.managed.promote", copy_nothing),
        pytest.warns(UserWarning, match="passed over"),
        job.manager() as manager,
    ):
        assert manager.restore_latest(state_at(0)).step == 10
        manager.save(11, state_at(111))
    assert steps_in(job.run) == []
    assert job.resumed() == (11, True, 111) and steps_in(job.run) == [10]


def test_such_a_step_reaches_a_bucket_too(bucket, tmp_path):
    options = {"every": 2, "local": tmp_path, "storage_options": bucket.options}
    with (
        mock.patch("gpuckpt._manager.local.tier.request_for", side_effect=gpuckpt.StorageError("gone")),
        pytest.raises(gpuckpt.StorageError),
        CheckpointManager(bucket.url("run"), **options) as manager,
    ):
        manager.save(2, state := {"w": np.arange(5 << 20)})
    assert manager.steps() == []
    with CheckpointManager(bucket.url("run"), **options) as manager:
        assert manager.restore_latest({"w": np.zeros_like(state["w"])}).local
    gpuckpt.verify(manager.path(2), storage_options=bucket.options)
    assert np.array_equal(gpuckpt.load(manager.path(2), storage_options=bucket.options)["w"], state["w"])


def test_such_a_step_is_not_copied_if_it_is_damaged(job, caplog):
    job.lose_the_run_directorys_saves([1, 10, 11])
    DAMAGES["flipped bit"](job.local / "step-10")
    assert job.resumed() == (11, True, 11) and steps_in(job.run) == []
    assert "step 10 never reached the run directory" in caplog.text


def test_a_reader_beside_the_job_changes_nothing(job):
    with job.manager() as manager:
        manager.save(1, state_at(1))
        manager.wait()
        with refusing(job.run, errno.EIO), pytest.raises(gpuckpt.StorageError):
            manager.save(10, state_at(10)).wait()
        assert job.resumed() == (10, True, 10) and steps_in(job.run) == []
        manager.save(11, state_at(11))
    assert job.resumed() == (11, True, 11) and steps_in(job.run) == [10]


def test_a_local_step_with_nan_names_the_last_finite_one(job):
    with job.manager() as manager:
        manager.save(10, state_at(1.0))
        manager.save(11, state_at(np.nan))
    with (
        pytest.warns(UserWarning, match=r"step-11 in .*local holds NaN.*step=10\)"),
        job.manager() as manager,
    ):
        assert manager.restore_latest(state_at(0.0)).step == 11
