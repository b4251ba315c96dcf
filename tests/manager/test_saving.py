"""When a manager saves, what it keeps, and how it fails."""

import errno
import json
import logging
import math
import os
import threading
import time
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest

import gpuckpt
from benchmarks import backlog
from gpuckpt import CheckpointExistsError, CheckpointManager, StorageError
from gpuckpt._store.local import LocalStore
from tests.disk import failing, files_in, held_back, manifest_of, write_manifest
from tests.manager.runs import DAMAGES, listed, make_run, resumed_value, state_at, until_done


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, list(range(13))),
        ({"every": 5}, [0, 5, 10]),
        ({"keep": 2}, [11, 12]),
        ({"keep_every": 5}, [0, 5, 10, 12]),
        ({"every": 2, "keep": 2, "keep_every": 3}, [0, 6, 10, 12]),
    ],
    ids=str,
)
def test_the_schedule_and_the_retention_hold_across_a_restart(options, kept, tmp_path):
    make_run(tmp_path, range(7), **options)
    with CheckpointManager(tmp_path, **options) as manager:
        for step in range(manager.restore_latest(state_at(0)).step, 13):
            manager.save(step, state_at(step))
    assert manager.steps() == kept and manager.latest_step == kept[-1]
    assert listed(tmp_path) == sorted(f"step-{step}" for step in kept)


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr("gpuckpt._manager.due.time", mock.Mock(monotonic=lambda: now[0]))
    return now


@pytest.mark.parametrize("interval", [50, timedelta(seconds=50)], ids=str)
def test_every_seconds_counts_from_the_last_save_of_any_kind(interval, tmp_path, clock):
    with CheckpointManager(tmp_path, every=7, every_seconds=interval) as manager:
        for step in range(1, 20):
            clock[0] += 10
            manager.save(step, state_at(step), force=step == 9)
    assert manager.steps() == [5, 7, 9, 14, 19]


@pytest.mark.parametrize("resume", [True, False])
def test_a_job_that_never_lives_for_every_seconds_still_saves(resume, tmp_path):
    def saves(step):
        with CheckpointManager(tmp_path, every_seconds=3600) as manager:
            if resume:
                manager.restore_latest(state_at(0))
            return manager.save(step, state_at(step)) is not None

    make_run(tmp_path, [1])
    assert not saves(2)
    created = time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(time.time() - 3700))
    write_manifest(tmp_path / "step-1", manifest_of(tmp_path / "step-1") | {"created": created})
    assert saves(3) and not saves(4)


def test_a_call_that_is_not_due_touches_neither_the_state_nor_the_storage(tmp_path):
    with CheckpointManager(tmp_path / "run", every=1000, every_seconds=3600) as manager:
        assert manager.save(1, object()) is None
        with mock.patch.object(LocalStore, "steps", side_effect=AssertionError):
            assert [manager.save(step, object()) for step in range(2, 1000)] == [None] * 998
    assert listed(tmp_path) == []


@pytest.mark.parametrize(("mode", "kept", "best"), [("min", [2, 4, 8], 4), ("MAX", [1, 7, 8], 7)])
def test_the_best_are_ranked_from_the_directory_alone(mode, kept, best, tmp_path):
    losses = {1: 5, 2: np.float32(2), 3: math.nan, 4: np.array(1.0), 5: 2.0, 6: None, 7: math.inf, 8: 3}
    for step, loss in losses.items():
        with CheckpointManager(tmp_path, keep_best=("loss", mode, 2)) as manager:
            manager.save(step, state_at(step), metrics=None if loss is None else {"loss": loss, "other": 0})
    assert (manager.steps(), manager.best_step) == (kept, best)
    assert CheckpointManager(tmp_path).best_step is None
    assert json.loads((tmp_path / "step-8/manager.json").read_text())["metrics"] == {"loss": 3, "other": 0}


def test_a_step_whose_metrics_are_damaged_is_not_deleted_for_want_of_a_rank(tmp_path):
    for step in (1, 2, 3):
        with CheckpointManager(tmp_path, keep_best=("loss", "min", 1)) as manager:
            manager.save(step, state_at(step), metrics={"loss": step})
        (tmp_path / "step-1/manager.json").write_text('{"metrics": {"loss": 9.0}}\n')
    assert (manager.steps(), manager.best_step) == ([1, 2, 3], 2)


def test_options_reach_each_save_and_metadata_comes_back_as_given(tmp_path):
    options = {"metadata": {"lr": 1, "epoch": 0}, "files": {"config.json": b"{}"}, "pack_below": 0}
    with CheckpointManager(tmp_path, **options) as manager:
        report = manager.save(np.int64(3), state_at(3), metadata={"epoch": 2}, metrics={"loss": 1}).wait()
        status = manager.restore_latest(state_at(0))
    assert report.path == status.path == manager.path(3) == str(tmp_path / "step-3")
    assert status.metadata == {"lr": 1, "epoch": 2}
    assert {"config.json", "w/zarr.json"} <= set(files_in(report.path))


def test_an_old_step_is_refused_whether_due_or_not_and_the_one_just_saved_is_skipped(tmp_path):
    make_run(tmp_path, [10])
    with CheckpointManager(tmp_path, every=5) as manager:
        for step in (1, 5, 10):
            with pytest.raises(CheckpointExistsError, match=r"already at step 10.*restore_latest"):
                manager.save(step, state_at(0), force=step == 10)
        assert listed(tmp_path) == ["step-10"]
        manager.restore_latest(state_at(0))
        assert manager.save(10, state_at(0)) is None
        with held_back():
            assert manager.save(15, state_at(15)) and manager.save(15, state_at(0)) is None
            with pytest.raises(CheckpointExistsError, match=r"already at step 15.*must rise"):
                manager.save(12, state_at(0))
    assert resumed_value(tmp_path) == 15


def test_an_old_step_goes_only_after_a_newer_one_is_durable_and_in_the_background(tmp_path):
    go, real = threading.Event(), LocalStore.remove

    def slow_remove(*arguments):
        assert go.wait(60)
        real(*arguments)

    make_run(tmp_path, [1])
    with CheckpointManager(tmp_path, keep=1) as manager, mock.patch.object(LocalStore, "remove", slow_remove):
        with held_back() as waiting:
            pending = manager.save(2, state_at(2))
            assert waiting.wait(60) and manager.steps() == [1]
        pending.wait()
        manager.save(3, state_at(3)).wait()
        assert manager.steps() == [1, 2, 3]
        go.set()
        manager.wait()
        assert manager.steps() == [3]


def test_a_failure_costs_no_checkpoint_old_or_new_and_is_raised_once(tmp_path, caplog):
    make_run(tmp_path, [2])
    with CheckpointManager(tmp_path, keep=1, every=2) as manager:
        with failing(errno.ENOSPC):
            until_done(manager.save(4, state_at(4)))
        assert manager.steps() == [2] and "could not save step 4" in caplog.text
        assert manager.save(5, state_at(5)) is None
        with pytest.raises(StorageError) as caught:
            manager.save(6, state_at(6))
        assert caught.value.errno == errno.ENOSPC and caught.value.pending.wait().path == manager.path(6)
    assert manager.steps() == [6]


@pytest.mark.parametrize("verb", ["wait", "close"])
def test_a_step_that_failed_is_told_of_and_can_be_saved_again(verb, tmp_path):
    manager = CheckpointManager(tmp_path)
    with failing(errno.EIO), pytest.raises(StorageError):
        manager.save(1, state_at(0))
        getattr(manager, verb)()
    with manager if verb == "wait" else CheckpointManager(tmp_path) as manager:
        with pytest.raises(gpuckpt.UnsupportedStateError):
            manager.save(1, {"f": object()})
        assert manager.save(1, state_at(1))
    assert resumed_value(tmp_path) == 1
    with pytest.raises(ValueError, match="closed"):
        manager.save(2, state_at(2))


def test_a_deletion_that_fails_is_logged_and_tried_again(tmp_path, caplog):
    with mock.patch.object(LocalStore, "remove", side_effect=StorageError(errno.EIO, "no")):
        assert make_run(tmp_path, [1, 2], keep=1) == [1, 2]
    assert "could not delete" in caplog.text
    assert make_run(tmp_path, [3], keep=1) == [3]


def test_whatever_else_is_in_the_directory_is_left_alone(tmp_path):
    run = tmp_path / "run"
    for path in (run / "best", run / "step-007", tmp_path / "pretrained"):
        gpuckpt.save(path, state_at(0))
    (run / "step-0").symlink_to(tmp_path / "pretrained")
    for name in ("train.log", "step-2", "step-50/notes.txt", "step-3.bak/x", "abandoned/mine"):
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")
    (run / "step-60").mkdir()
    (run / "step-60/zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
    make_run(run, [1])
    (run / "step-1/sample.png").write_text("mine")
    others = [name for name in files_in(tmp_path) if "step-1/" not in name or name.endswith(".png")]
    assert make_run(run, [9, 10, 11], keep=1) == [0, 11]
    assert [name for name in files_in(tmp_path) if "step-11/" not in name] == others


@pytest.mark.parametrize("name", ["step-5", "step-5/notes.txt", "step-5/zarr.json"])
def test_what_is_no_commit_and_stands_in_the_way_is_set_aside(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    assert make_run(tmp_path, [5]) == [5] and (tmp_path / "abandoned" / name).read_text() == "{}"


def test_an_old_step_whose_files_cannot_be_told_from_the_users_is_set_aside(tmp_path):
    make_run(tmp_path, [1, 2])
    DAMAGES["root cut short"](tmp_path / "step-1")
    before = files_in(tmp_path / "step-1")
    assert make_run(tmp_path, [3], keep=1) == [3] and files_in(tmp_path / "abandoned/step-1") == before


def test_a_given_saver_is_used_and_stays_open_with_its_other_failures(tmp_path):
    with gpuckpt.Saver() as saver:
        with CheckpointManager(tmp_path / "run", saver=saver) as manager:
            with held_back():
                pending = manager.save(1, state_at(1))
            saver.wait()
            assert pending.done()
            with failing(errno.EIO):
                until_done(saver.save_async(tmp_path / "other", state_at(0)))
        with pytest.raises(StorageError, match="other"):
            saver.wait()
        saver.save(tmp_path / "other", state_at(0))


def test_each_save_logs_one_record(tmp_path, caplog):
    caplog.set_level(logging.INFO, "gpuckpt")
    with CheckpointManager(tmp_path, every=2, keep=1) as manager:
        reports = [pending.wait() for step in range(1, 5) if (pending := manager.save(step, state_at(step)))]
    assert [(record.step, record.nbytes) for record in caplog.records] == [(2, 72), (4, 72)]
    for record, report in zip(caplog.records, reports, strict=True):
        assert record.bytes_written == report.bytes_written
        assert record.stall_seconds > 0 and record.bytes_per_second > 0
        assert f"step {record.step} to {report.path}: 72 bytes" in record.getMessage()
        assert "stall" in record.getMessage() and "MB/s" in record.getMessage()


def test_a_jax_state_that_was_built_once_is_saved_with_a_warning(tmp_path):
    import jax

    state = {"w": jax.numpy.ones(4), "key": jax.random.key(0), "count": np.zeros(1)}
    with CheckpointManager(tmp_path) as manager:
        manager.save(1, state)
        manager.save(2, state := state | {"w": state["w"] + 1})
        with pytest.warns(UserWarning, match="step 3: every JAX array .* saved last time") as caught:
            manager.save(3, dict(state))
        assert caught[0].filename == __file__
        manager.save(4, state_at(4))
        manager.save(5, state_at(4)).wait()
        with failing(errno.ENOSPC), pytest.raises(gpuckpt.StorageError):
            manager.save(6, state).wait()
        manager.save(6, state)  # a second try is not stale
    assert manager.steps() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"every": 0}, ValueError, "every=0"),
        ({"every": 1.5}, TypeError, "every takes an int"),
        ({"every_seconds": "10m"}, TypeError, "every_seconds"),
        ({"every_seconds": math.nan}, ValueError, "every_seconds"),
        ({"keep": 0}, ValueError, "keep=0"),
        ({"keep": True}, TypeError, "keep takes"),
        ({"keep_every": -1}, ValueError, "keep_every"),
        ({"keep_best": "loss"}, TypeError, "such as"),
        ({"keep_best": ("loss", "lowest", 1)}, ValueError, "'lowest'"),
        ({"keep_best": ("loss", "min", 0)}, ValueError, "keep_best's count"),
        ({"on_signal": "SIGTREM"}, ValueError, "'SIGTREM' is not the name"),
        ({"on_signal": "SIGKILL"}, ValueError, "can catch"),
        ({"on_signal": 1.5}, TypeError, "signal.SIGTERM"),
        ({"every_seconds": timedelta(0)}, ValueError, "more than 0"),
        ({"on_signal": (9,)}, ValueError, "can catch"),
        ({"incremental": "false"}, TypeError, "incremental"),
        ({"incremental": True, "base": "x"}, ValueError, "no base="),
        ({"saver": 1}, TypeError, "Saver"),
        ({"chunks": (64, 64)}, TypeError, "chunks takes"),
        ({"progress": "yes"}, TypeError, "progress takes"),
        ({"overwrite": True}, ValueError, "never overwrites"),
        ({"max_to_keep": 3}, TypeError, "max_to_keep"),
        ({"metadata": 3}, TypeError, "metadata"),
        ({"files": {"manager.json": b""}}, ValueError, "metrics"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_bad_option_is_refused_at_construction(options, error, text, tmp_path):
    with pytest.raises(error, match=text):
        CheckpointManager(tmp_path, **options)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"step": -1}, ValueError, "at least 0"),
        ({"step": 1.0}, TypeError, "not float"),
        ({"step": True}, TypeError, "not bool"),
        ({"metrics": 0.5}, TypeError, "dict of names"),
        ({"metrics": {"loss": "0.5"}}, TypeError, "one real number"),
        ({"metrics": {"loss": np.ones(2)}}, TypeError, "one real number"),
        ({"metrics": {"los": 0.5}}, ValueError, r"ranks by 'loss'.*\['los'\]"),
        ({"metadata": []}, TypeError, "metadata"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_bad_argument_is_refused_before_anything_is_written(arguments, error, text, tmp_path):
    with (
        CheckpointManager(tmp_path, keep_best=("loss", "min", 1)) as manager,
        pytest.raises(error, match=text),
    ):
        manager.save(**{"step": 1, "state": state_at(1)} | arguments)
    assert listed(tmp_path) == []


def test_a_file_in_the_directorys_place_is_named(tmp_path):
    (tmp_path / "run").write_text("mine")
    with pytest.raises(CheckpointExistsError, match="is a file"):
        make_run(tmp_path / "run", [1])


def test_the_directory_is_resolved_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with CheckpointManager("my runs/é/") as manager:
        os.chdir("/")
        manager.save(1, state_at(1))
    assert resumed_value(tmp_path / "my runs/é") == 1


def test_threads_and_folders_stay_few_when_deletions_lag(tmp_path):
    _, late = backlog.peaks(tmp_path / "run", "deletions", 120, 0.02)
    assert late["folders"] < 50
