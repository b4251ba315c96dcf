"""`overlap=True` on a full GPU. The models and optimizers are PyTorch's own, on the stand-in's memory."""

import copy
import errno
import threading

import numpy as np
import pytest
import torch

import gpuckpt
from gpuckpt._adapters import overlap
from tests.disk import failing, held_back
from tests.gpu.standin import CALLER, DRAIN
from tests.gpu.states import (
    KIB,
    MIB,
    Interface,
    downloads,
    holds,
    noise,
    saved,
    saver,
    scribble,
    until,
    upload,
)
from tests.gpu.tensors import as_array, computing, move, step_on, torch_on

HOST = 1 * MIB
VALUES = {"a": noise(0, (90_000,)), "b": noise(1, (300, 200)).T, "small": noise(2, (100,))}


@pytest.fixture(autouse=True)
def full_gpu(gpu, monkeypatch):
    gpu.fill_up()
    monkeypatch.setattr(overlap, "LEAST_UNCLAIMED_BYTES", 64 * KIB)
    monkeypatch.setattr("gpuckpt._core.buffers.BUFFER_BYTES", 64 * KIB)
    with torch_on(gpu):
        yield


class Training:
    """The forward pass changes buffers and an EMA, and the step changes the parameters."""

    def __init__(self, gpu, kind=torch.optim.AdamW, **options):
        torch.manual_seed(0)
        self.gpu = gpu
        self.model = torch.nn.Sequential(torch.nn.Linear(150, 200), torch.nn.BatchNorm1d(200))
        self.ema = torch.zeros(200, 150)
        self.optimizer = kind(self.model.parameters(), lr=0.1, **options)
        self._backward()
        self.optimizer.step()
        self.state = {"model": self.model, "optimizer": self.optimizer, "ema": self.ema}
        kept = [own for each in self.optimizer.state.values() for own in each.values() if own.dim()]
        move(gpu, [*self.model.parameters(), *self.model.buffers(), self.ema, *kept])
        step_on(gpu, self.optimizer)

    def _backward(self):
        self.optimizer.zero_grad()
        self.model(torch.randn(8, 150)).sin().sum().backward()
        self.ema.lerp_(self.model[0].weight.detach(), 0.5)

    def backward(self):
        with computing(self.gpu):
            self._backward()

    def plain(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict(), "ema": self.ema}

    def values(self):
        with computing(self.gpu):
            return copy.deepcopy(self.plain())


def assert_holds(path, values):
    loaded = gpuckpt.load(path)
    torch.testing.assert_close(loaded["ema"], values["ema"], rtol=0, atol=0)
    torch.testing.assert_close(dict(loaded["model"]), dict(values["model"]), rtol=0, atol=0)
    found, wanted = (list(each["optimizer"]["state"].values()) for each in (loaded, values))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(torch.optim.AdamW, {}), (torch.optim.AdamW, {"fused": True}), (torch.optim.SGD, {"momentum": 0.9})],
)
@pytest.mark.parametrize("form", ["objects", "plain dicts"])
def test_training_goes_on_beside_the_copy_and_the_checkpoint_is_of_the_call(
    gpu, tmp_path, kind, options, form
):
    training, wanted = Training(gpu, kind, **options), []
    with saver(HOST) as own, gpu.lazy_drains():
        for step in range(2):
            wanted.append(training.values())
            state, flag = (
                (training.state, True) if form == "objects" else (training.plain(), training.optimizer)
            )
            own.save_async(tmp_path / str(step), state, overlap=flag)
            before = downloads(gpu)
            training.backward()
            assert downloads(gpu) == before
            training.optimizer.step()
            assert downloads(gpu) > before, "the parameters should have left only now"
    assert not torch.equal(wanted[0]["model"]["0.weight"], wanted[1]["model"]["0.weight"])
    for step in range(2):
        assert_holds(tmp_path / str(step), wanted[step])


def test_a_manager_overlaps_every_save(gpu, tmp_path):
    training, wanted = Training(gpu), {}
    with (
        saver(HOST) as own,
        gpuckpt.CheckpointManager(tmp_path, saver=own, every=2, overlap=True) as manager,
        gpu.lazy_drains(),
    ):
        for step in range(1, 5):
            wanted[step] = training.values()
            pending = manager.save(step, training.state)
            training.backward()
            before = downloads(gpu)
            training.optimizer.step()
            assert pending is None or downloads(gpu) > before
    for step in (2, 4):
        assert_holds(tmp_path / f"step-{step}", wanted[step])


def test_a_torn_snapshot_reaches_neither_a_local_tier_nor_its_run_directory(gpu, tmp_path):
    training, options = Training(gpu), {"every": 1, "local": tmp_path / "local", "overlap": True}
    sound = training.values()
    with saver(HOST) as own, gpuckpt.CheckpointManager(tmp_path / "run", saver=own, **options) as manager:
        manager.save(1, training.state).wait()
        with gpu.lazy_drains():
            pending = manager.save(2, training.state)
            with computing(gpu):
                training.model[0].weight.data.view(torch.int32).view(-1)[-1] ^= 1
        with pytest.raises(gpuckpt.CheckpointError, match="changed while overlap=True"):
            pending.wait()
    for place in ("local", "run"):
        assert_holds(tmp_path / place, sound)
    assert gpu.machine.violations and all("training" in text for text in gpu.machine.violations)
    gpu.machine.violations.clear()


@pytest.mark.parametrize("where", ["first", "last"])
def test_a_write_through_data_fails_the_save_by_its_key_and_leaves_the_old_checkpoint(gpu, tmp_path, where):
    training = Training(gpu)
    old = training.values()
    with saver(HOST) as own:
        own.save(tmp_path / "a", training.state)
        with gpu.lazy_drains():
            pending = own.save_async(tmp_path / "a", training.state, overlap=True, overwrite=True)
            with computing(gpu):
                training.model[0].weight.data.view(torch.int32).view(-1)[-(where == "last")] ^= 1
        with pytest.raises(gpuckpt.CheckpointError, match=r"changed while overlap=True.*fence\(\)") as caught:
            pending.wait()
        assert str(caught.value).split("overlap:")[-1].split() == ["model/0.weight"]
        assert_holds(tmp_path / "a", old)
        assert [path.name for path in tmp_path.iterdir()] == ["a"]
        training.optimizer.step()
        own.save_async(tmp_path / "b", training.state, overlap=True)
    assert_holds(tmp_path / "b", training.values())
    # The stand-in has seen the same race.
    assert gpu.machine.violations and all("training" in text for text in gpu.machine.violations)
    gpu.machine.violations.clear()


@pytest.mark.parametrize("options", [{}, {"chunks": {"b": (64, 48)}}, {"compression": "zstd"}], ids=str)
@pytest.mark.parametrize("torn", [False, True])
def test_strided_and_tiled_tensors_are_refused_if_and_only_if_they_change(gpu, tmp_path, options, torn):
    state = upload(gpu, VALUES)
    with saver(HOST) as own:
        with gpu.lazy_drains():
            pending = own.save_async(tmp_path / "a", state, overlap=True, **options)
            scribble({"small": state["small"]})
            if torn:
                state["b"].set(np.roll(VALUES["b"], 1, axis=0))  # the same words, in other places
                gpu.machine.settle()
        if torn:
            with pytest.raises(gpuckpt.CheckpointError, match=r"without overlap:\s+b$"):
                pending.wait()
            assert not list(tmp_path.iterdir())
        else:
            pending.wait()
            saved(tmp_path / "a", VALUES)


def test_the_call_waits_neither_for_the_link_nor_for_the_disk(gpu, tmp_path):
    state = upload(gpu, VALUES)
    with saver(HOST) as own:
        own.save(tmp_path / "warm", state)
        gpu.calls.clear()
        with held_back():
            with gpu.holding():
                pending = own.save_async(tmp_path / "a", state, overlap=True)
            assert not {"cuEventSynchronize", "cuStreamSynchronize"} & set(gpu.names(CALLER))
            pending.fence()
            scribble(state, gpu.new_stream(0))
            assert not pending.done()
    saved(tmp_path / "a", VALUES)


def test_with_room_on_the_gpu_nothing_is_left_for_later_once_the_buffers_are_pinned(gpu, tmp_path):
    gpu.others = 0
    with saver(HOST) as own:
        state = upload(gpu, VALUES)
        with gpu.holding():
            first = own.save_async(tmp_path / "a", state, overlap=True)
            assert gpu.names().count("cuMemHostRegister") == 2, "only the table's and the small tensor's"
        first.wait()
        with gpu.holding():
            own.save_async(tmp_path / "b", state, overlap=True).fence()
            scribble(state)
    saved(tmp_path / "a", VALUES)
    saved(tmp_path / "b", VALUES)


def test_a_restore_in_the_window_waits_until_the_tensors_have_left(gpu, tmp_path):
    training = Training(gpu)
    old = training.values()
    with saver(HOST) as own:
        own.save(tmp_path / "old", training.state)
        training.backward()
        training.optimizer.step()
        new = training.values()
        with gpu.lazy_drains():
            own.save_async(tmp_path / "new", training.state, overlap=True)
            gpuckpt.restore(tmp_path / "old", training.model, prefix="model")
    assert_holds(tmp_path / "new", new)
    weight = training.model[0].weight
    holds({"w": as_array(gpu, weight)}, {"w": old["model"]["0.weight"].numpy()})


@pytest.mark.parametrize("kind", ["frozen", "not the optimizer's", "a subclass"])
def test_only_what_an_optimizer_updates_is_left_for_later(gpu, tmp_path, kind):
    cls = type("Tagged", (torch.nn.Parameter,), {}) if kind == "a subclass" else torch.nn.Parameter
    weight, other = cls(torch.from_numpy(VALUES["a"].copy()), kind != "frozen"), torch.zeros(1)
    move(gpu, [weight])
    optimizer = torch.optim.SGD([other if kind == "not the optimizer's" else weight])
    with saver(HOST) as own, gpu.lazy_drains():
        own.save_async(tmp_path / "a", {"a": weight}, overlap=optimizer)
        assert bool(downloads(gpu, DRAIN)) == (kind != "a subclass")
    saved(tmp_path / "a", {"a": VALUES["a"]})


@pytest.mark.parametrize("way", ["a blocking save", "another library", "plain copies", "no overlap"])
def test_the_state_may_change_at_once_after(gpu, tmp_path, way):
    arrays = upload(gpu, VALUES)
    state = {key: Interface(own, 1) for key, own in arrays.items()} if way == "another library" else arrays
    with saver(HOST, 0 if way == "plain copies" else None) as own:
        if way == "a blocking save":
            own.save(tmp_path / "a", state, overlap=True)
        with gpu.lazy_drains():
            if way != "a blocking save":
                own.save_async(tmp_path / "a", state, overlap=way != "no overlap")
            scribble(arrays)
    saved(tmp_path / "a", VALUES)


def test_a_step_does_not_wait_for_a_save_that_is_not_overlapped(gpu, tmp_path):
    training = Training(gpu)
    wanted = training.values()
    with saver(HOST, 1 * MIB) as own, gpu.holding():
        own.save_async(tmp_path / "a", training.state, overlap=True)
        training.optimizer.step()
    assert_holds(tmp_path / "a", wanted)


def test_with_too_little_host_staging_the_step_waits_for_the_disk_and_then_goes_on(gpu, tmp_path):
    training = Training(gpu, torch.optim.SGD, momentum=0.9)
    del training.state["ema"]
    with saver(128 * KIB) as own:
        with held_back() as waiting:
            pending = own.save_async(tmp_path / "a", training.state, overlap=True)
            assert waiting.wait(60)
            until(lambda: downloads(gpu, DRAIN) >= 4)
            (step := threading.Thread(target=training.optimizer.step)).start()
            step.join(0.05)
            assert step.is_alive()
        step.join()
        pending.wait()


def test_a_full_disk_fails_the_save_and_does_not_hold_the_step(gpu, tmp_path):
    training = Training(gpu)
    del training.state["ema"]
    with (
        saver(256 * KIB) as own,
        failing(errno.ENOSPC),
        pytest.raises(gpuckpt.StorageError, match="No space"),
    ):
        with gpu.lazy_drains():
            pending = own.save_async(tmp_path / "a", training.state, overlap=True)
            training.optimizer.step()
        pending.wait()
    assert not list(tmp_path.iterdir())
    gpu.check_nothing_is_held()


def test_an_incremental_save_is_overlapped_too(gpu, tmp_path):
    state = upload(gpu, VALUES)
    with saver(HOST) as own:
        own.save(tmp_path / "a", state)
        with gpu.lazy_drains():
            pending = own.save_async(tmp_path / "b", state, overlap=True, base=tmp_path / "a")
            pending.fence()
            scribble(state)
    assert pending.wait().bytes_written < 16 * KIB
    saved(tmp_path / "b", VALUES)
