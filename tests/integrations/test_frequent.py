"""`local=` and `overhead=` in Lightning, Transformers and Accelerate."""

import os
import shutil
import time
from functools import partial
from glob import glob

import pytest

import gpuckpt
from gpuckpt._write.pending import running
from tests.disk import data_files, flip
from tests.integrations.warm import die, killed, on_ranks

lightning = pytest.mark.parametrize("rig", ["lightning_rig"], indirect=True)
transformers = pytest.mark.parametrize("rig", ["transformers_rig"], indirect=True)
accelerate = pytest.mark.parametrize("rig", ["accelerate_rig"], indirect=True)


def settle(step=None, dying_at=-1):
    """Let each save end before the next step, so that none is passed over for another."""
    for pending in running():
        pending.wait()
    gpuckpt.integrations._queue.wait_for_all()
    if step == dying_at:
        if "RANK" in os.environ:
            import torch.distributed

            torch.distributed.barrier()
        die()


def own_node():
    return f"node-{os.environ.get('RANK', 0)}"


def fit(rig, dying_at=-1, resume=None, **options):
    plugin = rig.CheckpointIO(**options or {"local": own_node()})
    steps = rig.LambdaCallback(on_train_batch_start=lambda run, *_: settle(run.global_step, dying_at))
    return rig.fit(rig.keeping(save_last=True), steps, plugin=plugin, resume=resume, kind="stateful")


@lightning
@pytest.mark.parametrize("step", [2, 7])
def test_lightning_resumes_from_a_local_step(rig, tmp_path, step):
    killed(fit, rig, step)
    assert glob("node-0/step-*") == [f"node-0/step-{step}"]
    rig.assert_resumed(rig.fit(kind="stateful"), fit(rig, resume="last"), step)
    assert rig.names() == ["_local-tier", "last.ckpt", "step=12.ckpt"]
    # Its last local step is now older than the trainer's own checkpoint.
    assert fit(rig, resume="last")[0] == {}


@lightning
def test_lightning_under_ddp_hands_the_local_step_to_the_other_nodes(rig, tmp_path):
    whole = on_ranks(2, rig.fit, kind="stateful", strategy="ddp", devices=2)
    rig.fit = partial(rig.fit, strategy="ddp", devices=2)
    assert on_ranks(2, fit, rig, 6) == [9, 9]
    for own, resumed in zip(whole, on_ranks(2, fit, rig, resume="last"), strict=True):
        rig.assert_resumed(own, resumed, 6)


@lightning
def test_lightning_saves_last_within_a_budget(rig, tmp_path):
    plugin, seen = rig.CheckpointIO(overhead=0.9), set()

    def look(*_):
        settle()
        seen.update(map(rig.step_in, glob("run/last.ckpt")))

    keeping = rig.keeping(save_last=True, every_n_epochs=0)
    rig.fit(
        keeping, rig.LambdaCallback(on_train_batch_start=look), plugin=plugin, max_epochs=6, kind="stateful"
    )
    assert len(seen) > 1 and rig.names() == ["last.ckpt"]
    with pytest.raises(ValueError, match="save_last=True"):
        rig.fit(rig.keeping(), plugin=plugin)


@lightning
def test_lightning_refuses_a_loader_that_a_resume_would_start_again(rig, tmp_path):
    with pytest.raises(ValueError, match="StatefulDataLoader"):
        rig.fit(rig.keeping(save_last=True), plugin=rig.CheckpointIO(local="node"))
    assert glob("node/step-*") == []
    rig.fit(rig.keeping(save_last=True, every_n_train_steps=6), plugin=rig.CheckpointIO(local="node"))
    assert rig.step_in("run/last.ckpt") == 12


def train(rig, dying_at=-1, resume=None, **options):
    steps = rig.hooks(on_step_begin=lambda state: settle(state.global_step, dying_at))
    return rig.train(steps, resume=resume, extra={"local": own_node()}, save_steps=4, **options)


@transformers
@pytest.mark.parametrize(("step", "options"), [(3, {"adapted": True}), (7, {})], ids=["peft", "whole"])
def test_transformers_resumes_from_a_local_step(rig, tmp_path, step, options):
    killed(train, rig, step, **options)
    first = []
    note = rig.hooks(on_train_begin=lambda state: first.append(state.global_step))
    resumed = rig.train(note, resume=True, extra={"local": "node-0"}, save_steps=4, **options)
    assert first == [step]
    assert resumed == rig.train(stock=True, save_strategy="no", output_dir="whole", **options)


@transformers
def test_transformers_resumes_on_a_replaced_node(rig, tmp_path):
    whole = on_ranks(2, rig.train, stock=True, save_strategy="no", output_dir="whole")
    assert on_ranks(2, train, rig, 3) == [9, 9]
    shutil.rmtree("node-0")
    assert rig.steps() == [] and on_ranks(2, train, rig, resume=True) == whole


@transformers
@pytest.mark.parametrize("why", ["damaged", "not asked for", "another run"])
def test_transformers_passes_over_a_local_step_that_it_must_not_take(rig, tmp_path, why):
    killed(train, rig, 6)
    if why == "damaged":
        flip(data_files("node-0/step-6")[0], 0)
    elif why == "another run":
        os.remove("run/_local-tier")
    first = []
    note = rig.hooks(on_train_begin=lambda state: first.append(state.global_step))
    with pytest.warns(UserWarning, match=f"step-6 in .* is passed over.*{why}"):
        rig.train(note, resume="asked" not in why or "run/checkpoint-4", extra={"local": "node-0"})
    assert first == [4]


@transformers
def test_with_a_local_tier_transformers_starts_afresh_if_there_is_nothing_to_resume(rig, tmp_path):
    with pytest.warns(UserWarning, match="starts afresh"):
        train(rig, resume=True)
    assert rig.steps()[0] == 4


@transformers
def test_transformers_saves_within_a_budget(rig, tmp_path):
    told = []
    hooks = rig.hooks(on_save=lambda state: told.append(state.global_step))
    rig.train(hooks, extra={"overhead": 0.9}, save_strategy="no", max_steps=30, save_total_limit=2)
    assert len(told) > 1 and rig.steps() == told[-2:]


def after_each_step(run, dying_at=-1):
    run.accelerator.maybe_save_state(run.tally.step)
    settle(run.tally.step, dying_at)


@accelerate
@pytest.mark.parametrize("step", [2, 14])
def test_accelerate_resumes_from_a_local_step(rig, tmp_path, step):
    options = {"local": "node", "local_every": 2}
    whole = rig.Run(folder="whole").train(20, every=5)
    killed(lambda: rig.Run(**options).train(20, every=5, then=partial(after_each_step, dying_at=step)))
    resumed = rig.Run(1, **options)
    resumed.accelerator.load_state()
    assert resumed.tally.step == step
    assert resumed.train(20, every=5, then=after_each_step) == whole and rig.kept() == [0, 1, 2, 3]
    resumed.accelerator.end_training()
    assert glob("node/step-*") == ["node/step-18"]  # step 20 was saved once, by the loop itself


@accelerate
def test_accelerate_saves_within_a_budget(rig, tmp_path):
    rig.Run(overhead=0.9, limit=2).train(30, then=lambda run: (time.sleep(0.002), after_each_step(run)))
    assert len(rig.kept()) == 2


@accelerate
def test_accelerate_names_what_the_options_need(rig, tmp_path):
    with pytest.raises(ValueError, match="automatic_checkpoint_naming"):
        rig.Run(folder=None, overhead=0.01)
    with pytest.raises(ValueError, match=r"needs Accelerator\(local"):
        rig.Run().accelerator.maybe_save_state(1)
    accelerator = rig.Run(local="node").accelerator
    accelerator.register_save_state_pre_hook(print)
    with pytest.raises(ValueError, match="hooks"):
        accelerator.maybe_save_state(1)
