"""The manager for torchtitan, on Gloo ranks, with its own optimizers, schedulers and stock manager."""

import os
import signal
import warnings
from dataclasses import dataclass
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchtitan.components import checkpointer as stock
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer
from torchtitan.config import Configurable, OverrideConfig, apply_overrides

import gpuckpt
from gpuckpt.integrations.torchtitan import CheckpointManager
from tests.distributed.harness import Died, outcomes, run
from tests.distributed.models import build, whole
from tests.integrations.full_gpu import full_gpu, names


class Engine:
    """Calls its checkpointer as torchtitan's training engine does. That itself needs a GPU."""

    def __init__(self, folder, manager=CheckpointManager, seed=0, kind="fsdp", **settings):
        warnings.filterwarnings("ignore", "To get the last learning rate")  # from torchtitan's scheduler
        self.model, self.step = build(kind, seed)["model"], 0
        adam = AdamW.Config(pattern=".*", lr=0.01, fused=None)
        self.optimizers = OptimizersContainer.Config(optimizers=[adam]).build(model_parts=[self.model])
        self.schedulers = LRSchedulersContainer.Config(warmup_steps=3).build(
            optimizers=self.optimizers, training_steps=10
        )
        self.checkpointer = manager.Config(**{"interval": 2, "folder": str(folder)} | settings).build(
            model_parts=[self.model],
            optimizers=self.optimizers,
            lr_schedulers=self.schedulers,
            ema=None,
            extra_states={"train_state": self},
            sd_adapter=None,
        )

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]

    def train(self, steps, last=False):
        try:
            while self.step < steps:
                self.step += 1
                self.optimizers.zero_grad()
                batch = torch.rand(3, 7, generator=torch.Generator().manual_seed(self.step))
                self.model(batch).square().mean().backward()
                self.checkpointer.maybe_wait_for_staging()
                self.optimizers.step()
                self.schedulers.step()
                self.checkpointer.save(self.step, last_step=last and self.step == steps)
        finally:
            self.checkpointer.close()
        return self.weights()

    def weights(self):
        return np.concatenate([whole(it).ravel() for it in self.model.parameters()]).tolist()


def test_an_override_selects_it_and_keeps_the_recipes_settings():
    @dataclass(kw_only=True, slots=True)
    class Recipe(Configurable.Config):
        checkpointer: stock.CheckpointManager.Config

    recipe = Recipe(checkpointer=stock.CheckpointManager.Config(interval=7))
    chosen = [("gpuckpt.integrations.torchtitan.use_gpuckpt", {"compression": "zstd"})]
    apply_overrides(OverrideConfig(imports=chosen), recipe)
    assert recipe.checkpointer == CheckpointManager.Config(interval=7, compression="zstd", async_mode="async")


def unbroken(folder, steps):
    return Engine(folder, load_only=True).train(steps)


def resume(folder, steps, settings):
    engine = Engine(folder, seed=1, **settings)
    assert engine.checkpointer.load(settings.get("load_step", -1))
    return engine.step, engine.train(steps)


def killed(folder):
    engine = Engine(folder)
    save_async = gpuckpt.Saver.save_async

    def die(done, total):
        if done == total and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def doomed(saver, path, state, **options):
        if path.endswith("step-4"):
            options |= {"progress": die, "group": dist.new_group(timeout=timedelta(seconds=2))}
        return save_async(saver, path, state, **options)

    with (
        mock.patch.object(gpuckpt.Saver, "save_async", doomed),
        pytest.raises(gpuckpt.CheckpointError, match="rank 1 gave no sign"),
    ):
        engine.train(4)


def test_a_run_that_is_killed_in_a_save_resumes_on_another_world_size_bit_for_bit(tmp_path):
    assert outcomes(2, killed, tmp_path) == [None, Died(-signal.SIGKILL)]
    assert run(1, resume, tmp_path, 8, {"keep_latest_k": 2}) == [(2, run(2, unbroken, tmp_path, 8)[0])]
    assert sorted(os.listdir(tmp_path)) == ["step-6", "step-8"]
    assert gpuckpt.open(tmp_path).values_by_key["train_state/step"] == 8
    gpuckpt.verify(tmp_path)


def switch(folder):
    Engine(folder, stock.CheckpointManager).train(4)
    dist.barrier()
    if dist.get_rank() == 0:
        os.remove(folder / "step-4" / ".metadata")  # as a kill leaves it
    dist.barrier()
    assert resume(folder, 6, {}) == (2, expected := unbroken(folder, 6))
    assert resume(folder, 6, {"load_step": 4, "async_mode": "disabled"}) == (4, expected)
    # Going back must not look like a fresh start, after which the stock manager would delete our steps.
    engine = Engine(folder, stock.CheckpointManager)
    with pytest.raises(dcp.CheckpointException):
        engine.checkpointer.load()
    assert engine.checkpointer._is_valid_checkpoint(str(folder / "step-6"))
    engine.checkpointer.close()


def test_a_run_of_the_stock_manager_goes_on_in_our_format(tmp_path):
    run(2, switch, tmp_path)
    ours = {path.name: (path / "zarr.json").exists() for path in tmp_path.iterdir()}
    assert ours == {"step-2": False, "step-4": True, "step-6": True}


def export_and_fine_tune(folder):
    trained = Engine(folder / "run", export_dtype="bfloat16", compression="zstd").train(3, last=True)
    engine = Engine(folder / "next", seed=1, initial_load_path=str(folder / "run" / "step-3"))
    assert engine.checkpointer.load() and engine.step == 0
    assert engine.train(0) == torch.tensor(trained).bfloat16().tolist()


def test_the_last_step_is_the_model_alone_and_starts_another_run(tmp_path):
    run(2, export_and_fine_tune, tmp_path)
    last = gpuckpt.open(tmp_path / "run" / "step-3")
    assert last["0.weight"].dtype.name == "bfloat16" and not any("optimizer" in key for key in last)


def overlapped(folder, writes):
    engine = Engine(folder, kind="plain", interval=1)
    if writes:
        engine.model.register_forward_pre_hook(lambda model, _: model[0].weight.data.mul_(0.5).sum() and None)
    with full_gpu() as saves:
        engine.train(4)
    return names(saves, "beside_forward"), names(saves, "torn")


@pytest.mark.parametrize("writes", [False, True])
def test_saves_are_overlapped_unless_the_forward_pass_writes_to_a_parameter(tmp_path, writes):
    assert run(1, overlapped, tmp_path, writes) == [([] if writes else ["step-2", "step-3"], [])]


def with_a_local_tier(folder):
    settings = {"interval": 4, "local": str(folder / f"node-{dist.get_rank()}"), "local_every": 3}
    Engine(folder / "run", **settings, async_mode="disabled").train(7)
    assert resume(folder / "run", 8, settings) == (6, expected := unbroken(folder / "none", 8))
    assert resume(folder / "run", 8, settings) == (8, expected)


def test_a_run_resumes_from_each_nodes_local_step_until_its_own_is_newer(tmp_path):
    run(2, with_a_local_tier, tmp_path)
    assert sorted(os.listdir(tmp_path / "run")) == ["_local-tier", "step-4", "step-8"]


def within_a_budget(folder):
    engine = Engine(folder, interval=10**6, overhead=0.5)
    with mock.patch.object(engine.checkpointer, "close"):
        while len(list(folder.glob("step-*"))) < 2:
            engine.train(engine.step + 1)
    weights = engine.train(0)
    step, resumed = resume(folder, engine.step, {})
    return step > 1 and (step < engine.step or resumed == weights)


def test_a_budget_adds_checkpoints_that_resume(tmp_path):
    assert run(1, within_a_budget, tmp_path) == [True]
