"""The local tier in one process: what is saved where, and what a slow, full or taken place does to that."""

import errno
import logging
import shutil
import signal
import stat
import tempfile
import threading
from unittest import mock

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointManager
from gpuckpt._manager.local.folder import LocalFolder
from gpuckpt._write import host
from tests.disk import manifest_of, run_script
from tests.manager.runs import hanging, make_run, refusing, state_at, steps_in, until


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


def large(step):
    return {f"w{k}": np.full(30_000, step + k, np.float32) for k in range(8)} | {"step": step}


def is_large_at(path, step, **options):
    found = gpuckpt.load(path, **options)
    return found.keys() == large(0).keys() and all(
        np.array_equal(found[k], it) for k, it in large(step).items()
    )


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_local_steps_are_ordinary_checkpoints_and_only_the_newest_stays(run, local):
    with CheckpointManager(run, every=10, local=local, local_every=3) as manager:
        started = [step for step in range(1, 26) if manager.save(step, large(step))]
    assert started == manager.steps() == [10, 20]
    assert steps_in(local) == [24] and is_large_at(local, 24) and is_large_at(run, 20)
    for path in (local / "step-24", run / "step-10", run / "step-20"):
        gpuckpt.verify(path)
    assert not (run / "step-20" / "local.json").exists()
    assert stat.S_IMODE((local / "step-24").stat().st_mode) == stat.S_IMODE(local.stat().st_mode) == 0o700


def test_with_no_local_schedule_each_call_saves_locally(run, local):
    make_run(run, [1, 2, 3], every=2, local=local)
    assert (steps_in(run), steps_in(local)) == ([2], [3])


@pytest.mark.parametrize(
    "options", [{}, {"compression": "zstd"}, {"incremental": True, "max_shard_bytes": 1 << 16}], ids=str
)
@pytest.mark.parametrize("cap", [None, 1 << 17])
def test_a_step_that_is_due_in_both_places_is_walked_and_copied_once(run, local, options, cap):
    class Counted:
        walks = 0

        def state_dict(self):
            self.walks += 1
            return large(7)

        def load_state_dict(self, _):
            raise AssertionError

    state = Counted()
    with (
        mock.patch.object(host, "snapshot", wraps=host.snapshot) as snapshot,
        gpuckpt.Saver(host_memory=cap) as saver,
        CheckpointManager(run, every=1, local=local, saver=saver, **options) as manager,
    ):
        reports = [manager.save(step, state).wait() for step in (1, 2)]
    assert state.walks == snapshot.call_count == 2
    for path in (local / "step-2", run / "step-1", run / "step-2"):
        gpuckpt.verify(path)
        assert is_large_at(path, 7)
    assert set(manifest_of(local / "step-2")["arrays"]["compression"]) == {None}
    is_smaller = "compression" in options or ("incremental" in options and cap is None)
    assert not is_smaller or reports[1].bytes_written < reports[1].nbytes / 2


def test_a_run_directory_that_hangs_holds_up_neither_training_nor_local_saves(run, local):
    with CheckpointManager(run, every=3, keep=2, keep_every=6, local=local) as manager:
        manager.restore_latest(large(0))
        with hanging(run):
            pendings = [manager.save(step, large(step)) for step in range(1, 14)]
            until(
                lambda: manager.stats["checkpoint/recoverable_step"] == 13 and steps_in(local) == [6, 12, 13]
            )
            assert manager.steps() == [] and manager.stats["checkpoint/durable_step"] == -1
            assert not any(pending.done() for pending in pendings if pending)
        manager.wait()
        assert manager.steps() == [6, 9, 12] and steps_in(local) == [13]
    assert is_large_at(run / "step-9", 9) and is_large_at(run / "step-12", 12)


def test_a_bucket_that_does_not_answer_holds_up_nothing(proxy, local):
    url, options, answers = (
        proxy.bucket.url("run"),
        {"storage_options": proxy.bucket.options},
        threading.Event(),
    )
    with CheckpointManager(url, every=2, local=local, **options) as manager:
        assert manager.restore_latest(large(0)) is None
        proxy.rule = lambda _: answers.wait(120) and None
        try:
            for step in range(1, 6):
                manager.save(step, large(step))
            until(lambda: manager.stats["checkpoint/recoverable_step"] == 5)
        finally:
            answers.set()
    assert manager.steps() == [2, 4] and is_large_at(url, 4, **options)
    status = CheckpointManager(url, local=local, **options).restore_latest(state := large(0))
    assert (status.step, status.local, state["step"]) == (5, True, 5)


def test_the_run_directorys_failure_is_raised_and_local_saves_go_on(run, local):
    with CheckpointManager(run, every=2, local=local) as manager:
        manager.save(1, state_at(1))
        manager.wait()
        with refusing(run, errno.EIO):
            until(manager.save(2, state_at(2)).done)
            with pytest.raises(gpuckpt.StorageError, match="Input/output"):
                manager.save(3, state_at(3))
            manager.wait()
        assert manager.steps() == [] and steps_in(local) == [2, 3]
        manager.save(4, state_at(4))
    assert manager.steps() == steps_in(local) == [4]


def test_a_run_directory_that_cannot_be_written_is_raised_before_any_step_is_due_there(run, local):
    manager = CheckpointManager(run, every=1000, local=local)
    with refusing(run, errno.EROFS), pytest.raises(gpuckpt.StorageError, match="Read-only"), manager:
        manager.save(1, state_at(1))


def test_a_full_local_folder_costs_no_step_and_one_warning_and_is_used_again_later(run, local, caplog):
    with CheckpointManager(run, every=3, local=local) as manager:
        manager.save(1, large(1))
        manager.wait()
        with refusing(local):
            for step in range(2, 8):
                manager.save(step, large(step))
            manager.wait()
        assert manager.steps() == [3, 6] and steps_in(local) == []
        manager.save(8, large(8))
    assert is_large_at(run / "step-3", 3) and is_large_at(run, 6) and is_large_at(local, 8)
    (warning,) = warnings_in(caplog)
    assert str(local) in warning and "is skipped" in warning and "No space left" in warning


@pytest.mark.parametrize("scarce", ["memory", "file system"])
def test_a_folder_in_memory_leaves_room_for_the_job(run, caplog, scarce):
    usage = shutil.disk_usage("/dev/shm")._replace(total=20 << 20, free=(2 << 20) + 500_000)
    patch = {
        "memory": mock.patch("gpuckpt._store.scratch.budget", mock.Mock(free_memory=lambda: 1_500_000)),
        "file system": mock.patch("shutil.disk_usage", return_value=usage),
    }[scarce]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as local, patch:
        with CheckpointManager(run, every=2, local=local) as manager:
            for step in (1, 2, 3):
                manager.save(step, large(step))
        assert steps_in(local) == [] and is_large_at(run, 2)
    (warning,) = warnings_in(caplog)
    assert f"{scarce} can spare" in warning


def test_a_folder_that_is_wiped_under_the_job_is_made_again(run, local, caplog):
    with CheckpointManager(run, every=100, local=local) as manager:
        manager.save(1, state_at(1))
        manager.wait()
        shutil.rmtree(local)
        manager.save(2, state_at(2))
    assert CheckpointManager(run, local=local).restore_latest(state_at(0)).step == 2
    assert not warnings_in(caplog)


def test_a_folder_with_other_steps_or_another_job_is_left_alone(tmp_path, run, local, caplog):
    make_run(tmp_path / "precious", [1, 2])
    make_run(run, [5, 6], every=2, local=tmp_path / "precious")
    assert (steps_in(tmp_path / "precious"), steps_in(run)) == ([1, 2], [6])
    with CheckpointManager(tmp_path / "first", every=100, local=local) as first:
        first.save(1, state_at(1))
        assert make_run(tmp_path / "second", [7, 8], every=2, local=local) == [8]
    assert steps_in(local) == [1]
    foreign, taken = warnings_in(caplog)
    assert "no local tier has saved" in foreign and "another manager" in taken


def test_preempted_and_forced_steps_are_in_the_run_directory(run, local):
    with CheckpointManager(run, every=100, local=local, on_signal="SIGUSR1") as manager:
        assert manager.save(1, state_at(1)) is None
        assert manager.save(1, state_at(1), force=True).wait().path == str(run / "step-1")
        manager.save(2, state_at(2))
        signal.raise_signal(signal.SIGUSR1)
        manager.save(3, state_at(3))
        assert manager.preempted and manager.steps() == [1, 3]
    assert steps_in(local) == []


def test_a_late_deletion_spares_the_step_that_has_come_meanwhile(run, local):
    real, late = LocalFolder.delete, []
    with CheckpointManager(run, every=100, local=local) as manager:
        with mock.patch.object(LocalFolder, "delete", lambda *call: late.append(call)):
            manager.save(1, state_at(1))
            manager.wait()
        manager.save(2, state_at(2))
        manager.wait()
        real(*late[-1])
        assert steps_in(local) == [2]


def test_steps_must_rise_past_a_local_one(run, local):
    with CheckpointManager(run, every=100, local=local) as manager:
        manager.save(5, state_at(5))
        assert manager.save(5, state_at(6)) is None
        with pytest.raises(gpuckpt.CheckpointExistsError, match=r"already at step 5\. Steps must rise"):
            manager.save(4, state_at(4))
    assert gpuckpt.load(local)["value"] == 5


@pytest.mark.parametrize("step", [3, 4], ids=["local", "both"])
def test_a_fault_of_the_state_is_raised_once_and_costs_no_step(run, local, step):
    with CheckpointManager(run, every=2, local=local, reject_nan=True) as manager:
        manager.save(1, state_at(1))
        with pytest.raises(gpuckpt.UnsupportedStateError):
            manager.save(step, {"f": lambda: 0})
        manager.save(step, state_at(np.nan))
        with pytest.raises(gpuckpt.NaNError) as caught:
            manager.wait()
        assert not any("failed too" in note for note in caught.value.__notes__)
        assert manager.restore_latest(state_at(0)).step == 1


def test_a_script_that_never_closes_its_manager_loses_no_step(tmp_path):
    result = run_script(
        tmp_path,
        """
        import atexit
        manager = gpuckpt.CheckpointManager("run", every=2, local="local")
        atexit.register(lambda: manager.save(4, {"w": np.full(4, 4)}))
        for step in (1, 2, 3):
            manager.save(step, {"w": np.full(4, step)})
        """,
    )
    assert (result.returncode, result.stderr, steps_in(tmp_path / "run")) == (0, "", [2, 4])


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"local_every": 5}, ValueError, "needs local="),
        ({"local": "shm", "local_every": 5}, ValueError, "how often the run directory"),
        ({"local": "shm", "overhead": 0.01}, ValueError, "how often the run directory"),
        ({"local": "shm", "every": 5, "local_every": 0}, ValueError, "at least 1"),
        ({"local": "run"}, ValueError, "apart from the run directory"),
        ({"local": "run/local"}, ValueError, "apart from the run directory"),
        ({"local": "s3://bucket/local"}, ValueError, "not a bucket"),
        ({"local": True}, TypeError, "path of a folder"),
        ({"local": "shm", "files": {"Local.json": b""}}, ValueError, "names its run"),
        ({"overhead": 1}, ValueError, "0.01 is 1%"),
        ({"overhead": 0}, ValueError, "between 0 and 1"),
        ({"overhead": float("nan")}, ValueError, "between 0 and 1"),
        ({"overhead": "1%"}, TypeError, "such as 0.01"),
    ],
)
def test_a_wrong_setting_is_refused_at_once(tmp_path, monkeypatch, options, error, match):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=match):
        CheckpointManager("run", **options)
    assert not any(tmp_path.iterdir())
