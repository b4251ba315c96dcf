"""One snapshot of a GPU's tensors for both a local tier and the run directory."""

import errno
from contextlib import nullcontext

import pytest

import gpuckpt
from tests.gpu.standin import DRAIN
from tests.gpu.states import KIB, downloads, saved, saver, scribble, upload, weights
from tests.manager.runs import refusing, steps_in

VALUES = weights(kib=160)  # more than the ring holds
WAYS = {"ring": 128 * KIB, "loan": None, "plain copies": 0}


def managed(folder, own, **options):
    return gpuckpt.CheckpointManager(folder / "run", every=1, local=folder / "local", saver=own, **options)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("broken", [None, "local", "run"])
def test_each_place_gets_the_step_whatever_becomes_of_the_other(gpu, tmp_path, way, broken):
    gpu.scale_down()
    state = upload(gpu, VALUES)
    with saver(256 * KIB, WAYS[way]) as own, managed(tmp_path, own) as manager:
        manager.save(1, upload(gpu, weights(9, kib=8))).wait()
        with refusing(tmp_path / broken, errno.EIO) if broken else nullcontext():
            pending = manager.save(2, state)
            scribble(state)
            assert (pending.exception() is None) == (broken != "run")
            manager.wait()
    for place in {"local", "run"} - {broken}:
        saved(tmp_path / place / "step-2", VALUES)
    assert not broken or 2 not in steps_in(tmp_path / broken)
    assert not gpu.allocator.lent


def test_the_bytes_leave_the_gpu_once(gpu, tmp_path):
    state = upload(gpu, VALUES)
    with saver(device=128 * KIB) as own:
        own.save_async(tmp_path / "warm", state).wait()
        counts = [downloads(gpu)]
        own.save_async(tmp_path / "plain", state).wait()
        counts.append(downloads(gpu))
        with managed(tmp_path, own) as manager:
            manager.save(1, state)
    assert downloads(gpu) - counts[1] == counts[1] - counts[0] > 0


def test_a_failed_copy_commits_nowhere_and_is_raised_once(gpu, tmp_path):
    state = upload(gpu, VALUES)
    with saver(256 * KIB, 128 * KIB) as own, managed(tmp_path, own) as manager:
        gpu.fail("cuMemcpyDtoHAsync", skip=2, thread=DRAIN)
        with pytest.raises(gpuckpt.DeviceError):
            manager.save(1, state).wait()
        manager.wait()
        assert steps_in(tmp_path / "local") == manager.steps() == []
        manager.save(2, state)  # it would hang if a buffer had been lost
    saved(tmp_path / "run", VALUES)
