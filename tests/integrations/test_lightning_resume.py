"""A resumed Lightning run ends bit for bit as an unbroken one."""

import os
import tempfile

import pytest

from tests.conftest import FULL
from tests.integrations.warm import benchmark, killed, on_ranks, slow

RIG = "lightning_rig"


@pytest.mark.parametrize("last", [True, "link"])
@pytest.mark.parametrize("every", [2, 4], ids=["mid-epoch", "epoch"])
def test_a_run_killed_during_a_save_resumes_from_the_one_before(rig, tmp_path, every, last):
    def keeping():
        when = {"every_n_train_steps": 2} if every == 2 else {}
        return rig.keeping(save_last=last, **when)

    killed(rig.fit, keeping(), rig.crash_while_saving(8), kind="stateful")
    assert rig.names() == ["last.ckpt", f"step={8 - every}.ckpt"]
    assert rig.step_in("run/last.ckpt") == 8 - every
    resumed = rig.fit(again := keeping(), resume="last", kind="stateful")
    rig.assert_resumed(rig.fit(kind="stateful"), resumed, 8 - every)
    assert rig.step_in(again.last_model_path) == 12
    assert rig.names() == ["last.ckpt", "step=12.ckpt"]
    assert not [name for name in os.listdir("run") if name.startswith(".")]


def test_a_resume_from_the_first_checkpoint_keeps_the_name_of_its_link(rig, tmp_path):
    for epochs in (1, 2):
        rig.fit(rig.keeping(save_last="link"), resume="last" if epochs == 2 else None, max_epochs=epochs)
    assert rig.names() == ["last.ckpt", "step=8.ckpt"] and rig.step_in("run/last.ckpt") == 8


def test_a_resume_clears_what_a_killed_save_left_under_a_name_that_never_comes_again(rig, tmp_path):
    killed(rig.fit, rig.keeping(), rig.crash_while_saving(8))
    assert len(os.listdir("run")) > 1
    rig.fit(rig.keeping(filename="other"), resume="run/step=4.ckpt", max_epochs=2)
    assert sorted(os.listdir("run")) == ["other.ckpt", "step=4.ckpt"]


WHEN = {
    "step": {"every_n_train_steps": 1},
    "validation": {"save_on_train_epoch_end": False},
    "epoch": {"save_on_train_epoch_end": True},
}
SETUPS = {
    "epochs": {},
    "steps": {"max_epochs": -1, "max_steps": 11},
    "validating": {"limit_val_batches": 2},
    "steps-validating-often": {
        "max_epochs": -1,
        "max_steps": 11,
        "limit_val_batches": 2,
        "val_check_interval": 2,
    },
    "reloading": {"reload_dataloaders_every_n_epochs": 1},
}
KINDS = ("plain", "stateful", "generator", "workers", "stateful-workers")
CASES = [
    (kind, when, setup)
    for kind in KINDS
    for when in WHEN
    for setup in SETUPS
    if when != "validation" or "validating" in setup
]


@pytest.mark.parametrize(
    ("kind", "when", "setup"),
    CASES if FULL else [*CASES[::7], ("stateful", "step", "steps-validating-often")],
)
def test_resume_is_exact_from_every_kind_of_checkpoint(rig, tmp_path, kind, when, setup):
    options = {"kind": kind, **SETUPS[setup]}
    whole = rig.fit(rig.keeping(save_top_k=-1, **WHEN[when]), **options)
    steps = [step for step in ((6, 8) if "stateful" in kind else (8,)) if f"step={step}.ckpt" in rig.names()]
    assert steps
    for step in steps:
        rig.assert_resumed(whole, rig.fit(resume=f"run/step={step}.ckpt", **options), step)


def test_a_stock_checkpoint_resumes_and_is_then_replaced_and_rotated(rig, tmp_path):
    rig.fit(rig.keeping(save_last=True), stock=True, max_epochs=1)
    assert os.path.isfile("run/last.ckpt") and os.path.isfile("run/step=4.ckpt")
    resumed = rig.fit(rig.keeping(save_last=True), resume="last")
    rig.assert_resumed(rig.fit(), resumed, 4)
    assert "step=4.ckpt" not in rig.names() and "step=8.ckpt" not in rig.names()
    assert os.path.isdir("run/step=12.ckpt")


def test_a_checkpoint_without_random_state_gives_a_warning(rig, tmp_path):
    rig.trainer(rig.keeping(), max_epochs=1).fit(rig.Net(), rig.loader())
    with pytest.raises(UserWarning, match="saved without RNGCallback"):  # as warnings are errors
        rig.fit(resume="run/step=4.ckpt")


def test_a_checkpoint_from_inside_an_accumulation_gives_a_warning(rig, tmp_path):
    options = {"kind": "stateful", "accumulate_grad_batches": 3, "max_epochs": 2}
    save = rig.LambdaCallback(
        on_train_batch_end=lambda run, *args: run.current_epoch or run.save_checkpoint(f"{args[-1]}.ckpt")
    )
    whole = rig.fit(save, **options)
    for batch, step in ((2, 1), (3, 2)):
        rig.assert_resumed(whole, rig.fit(resume=f"{batch}.ckpt", **options), step)
    with pytest.raises(UserWarning, match="partly accumulated"):
        rig.fit(resume="1.ckpt", **options)


def test_evaluating_a_checkpoint_leaves_a_later_fit_its_own_seed(rig, tmp_path):
    rig.fit(rig.keeping(), max_epochs=1)
    run = rig.trainer(rig.RNGCallback(), max_epochs=1, limit_val_batches=1, num_sanity_val_steps=0)
    run.validate(rig.Net(), rig.loader(), ckpt_path="run/step=4.ckpt", verbose=False)
    rig.random.seed(0), rig.np.random.seed(0), rig.torch.manual_seed(0)
    run.fit(net := rig.Net(), rig.loader(), rig.loader())
    assert net.losses == rig.fit(max_epochs=1)[0]


DDP = {"strategy": "ddp", "devices": 2, "kind": "stateful"}


@pytest.mark.parametrize("every", [2, 4], ids=["mid-epoch", "epoch"])
def test_each_ddp_rank_resumes_with_its_own_random_state(rig, tmp_path, every):
    def keeping():
        return rig.keeping(save_last="link", **({"every_n_train_steps": 2} if every == 2 else {}))

    def resume():
        resumed = rig.fit(callback := keeping(), resume="last", **DDP)
        assert rig.step_in(callback.best_model_path) == 12  # which rank 0 alone wrote, a moment ago
        return resumed

    whole = on_ranks(2, rig.fit, **DDP)
    assert whole[0][0] != whole[1][0]
    assert on_ranks(2, rig.fit, keeping(), rig.crash_while_saving(8), **DDP) == [9, 9]
    for unbroken, resumed in zip(whole, on_ranks(2, resume), strict=True):
        rig.assert_resumed(unbroken, resumed, 8 - every)
    with pytest.raises(UserWarning, match="saved by 2 ranks, and there are 1"):
        rig.fit(resume="run/step=12.ckpt", max_epochs=4)


@pytest.mark.parametrize("kind", KINDS if FULL else ["stateful-workers"])
def test_ddp_resumes_exactly_from_the_checkpoint_of_a_resumed_run(rig, tmp_path, kind):
    def runs():
        options = DDP | {"kind": kind}
        whole = rig.fit(rig.keeping(dirpath="0", save_top_k=-1, every_n_train_steps=1), **options)
        for turn, step in enumerate((1, 2, 6) if "stateful" in kind else (4, 8)):
            keeping = rig.keeping(dirpath=str(turn + 1), save_top_k=-1, every_n_train_steps=2)
            rig.assert_resumed(whole, rig.fit(keeping, resume=f"{turn}/step={step}.ckpt", **options), step)

    assert on_ranks(2, runs) == [None, None]


def test_every_ddp_rank_can_read_the_checkpoints_when_training_ends(rig, tmp_path):
    def run():
        seen, keeping = [], rig.keeping()
        rig.Net.on_train_end = lambda _: seen.append(rig.step_in(keeping.best_model_path))
        with slow():
            rig.fit(keeping, max_epochs=1, **DDP)
        return seen

    assert on_ranks(2, run) == [[4], [4]]


def test_a_launcher_gets_the_weights_back_from_its_workers(rig, tmp_path):
    tempfile.tempdir = str(tmp_path)
    run = rig.trainer(callback := rig.keeping(), strategy="ddp_fork", devices=2, max_epochs=1)
    run.fit(net := rig.Net(), rig.loader())
    saved = rig.load_from_checkpoint(rig.Net, callback.best_model_path)
    rig.torch.testing.assert_close(net.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_the_benchmark_runs_every_contender(rig, tmp_path):
    assert benchmark("lightning") == ["stock", "AsyncCheckpointIO", "gpuckpt"]
