"""The local tier on real ranks. Ranks with different folders stand for different nodes."""

import errno
import logging
import shutil
import warnings
from contextlib import ExitStack, suppress
from unittest import mock

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointManager
from tests.disk import data_files, flip
from tests.distributed.harness import errors, run
from tests.manager.runs import refusing, state_at, steps_in


def managed(folder, nodes, **options):
    import torch.distributed as dist

    local = folder / f"node-{nodes[dist.get_rank()]}"
    options = {"every": 4, "local": local, "max_shard_bytes": 1 << 16, "pack_below": 1 << 12} | options
    return CheckpointManager(folder / "run", group=dist.group.WORLD, **options)


def train(folder, kind, nodes, last, options=None):
    """Where the job resumed, its warnings, and its final values. Each rank adds up its own random draws."""
    import torch
    import torch.distributed as dist

    from tests.distributed import models

    options = dict(options or {})
    is_fresh, rank = not (folder / "run").exists(), dist.get_rank()
    state = models.build(kind, seed=0 if is_fresh else last) | {"rng": gpuckpt.RNGState()}
    state["own"] = gpuckpt.PerRank(np.zeros(3))
    torch.manual_seed(rank if is_fresh else last)
    with ExitStack() as stack:
        if options.pop("ring", False):
            stack.enter_context(mock.patch("gpuckpt._distributed.transfer.LEAST_RING_BYTES", 0))
        cut_off, forced = options.pop("cut_off", None), options.pop("forced", None)
        manager = stack.enter_context(managed(folder, nodes, **options))
        with warnings.catch_warnings(record=True, action="always") as caught:
            status = manager.restore_latest(state)
        for step in range(status.step + 1 if status else 1, last + 1):
            models.train(state)  # one batch for all, since a new DDP sums its gradients in another order
            state["own"].value += torch.randn(3).numpy()
            if step == cut_off:
                manager.wait()
                stack.enter_context(refusing(folder / "run", errno.EIO))
            with suppress(*[gpuckpt.StorageError] * bool(cut_off)):
                manager.save(step, state)
                if step == forced:
                    manager.save(step, state, force=True)
                manager.wait()
    values = {key: value.tobytes() for key, value in models.values(state).items()}
    resumed = status and (status.step, status.local)
    return (
        resumed,
        [str(warning.message) for warning in caught],
        values | {"own": state["own"].value.tolist()},
    )


def outcome(folder, kind, nodes, last=9, options=None):
    """Where all ranks resumed, and rank 0's warnings. The values must be those of an unbroken run."""
    results = run(len(nodes), train, folder, kind, nodes, last, options)
    key = kind, len(nodes), last
    if key not in _unbroken:
        _unbroken[key] = run(len(nodes), train, folder / "unbroken", kind, nodes, last, {"local": None})
    assert [values for *_, values in results] == [values for *_, values in _unbroken[key]]
    (resumed,) = {resumed for resumed, *_ in results}
    return resumed, results[0][1]


_unbroken = {}


def begin(folder, kind, nodes, options=None):
    run(len(nodes), train, folder, kind, nodes, 6, options)


def file_count(folder):
    return len(data_files(folder))


@pytest.mark.parametrize(
    ("kind", "nodes", "options"),
    [
        ("ddp", [0, 0], {"compression": "zstd"}),
        ("ddp", [0, 0, 1, 1], {"compression": "zstd"}),
        ("fsdp", [0, 1], {"incremental": True}),
    ],
)
def test_each_node_resumes_from_its_own_folder_and_the_run_directory_is_whole(tmp_path, kind, nodes, options):
    begin(tmp_path, kind, nodes, options)
    before = [file_count(tmp_path / f"node-{node}") for node in nodes]
    assert run(len(nodes), train, tmp_path, kind, nodes, 6)[0][:2] == ((6, True), [])
    fetched = [
        file_count(tmp_path / f"node-{node}") - count for node, count in zip(nodes, before, strict=True)
    ]
    assert max(fetched) <= (kind == "fsdp")  # the pack of the optimizer's step counts
    assert outcome(tmp_path, kind, nodes, options=options) == ((6, True), [])
    for node in set(nodes):
        assert steps_in(tmp_path / f"node-{node}") == [9]
        shutil.rmtree(tmp_path / f"node-{node}")
    gpuckpt.verify(tmp_path / "run" / "step-8")
    assert outcome(tmp_path, kind, nodes, options=options) == ((8, False), [])


@pytest.mark.parametrize(
    ("kind", "nodes", "lost", "ring"),
    [
        ("ddp", [0, 0, 1, 1], 0, True),
        ("ddp", [0, 1, 2, 2], 2, False),
        ("hsdp", [0, 0, 1, 1], 1, False),
        pytest.param("hsdp", [0, 1, 2, 3], 0, True, marks=pytest.mark.full),
    ],
)
def test_a_replaced_node_gets_replicas_and_its_ranks_own_state_from_the_others(
    tmp_path, kind, nodes, lost, ring
):
    begin(tmp_path, kind, nodes)
    shutil.rmtree(tmp_path / f"node-{lost}")
    assert outcome(tmp_path, kind, nodes, options={"ring": ring}) == ((6, True), [])


def test_ranks_that_have_changed_nodes_get_their_shards(tmp_path):
    begin(tmp_path, "fsdp", [0, 1])
    assert outcome(tmp_path, "fsdp", [1, 0]) == ((6, True), [])


@pytest.mark.parametrize("fault", ["lost", "damaged"])
def test_if_a_shard_is_gone_all_fall_back_together(tmp_path, fault):
    begin(tmp_path, "fsdp", [0, 1])
    if fault == "lost":
        shutil.rmtree(tmp_path / "node-1")
    else:
        flip(max(data_files(tmp_path / "node-1"), key=lambda file: file.stat().st_size), 100)
    resumed, (warning,) = outcome(tmp_path, "fsdp", [0, 1])
    assert resumed == (4, False) and "step-6" in warning
    assert {"lost": "no node has these files", "damaged": "is damaged"}[fault] in warning


def test_a_step_that_only_some_nodes_committed_gives_way_to_the_one_before(tmp_path):
    run(2, train, tmp_path, "fsdp", [0, 1], 5)
    shutil.copytree(tmp_path / "node-0/step-5", tmp_path / "kept-0")
    shutil.copytree(tmp_path / "node-1/step-5", tmp_path / "kept-1")
    begin(tmp_path, "fsdp", [0, 1])
    for node in (0, 1):
        (tmp_path / f"kept-{node}").rename(tmp_path / f"node-{node}/step-5")
    (tmp_path / "node-1/step-6/zarr.json").unlink()
    assert outcome(tmp_path, "fsdp", [0, 1])[0] == (5, True)


@pytest.mark.parametrize(
    ("kind", "nodes", "options"), [("fsdp", [0, 1], {}), ("ddp", [0, 0, 1, 1], {"every": 100, "forced": 4})]
)
def test_a_step_that_never_reached_the_run_directory_is_put_together_from_the_nodes(
    tmp_path, kind, nodes, options
):
    begin(tmp_path, kind, nodes, {"cut_off": 4} | options)
    assert steps_in(tmp_path / "run") == []
    assert run(len(nodes), train, tmp_path, kind, nodes, 6)[0][:2] == ((6, True), [])
    gpuckpt.verify(tmp_path / "run" / "step-4")
    for node in set(nodes):
        shutil.rmtree(tmp_path / f"node-{node}")
    assert outcome(tmp_path, kind, nodes) == ((4, False), [])


def save_with_one_node_full(folder):
    import torch.distributed as dist

    with (
        mock.patch.object(logging.getLogger("gpuckpt"), "warning") as warning,
        refusing(folder / "node-1"),
        managed(folder, [0, 1]) as manager,
    ):
        for step in range(1, 10):
            manager.save(step, {"all": state_at(step), "own": gpuckpt.PerRank(state_at(dist.get_rank()))})
    return manager.steps(), [call.args[-1] for call in warning.call_args_list]


def test_one_full_node_fails_no_rank(tmp_path):
    (steps, (warning,)), other = run(2, save_with_one_node_full, tmp_path)
    assert steps == [4, 8] and other == (steps, []) and "rank 1" in warning and "No space" in warning
    gpuckpt.verify(tmp_path / "run" / "step-8")
    assert steps_in(tmp_path / "node-0") == steps_in(tmp_path / "node-1") == []


def save_unequal_replicas(folder, step):
    import torch.distributed as dist

    with managed(folder, [0, 1]) as manager:
        manager.save(step, state_at(dist.get_rank()))


@pytest.mark.parametrize("step", [3, 4], ids=["local", "both"])
def test_replicas_that_differ_are_saved_nowhere(tmp_path, step):
    assert all(
        isinstance(it, gpuckpt.UnsupportedStateError)
        for it in errors(2, save_unequal_replicas, tmp_path, step)
    )
    assert not list(tmp_path.glob("*/step-*/zarr.json"))


def keep_rank_0s_buffers(folder, value):
    import torch
    import torch.distributed as dist

    layers = torch.nn.Linear(2000, 2), torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2000)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    with managed(folder, [0, 1]) as manager:
        for layer in layers[1:]:
            layer.running_mean.fill_(value + dist.get_rank())
        if not (status := manager.restore_latest(model)):
            manager.save(1, model)
    return status and status.local, [layer.running_mean[-1].item() for layer in layers[1:]]


def test_buffers_that_differ_between_nodes_come_back_as_rank_0s(tmp_path):
    run(2, keep_rank_0s_buffers, tmp_path, 5)
    assert run(2, keep_rank_0s_buffers, tmp_path, 0) == [(True, [5, 5])] * 2


def resume_with_no_group(folder):
    CheckpointManager(folder / "run", every=5, local=folder / "local").restore_latest(state_at(0))


def test_ranks_may_not_resume_each_by_itself(tmp_path):
    assert all("local= needs group=" in str(error) for error in errors(2, resume_with_no_group, tmp_path))


def save_within_a_budget(folder):
    import time

    import torch.distributed as dist

    with (
        mock.patch("torch.distributed.all_reduce", side_effect=AssertionError),
        CheckpointManager(folder, overhead=0.5, group=dist.group.WORLD) as manager,
    ):
        saved, step = [], 0
        while len(saved) < 3:
            time.sleep(0.002 * (1 + 4 * dist.get_rank()))
            if manager.save(step := step + 1, state_at(step)):
                saved.append(step)
    return saved, manager.steps()


def test_ranks_of_different_pace_agree_on_the_steps_of_a_budget(tmp_path):
    (saved, steps), other = run(2, save_within_a_budget, tmp_path)
    assert saved == steps and other == (saved, steps)
