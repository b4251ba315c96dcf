"""Small runs, and ways to damage them."""

import errno
import os
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

import gpuckpt
from gpuckpt._store import system
from tests.disk import data_files, flip, through_python


def state_at(value):
    return {"w": np.full(8, value, np.float64), "value": np.array(value)}


def make_run(folder, steps, **options):
    with gpuckpt.CheckpointManager(folder, **options) as manager:
        for step in steps:
            manager.save(step, state_at(step))
        manager.wait()
        return manager.steps()


def resumed_value(folder, **options):
    state = state_at(-1)
    gpuckpt.CheckpointManager(folder).restore_latest(state, **options)
    assert (state["w"] == state["value"]).all()
    return state["value"]


def until_done(pending):
    """Unlike `wait`, this leaves a failure for the manager to raise."""
    while not pending.done():
        time.sleep(0.002)


def listed(folder):
    return sorted(os.listdir(folder))


def _cut_root(step):
    root = Path(step) / "zarr.json"
    root.write_bytes(root.read_bytes()[:100])


DAMAGES = {
    "flipped bit": lambda step: flip(data_files(step)[0], 0),
    "missing file": lambda step: data_files(step)[0].unlink(),
    "root cut short": _cut_root,
    "empty root": lambda step: (Path(step) / "zarr.json").write_bytes(b""),
}


@contextmanager
def at_writes_to(folder, hook):
    """Call `hook()` before each write to a file below this folder."""
    real = system.write_at

    def write_at(fd, views, offset):
        if Path(os.readlink(f"/proc/self/fd/{fd}")).is_relative_to(folder):
            hook()
        return real(fd, views, offset)

    with through_python(), mock.patch.object(system, "write_at", write_at):
        yield


@contextmanager
def hanging(folder):
    go = threading.Event()
    with at_writes_to(folder, lambda: go.wait(120)):
        try:
            yield
        finally:
            go.set()


def refusing(folder, code=errno.ENOSPC):
    def refuse():
        raise OSError(code, os.strerror(code))

    return at_writes_to(folder, refuse)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def steps_in(folder):
    """Whole or not."""
    return sorted(int(path.name.removeprefix("step-")) for path in Path(folder).glob("step-*"))
