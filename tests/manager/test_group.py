"""One manager on several real ranks."""

import os
import signal
import warnings
from unittest import mock

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointManager
from tests.disk import data_files, flip
from tests.distributed.harness import Died, errors, outcomes, run
from tests.manager.runs import listed, make_run, resumed_value, state_at


def collective(folder, **options):
    """The manager, and this process's rank."""
    import torch.distributed as dist

    return CheckpointManager(folder, group=dist.group.WORLD, **options), dist.get_rank()


def train_sharded(folder, last, options):
    from tests.distributed import models

    manager, rank = collective(folder, every=2, keep=2, keep_best=("loss", "min", 1), **options)
    state = models.build("fsdp", seed=last if manager.steps() else 0)
    with manager:
        resumed = manager.restore_latest(state)
        for step in range(resumed.step + 1 if resumed else 1, last + 1):
            metrics = None if step % 2 else {"loss": -step if rank else step}
            manager.save(step, models.train(state), metrics=metrics)
    return manager.steps(), {key: value.tobytes() for key, value in models.values(state).items()}


def test_a_sharded_run_resumes_exactly_and_every_rank_waits_for_the_deletions(tmp_path):
    unbroken = run(2, train_sharded, tmp_path / "unbroken", 10, {})
    run(2, train_sharded, tmp_path / "run", 5, {"incremental": True})
    assert run(2, train_sharded, tmp_path / "run", 10, {"incremental": True}) == unbroken
    assert [steps for steps, _ in unbroken] == [[2, 8, 10]] * 2
    assert listed(tmp_path / "run") == ["step-10", "step-2", "step-8"]


def fine_tune(folder, steps):
    manager, rank = collective(folder, keep=1, incremental=True)
    frozen = gpuckpt.PerRank(np.full(1 << 15, rank + 0.5))
    with manager:
        saves = [manager.save(step, own_state(rank, step) | {"frozen": frozen}) for step in steps]
    state = own_state(rank, 0) | {"frozen": gpuckpt.PerRank(np.zeros(1 << 15))}
    manager.restore_latest(state)
    assert (state["frozen"].value == rank + 0.5).all()
    assert (state["own"].value["w"] == 100 * rank + steps[-1]).all()
    return [pending.wait().bytes_written < frozen.value.nbytes for pending in saves]


def test_each_rank_links_its_own_unchanged_files_while_the_bases_are_deleted(tmp_path):
    assert run(2, fine_tune, tmp_path, [1]) == [[False]] * 2
    assert run(2, fine_tune, tmp_path, [2, 3, 4, 5]) == [[True] * 4] * 2
    assert listed(tmp_path) == ["step-5"]


def save_by_one_ranks_clock_and_signal(folder):
    now, saved = [0.0], []
    with mock.patch("gpuckpt._manager.due.time", mock.Mock(monotonic=lambda: now[0])):
        manager, rank = collective(folder, every_seconds=25, on_signal=[signal.SIGUSR1])
        with manager:
            for step in range(1, 100):
                now[0] += 10 * (rank == 1)
                if step == 8 and rank == 2:
                    signal.raise_signal(signal.SIGUSR1)
                if pending := manager.save(step, state_at(step)):
                    saved.append(step)
                if manager.preempted:
                    return saved, pending.done()


def test_ranks_agree_on_a_time_and_a_signal_that_only_one_has_seen(tmp_path):
    assert run(3, save_by_one_ranks_clock_and_signal, tmp_path) == [([3, 6, 8], True)] * 3
    assert resumed_value(tmp_path) == 8


def save_with_no_all_reduce(folder):
    manager, rank = collective(folder, every=3, keep=1)
    with manager, mock.patch("torch.distributed.all_reduce", side_effect=AssertionError):
        manager.save(3, state_at(3)).wait()
        # A call that is not due needs no other rank.
        assert rank or manager.save(4, state_at(4)) is None
        manager.save(6, state_at(6))
    return manager.steps()


def test_a_schedule_by_steps_costs_no_exchange(tmp_path):
    assert run(2, save_with_no_all_reduce, tmp_path) == [[6]] * 2


def report_from_the_last_stage(folder):
    manager, rank = collective(folder / "best", keep_best=("loss", "min", 1))
    with manager:
        for step, loss in enumerate([0.5, 0.1, np.nan, 0.7]):
            manager.save(step, state_at(step), metrics={"loss": loss} if rank else None)
        wrong_type = TypeError if rank else gpuckpt.CheckpointError
        for error, metrics in {ValueError: {"los": 0}, wrong_type: {"loss": "low"}}.items():
            with pytest.raises(error, match="los"):
                manager.save(4, state_at(4), metrics=metrics if rank else None)
        manager.save(4, state_at(4), metrics={"loss": 0.0} if rank else {"loss": 0.9})
    with collective(folder / "all")[0] as unranked:
        unranked.save(1, state_at(1), metrics={"loss": 0.5} if rank else None)
    return manager.steps(), manager.best_step, unranked.steps()


def test_the_metric_may_come_from_any_rank_and_a_bad_one_is_refused_on_all(tmp_path):
    assert run(2, report_from_the_last_stage, tmp_path) == [([1, 4], 1, [1])] * 2


def evaluate_on_the_last_stage(folder):
    manager, rank = collective(folder, every=4, keep=1, keep_best=("loss", "min", 2))
    with manager, mock.patch("torch.distributed.all_reduce", side_effect=AssertionError):
        for step, loss in {3: 0.2, 4: 0.1, 5: 0.9, 8: 0.8}.items():
            manager.save(step, own_state(rank, np.nan if rank and step == 8 else float(step)))
            manager.save(
                step,
                own_state(rank, np.nan if rank and step == 8 else -1.0),
                metrics={"loss": loss} if rank else None,
            )
    return manager.steps()


def test_one_ranks_metric_makes_all_save_and_one_ranks_nan_keeps_the_step_before(tmp_path):
    assert run(2, evaluate_on_the_last_stage, tmp_path) == [[3, 4, 5, 8]] * 2
    assert "abandoned" not in listed(tmp_path)


def own_state(rank, value):
    return {"own": gpuckpt.PerRank({"w": np.full(1 << 14, 100 * rank + value)})}


def save_own(folder, steps):
    manager, rank = collective(folder)
    with manager:
        for step in steps:
            manager.save(step, own_state(rank, step))


def fall_back_and_go_on(folder):
    manager, rank = collective(folder)
    state = own_state(rank, 0)
    with manager, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step = manager.restore_latest(state).step
        assert manager.save(step, state) is None
        manager.save(2, own_state(rank, 50)).wait()
        return step, int(state["own"].value["w"][0]), len(caught), manager.steps()


def test_damage_that_one_rank_meets_makes_all_fall_back(tmp_path):
    run(2, save_own, tmp_path, [1, 2, 3])
    for step in (2, 3):
        wanted = np.full(8, 100 * (step - 2) + step).tobytes()  # rank 0's, and then rank 1's
        (file,) = [path for path in data_files(tmp_path / f"step-{step}") if wanted in path.read_bytes()]
        flip(file, file.read_bytes().index(wanted))
    assert run(2, fall_back_and_go_on, tmp_path) == [(1, 1, 2, [1, 2]), (1, 101, 2, [1, 2])]
    assert listed(tmp_path / "abandoned") == ["step-2", "step-3"]


def test_every_rank_hears_of_a_forgotten_resume_and_of_another_writer(tmp_path):
    with CheckpointManager(tmp_path) as other:
        other.save(5, state_at(5)).wait()
        for step, text in {1: "already at step 5", 6: "another manager is writing"}.items():
            for error in errors(2, save_own, tmp_path, [step]):
                assert isinstance(error, gpuckpt.CheckpointExistsError) and text in str(error)


def diverge_on_one_rank(folder):
    manager, rank = collective(folder, keep=1, reject_nan=True)
    with manager:
        manager.save(1, own_state(rank, 1.0))
        manager.save(2, own_state(rank, np.nan if rank else 2.0))
        with pytest.raises(gpuckpt.NaNError):
            manager.wait()
        with pytest.raises(ValueError, match="its own group"):
            manager.restore_latest({}, group=None)
        kept = manager.steps()
        manager.save(2, own_state(rank, 2.0))
    return kept, manager.steps()


def test_a_nan_on_one_rank_fails_the_step_on_all_and_it_can_be_saved_again(tmp_path):
    assert run(2, diverge_on_one_rank, tmp_path) == [([1], [2])] * 2


def restore_together_and_save_alone(folder):
    import torch.distributed as dist

    with CheckpointManager(folder) as manager:
        step = manager.restore_latest(state_at(0), group=dist.group.WORLD).step
        if dist.get_rank() == 0:
            manager.save(step + 1, state_at(step + 1))
    return step


def test_a_manager_without_a_group_is_local_unless_a_restore_is_given_one(tmp_path):
    make_run(tmp_path, [1])
    assert run(2, restore_together_and_save_alone, tmp_path) == [1, 1] and resumed_value(tmp_path) == 2


def save_in_bucket(url, options):
    manager, rank = collective(url, keep=1, storage_options=options)
    with manager:
        for step in (1, 2):
            manager.save(step, own_state(rank, step))
        state = own_state(rank, 0)
        return manager.restore_latest(state).step, int(state["own"].value["w"][0]), manager.steps()


def test_ranks_share_a_run_in_a_bucket(bucket):
    assert run(2, save_in_bucket, bucket.url("run"), bucket.options) == [(2, 2, [2]), (2, 102, [2])]
    assert not bucket.keys("run/step-1")


def die_between_saves(folder):
    manager, rank = collective(folder, keep=1)
    with manager:
        manager.save(1, state_at(1))
        manager.wait()
        if rank:
            os._exit(9)
        manager.save(2, state_at(2))


def test_a_ranks_death_is_named_and_the_last_step_stands(tmp_path):
    leader, dead = outcomes(2, die_between_saves, tmp_path, timeout=5)
    assert dead == Died(9) and isinstance(leader.error, gpuckpt.CheckpointError)
    assert "rank 1" in str(leader.error) and listed(tmp_path) == ["step-1"]
