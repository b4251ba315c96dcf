"""JAX jobs of several processes, for test_jax_hosts.py. It takes a folder, then each job as NAME:SIZE.

Each process has two devices. They fork from this one, which has imported JAX and started none of it.
"""

import gpuckpt  # before JAX, so that JAX's exit handler is the first of the two to run

# isort: split
import gc
import json
import os
import shutil
import signal
import socket
import sys
import time
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src.distributed import global_state
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gpuckpt._adapters import dlpack
from gpuckpt._adapters import jax as jax_adapter
from gpuckpt._adapters.contract import use_device
from gpuckpt._core import native
from gpuckpt._distributed import jax_group
from tests.disk import at_each_write
from tests.gpu.standin import stand_in
from tests.gpu.states import saver

SMALL = np.arange(144, dtype=np.float32).reshape(12, 12)
LARGE = np.arange(3 << 18, dtype=np.int32).reshape(768, -1)
KEYS = np.arange(24, dtype=np.uint32).reshape(12, 2)
SPECS = [P(), P("host"), P("device"), P("host", "device"), P(("device", "host")), P(None, ("host", "device"))]
HOST_VALUES = {"epoch": 3, "name": "run", "table": np.arange(5)}


def mesh_of(devices):
    return Mesh(np.array(devices).reshape(-1, 2), ("host", "device"))


def spread(values, spec, mesh=None):
    sharding = NamedSharding(mesh or mesh_of(jax.devices()), spec)
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__, values.dtype)


def arrays(scale=1, turn=0):
    """`turn` gives each array another sharding."""
    devices, specs = jax.devices(), SPECS[turn:] + SPECS[:turn]
    mixed = mesh_of(devices[1:] + devices[:1])  # no row of it is one process's
    return {
        "small": [spread(scale * (SMALL + k), spec) for k, spec in enumerate(specs)],
        "mixed": [spread(scale * (SMALL - k), spec, mixed) for k, spec in enumerate(specs)],
        "large": [spread(scale * (LARGE + k), spec) for k, spec in enumerate(specs[:3])],
        "half": spread((scale * SMALL).astype(jax.numpy.bfloat16), specs[3]),
        "stage": spread(scale * SMALL, specs[2], mesh_of(devices[:2] if turn else devices[-2:])),
        "empty": spread(SMALL[:, :0], P("host")),
        "keys": jax.random.wrap_key_data(spread(scale * KEYS, P("device" if turn else "host"))),
        "key": jax.random.wrap_key_data(spread(scale * KEYS[1], P())),
    }


def assert_equal(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (a.dtype, a.shape, a.sharding) == (b.dtype, b.shape, b.sharding)
        if not isinstance(a.dtype, np.dtype):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        for one, other in zip(a.addressable_shards, b.addressable_shards, strict=True):
            np.testing.assert_array_equal(one.data, other.data, strict=True)


def barrier(name):
    global_state.client.wait_at_barrier(name, 120_000)


def save_every_sharding(folder, me):
    step = jax_adapter.alias(spread(np.array(7, np.int32), P()), mock.Mock(traits=(("weak_type", True),)))
    own = gpuckpt.PerRank({"position": me, "noise": jax.numpy.asarray(SMALL + me)})
    report = gpuckpt.save(folder / "all", arrays() | HOST_VALUES | {"step": step, "own": own}, group="jax")
    (folder / f"written-{me}").write_text(str(report.bytes_written))

    target = gpuckpt.PerRank({"position": -1, "noise": jax.numpy.asarray(SMALL - 1)})
    gpuckpt.restore(folder / "all", {"own": target}, strict=False, group="jax")
    assert target.value["position"] == me and np.array_equal(target.value["noise"], SMALL + me)


def save_arrays_that_share_memory_in_one_process_only(folder, me):
    first, other = (spread(SMALL * sign, P("host")) for sign in (1, -1))
    shards = [shard.data for shard in (other if me else first).addressable_shards]
    second = jax.make_array_from_single_device_arrays(SMALL.shape, first.sharding, shards)
    gpuckpt.save(folder / "shared", [first, second, first], group="jax")
    np.testing.assert_equal(
        gpuckpt.load(folder / "shared", framework="numpy"), [SMALL, np.r_[SMALL[:4], -SMALL[4:]], SMALL]
    )


def save_from_two_gpus_each(folder, me):
    def on_gpu(shard, dtype, views):
        device = shard.device.id % 2
        views.owners.append(array := gpu.array(np.asarray(shard), device))
        use_device(views, device, gpu.current_stream(device), None, synchronous=True)
        return dlpack.Memory(array.data.ptr, dtype, array.shape, array.strides, device, False)

    with stand_in() as gpu, mock.patch.object(jax_adapter, "_memory", on_gpu), saver() as own:
        state = arrays()
        own.save_async(folder / "gpus", {name: state[name] for name in ("small", "mixed")}, group="jax")


def refuse_what_does_not_add_up(folder, me):
    path = folder / "refused"
    with pytest.raises(gpuckpt.UnsupportedStateError, match=r'cannot save w, .*other processes.*group="jax"'):
        gpuckpt.save(path, {"w": spread(SMALL, P("host"))})
    with pytest.raises(gpuckpt.UnsupportedStateError, match="position: 0 on rank 0, 1 on rank 1"):
        gpuckpt.save(path, {"position": me}, group="jax")
    with pytest.raises(gpuckpt.UnsupportedStateError, match="w: its contents differ on rank 0 and rank 2"):
        gpuckpt.save(path, {"w": spread(SMALL + (me == 2), P("device"))}, group="jax")
    with pytest.raises(gpuckpt.MismatchError, match=r"saved .*12, 12.*target .*6, 12"):
        gpuckpt.restore(folder / "shared", [SMALL[: 6 if me == 1 else 12].copy() for _ in "abc"], group="jax")
    assert not path.exists()


def train_until_one_gets_a_signal(folder, me):
    np.random.seed(me)
    with gpuckpt.CheckpointManager(
        folder / "run", every=2, keep=2, on_signal="SIGUSR1", group="jax"
    ) as manager:
        assert not manager.restore_latest({"w": spread(SMALL, P("host"))})
        for step in range(1, 10):
            if step == 5 and me == 1:
                signal.raise_signal(signal.SIGUSR1)
            manager.save(step, {"w": spread(SMALL + step, P("host", "device"))})
            if manager.preempted:
                break
    assert step == 5 and manager.steps() == [4, 5]


def resume_on_a_replaced_host(folder, me):
    def state(scale):
        return {"whole": spread(scale * LARGE, P()), "by device": spread(scale * SMALL, P("device"))}

    local = folder / f"host-{me}"
    with gpuckpt.CheckpointManager(folder / "tiered", every=10, local=local, group="jax") as manager:
        manager.save(1, state(1))
        manager.wait()
        if me == 0:
            shutil.rmtree(local)
        resumed = manager.restore_latest(state(0))
    assert (resumed.step, resumed.local) == (1, True)
    assert_equal(resumed.state, state(1))


def first_job(folder, me):
    save_every_sharding(folder, me)
    save_arrays_that_share_memory_in_one_process_only(folder, me)
    save_from_two_gpus_each(folder, me)
    refuse_what_does_not_add_up(folder, me)
    train_until_one_gets_a_signal(folder, me)
    resume_on_a_replaced_host(folder, me)
    # A process that holds all of an array needs no group.
    gpuckpt.save(folder / f"alone-{me}", spread(SMALL, P(None, "device")))
    barrier("idle")
    assert global_state.client.key_value_dir_get_bytes("gpuckpt") == []
    barrier("listed")
    # Nothing waits for this save, and JAX stops its service at exit.
    slow = lambda *_: time.sleep(0.2)  # noqa: E731
    gpuckpt.save_async(folder / "at-exit", spread(SMALL, P("host")), group="jax", progress=slow)


def second_job(folder, me):
    expected = arrays(turn=1)
    abstract = jax.tree.map(
        lambda it: jax.ShapeDtypeStruct(it.shape, it.dtype, sharding=it.sharding), expected
    )
    for group, target in (("jax", arrays(0, 1)), ("jax", abstract), (None, abstract)):
        target = target | {"epoch": 0, "name": "", "table": np.zeros(5, int)}
        target["step"] = spread(np.array(0, np.int32), P())
        with jax.set_mesh(mesh_of(jax.devices())) if target["key"] is abstract["key"] else nullcontext():
            state = gpuckpt.restore(folder / "all", target, skip="own", group=group).state
        assert_equal({name: state[name] for name in expected}, expected)
        np.testing.assert_equal({name: state[name] for name in HOST_VALUES}, HOST_VALUES)
        assert state["step"].weak_type and int(state["step"]) == 7

    with (
        mock.patch.object(jax_adapter, "_fills_in_place", lambda *_: True),  # as on a GPU
        jax.set_mesh(mesh_of(jax.devices())),
    ):
        state = gpuckpt.restore(folder / "all", abstract["large"], prefix="large", group="jax").state
    assert_equal(state, expected["large"])

    with gpuckpt.CheckpointManager(folder / "run", group="jax") as manager:
        resumed = manager.restore_latest({"w": spread(SMALL, P(None, "host"))}, group="".join("jax"))
    assert resumed.step == 5
    assert_equal(resumed.state, {"w": spread(SMALL + 5, P(None, "host"))})

    # One process's generators are not for all, or they would draw the same batches.
    np.random.seed(me)
    if me == 0:
        with gpuckpt.CheckpointManager(folder / "solo") as manager:
            manager.save(1, {"epoch": 1})
    barrier("saved alone")
    assert gpuckpt.CheckpointManager(folder / "solo").restore_latest({"epoch": 0}).step == 1
    assert np.random.rand() == np.random.RandomState(me).rand()

    die_in_a_save(folder, me, 1)


def die_in_a_save(folder, me, victim=0):
    gpuckpt.save(folder / "killed", spread(LARGE, P("host")), group="jax", overwrite=True)
    state = spread(-LARGE, P("host"))
    barrier("saved")
    jax_group.TIMEOUT_SECONDS = 4
    with (
        at_each_write(lambda *_: os.kill(os.getpid(), signal.SIGKILL)) if me == victim else nullcontext(),
        pytest.raises(gpuckpt.CheckpointError, match=f"rank {victim}"),
    ):
        gpuckpt.save_async(folder / "killed", state, group="jax", overwrite=True).wait()
    assert "torch" not in sys.modules
    os._exit(0)  # JAX would wait for the dead one


def be_process(job, folder, address, size, me):
    signal.alarm(240)
    jax.distributed.initialize(
        address, size, me, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    try:
        job(folder, me)
        assert "torch" not in sys.modules
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    sys.exit()


if __name__ == "__main__":
    warnings.simplefilter("error")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", None)  # so that any collective would fail
    native.kernels()
    gc.freeze()  # or each process would copy the heap as it collects
    for name, size in (argument.split(":") for argument in sys.argv[2:]):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        pids = [
            os.fork() or be_process(globals()[name], Path(sys.argv[1]), address, int(size), me)
            for me in range(int(size))
        ]
        statuses = {}
        while len(statuses) < len(pids):
            pid, status = os.wait()
            statuses[pid] = os.waitstatus_to_exitcode(status)
            if statuses[pid] == 1:  # a check failed, and the others would wait for it
                for other in set(pids) - set(statuses):
                    os.kill(other, signal.SIGKILL)
        print(json.dumps([statuses[pid] for pid in pids]), flush=True)
