"""No CUDA failure is silent, hangs, or leaves a wrong checkpoint."""

import ctypes
import errno
import sys
from itertools import count

import numpy as np
import pytest

import gpuckpt
from gpuckpt._adapters import overlap
from gpuckpt._cuda import driver
from tests.conftest import FULL
from tests.disk import failing
from tests.gpu.standin import CALLER, DRAIN, stand_in
from tests.gpu.states import KIB, Interface, blanks, holds, saved, saver, scribble, upload, weights

VALUES = weights(kib=160)  # more than the ring holds
STEP = 1 if FULL else 3
FAULTS = {
    "once": {},
    "a dead context": {"sticky": True},
    "Ctrl-C": {"error": KeyboardInterrupt()},
}


def small_saver(device=128 * KIB):
    return saver(host=128 * KIB, device=device)


@pytest.mark.parametrize(
    ("way", "thread", "fault"),
    [
        *(("ring", CALLER, fault) for fault in FAULTS),
        ("ring", DRAIN, "once"),
        ("ring", DRAIN, "a dead context"),
        ("loan", CALLER, "once"),
        ("loan", DRAIN, "once"),
        ("overlap", CALLER, "once"),
        ("overlap", DRAIN, "once"),
        ("plain copies", CALLER, "once"),
    ],
)
def test_whichever_call_of_a_save_fails_it_is_reported_and_the_next_save_is_sound(
    tmp_path, monkeypatch, way, thread, fault
):
    monkeypatch.setattr(overlap, "LEAST_UNCLAIMED_BYTES", 16 * KIB)
    device = {"loan": None, "plain copies": 0}.get(way, 128 * KIB)
    for skip in count(0, STEP):
        path = tmp_path / str(skip)
        with stand_in(skip) as gpu, saver(256 * KIB, device) as own:
            gpu.scale_down()
            own.save_async(tmp_path / "earlier", upload(gpu, weights(9, kib=8)), overwrite=True).wait()
            state = upload(gpu, VALUES)
            failed = gpu.fail(None, skip=skip, thread=thread, **FAULTS[fault])
            try:
                pending = own.save_async(path, state, overlap=way == "overlap")
                pending.fence()
                pending.wait()
            except (gpuckpt.DeviceError, KeyboardInterrupt):
                assert failed
                assert not path.exists()
            else:
                assert all(call.name in ("cuMemHostRegister", "cuMemHostUnregister") for call in failed)
                saved(path, VALUES)
            gpu.hooks.clear()
            assert not gpu.allocator.lent
            if gpu.machine.dead:
                continue
            gpu.allocator.empty_cache()
            scribble(state)
            with gpu.on(gpu.new_stream(0)):
                own.save_async(tmp_path / "next", upload(gpu, weights(5, kib=8)), overwrite=True).wait()
            saved(tmp_path / "next", weights(5, kib=8))
        if not failed:
            break
    assert skip > 5 and bool(gpu.allocator.requests) == (way == "loan")


@pytest.mark.parametrize("fault", FAULTS)
def test_whichever_call_of_a_restore_fails_it_is_reported(tmp_path, fault):
    with saver() as own:
        own.save(tmp_path / "a", VALUES)
    for skip in count(0, STEP):
        with stand_in(skip) as gpu:
            gpuckpt.restore(tmp_path / "a", target := blanks(gpu, VALUES))
            scribble(target)
            failed = gpu.fail(None, skip=skip, **FAULTS[fault])
            try:
                gpuckpt.restore(tmp_path / "a", target)
            except (gpuckpt.DeviceError, KeyboardInterrupt):
                assert failed
            else:
                assert all(call.name in ("cuMemHostRegister", "cuMemHostUnregister") for call in failed)
                gpu.hooks.clear()  # or a fault that no call has met would strike the clean-up
                holds(target, VALUES)
        if not failed:
            break
    assert skip > 10


@pytest.mark.parametrize(
    ("thread", "call", "device"),
    [
        (DRAIN, "cuEventSynchronize", 128 * KIB),
        (DRAIN, "cuLaunchKernel", 128 * KIB),
        (DRAIN, "cuMemcpyDtoHAsync", 128 * KIB),
        (CALLER, "cuMemcpyDtoHAsync", 0),
        (CALLER, "cuStreamIsCapturing", None),
        (CALLER, "cuMemAlloc", None),
    ],
)
def test_a_dead_context_fails_the_save_and_leaves_the_old_checkpoint(gpu, tmp_path, thread, call, device):
    old, state = weights(7, kib=8), upload(gpu, VALUES)
    with small_saver(device) as own:
        own.save(tmp_path / "a", upload(gpu, old))
        gpu.fail(call, thread=thread, sticky=True)
        with pytest.raises(
            gpuckpt.DeviceError, match=r"error 700 \(CUDA_ERROR_ILLEGAL_ADDRESS\).*CUDA_LAUNCH_BLOCKING"
        ):
            own.save_async(tmp_path / "a", state, overwrite=True).wait()
        own.save(tmp_path / "host", VALUES)  # it would hang if a buffer had been lost
    saved(tmp_path / "a", old)
    saved(tmp_path / "host", VALUES)


def test_a_host_state_is_saved_after_cuda_has_failed(gpu, tmp_path):
    upload(gpu, VALUES)
    gpu.machine.dead = True
    with saver() as own:
        own.save(tmp_path / "a", VALUES)
    saved(tmp_path / "a", VALUES)


def test_a_failure_on_one_gpu_stops_the_drain_of_another(gpu, tmp_path):
    state = [upload(gpu, VALUES, device) for device in range(2)]
    with small_saver() as own:
        own.save(tmp_path / "warm", state)
        gpu.fail("cuMemcpyHtoDAsync", skip=1)
        with pytest.raises(gpuckpt.DeviceError):
            own.save_async(tmp_path / "a", state)
        own.save(tmp_path / "a", state[0])
    saved(tmp_path / "a", VALUES)
    gpu.check_nothing_is_held()


@pytest.mark.parametrize("device", [None, 128 * KIB, 0])
def test_a_full_disk_stops_the_packs_and_the_next_save_works(gpu, tmp_path, device):
    gpu.scale_down()
    values = weights(kib=1024)
    state = upload(gpu, values)
    with small_saver(device) as own:
        with failing(errno.ENOSPC), pytest.raises(gpuckpt.StorageError):
            own.save_async(tmp_path / "a", state).wait()
        cut_short = gpu.names().count("cuEventSynchronize")
        own.save_async(tmp_path / "a", state).wait()
        assert gpu.names().count("cuEventSynchronize") > 2 * cut_short
    saved(tmp_path / "a", values)
    gpu.check_nothing_is_held()


@pytest.mark.parametrize("stream", ["its own", "the default"])
def test_a_save_or_restore_during_a_graph_capture_is_refused_before_any_work(gpu, tmp_path, stream):
    state = upload(gpu, VALUES)
    with saver() as own:
        own.save(tmp_path / "a", VALUES)
        if stream == "its own":
            gpu.thread.streams = {0: gpu.new_stream(0)}
            gpu.streams[gpu.current_stream(0)].capturing = True
        else:
            gpu.capturing_a_blocking_stream = True
        with pytest.raises(gpuckpt.DeviceError, match="cannot save while a CUDA graph is being captured"):
            own.save_async(tmp_path / "b", state)
        with pytest.raises(gpuckpt.DeviceError, match="cannot restore while a CUDA graph"):
            gpuckpt.restore(tmp_path / "a", state)
    assert set(gpu.names()) == {"cuStreamIsCapturing"}
    assert not (tmp_path / "b").exists()


def test_another_librarys_tensors_are_saved_and_restored_without_cupy(gpu, tmp_path, monkeypatch):
    arrays = upload(gpu, VALUES)
    state = {key: Interface(array, None) for key, array in arrays.items()}
    with monkeypatch.context() as patch, saver() as own:
        patch.setitem(sys.modules, "cupy", None)
        own.save(tmp_path / "a", state)
        scribble(arrays)
        gpuckpt.restore(tmp_path / "a", state)
    holds(arrays, VALUES)


def test_without_a_driver_the_error_says_so(gpu, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, saver() as own:
        patch.setattr(driver.ctypes, "PyDLL", lambda name: ctypes.CDLL(str(tmp_path / name)))
        with pytest.raises(gpuckpt.DeviceError, match="driver could not be loaded"):
            own.save_async(tmp_path / "a", gpu.array(np.zeros(3)))


def test_a_device_that_does_not_exist_is_an_error(gpu):
    with pytest.raises(gpuckpt.DeviceError, match="cuDeviceGet with error 101"):
        driver.handoff_stream(2)


def test_the_handoff_stream_is_one_for_each_device_and_never_the_default(gpu):
    streams = [driver.handoff_stream(device) for device in (0, 1, 0)]
    assert streams[0] == streams[2]
    assert [gpu.streams[stream].device for stream in streams] == [0, 1, 0]


def test_a_host_address_offered_as_a_gpus_is_refused_before_any_kernel_sees_it(gpu, tmp_path):
    host, tensor = np.zeros(3), Interface(gpu.array(np.zeros(3)), None)
    tensor.__cuda_array_interface__["data"] = host.ctypes.data, False
    with saver() as own, pytest.raises(gpuckpt.DeviceError, match="CUDA does not know it"):
        own.save(tmp_path / "a", tensor)
