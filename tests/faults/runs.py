"""Stories of a manager's run, in the four steps of `checkpoints.py`."""

import os
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import gpuckpt
from gpuckpt._store.scratch import ScratchStore
from tests.faults.checkpoints import by_two_writers, is_commit, own_files, same_state, state
from tests.faults.operations import frozen_at
from tests.store import standin


class Promised(NamedTuple):
    resumes: frozenset  # one of these versions resumes; None stands for a fresh start
    kept: frozenset = frozenset()  # these are whole, as steps or in abandoned/
    gone: frozenset = frozenset()  # these are no steps


def resumes(*versions, kept=(), gone=()):
    return Promised(frozenset(versions), frozenset(kept), frozenset(gone))


def version_of(path):
    found = gpuckpt.load(path)
    same_state(found, found["version"])
    return found["version"]


def resume(manager, **options):
    """The step and the version that resume, checked bit for bit."""
    target = {"w": np.zeros(100, np.float32), "frozen": np.zeros(50, int), "version": -1}
    if (status := manager.restore_latest(target, **options)) is None:
        return 0, None
    same_state(status.state, target["version"])
    return status.step, target["version"]


@dataclass(frozen=True)
class Rolling:
    """With steps 1 and 2 there, step 3 is saved and step 1 deleted. A version ends in its step's number."""

    mode: str
    incremental: bool = False

    def __str__(self):
        return f"{type(self).__name__}-{self.mode}" + "-incremental" * self.incremental

    def manager(self, top, keep=2):
        return gpuckpt.CheckpointManager(top / "run", keep=keep, incremental=self.incremental, pack_below=0)

    def prepare(self, top, steps=(1, 2)):
        with self.manager(top, keep=None) as manager:
            for step in steps:
                manager.save(step, state(step)).wait()
        standin.add_files(top / "run", ["log.txt"])

    def act(self, top, promise):
        promise(resumes(2, 3, kept=[2]))
        with self.manager(top) as manager:
            assert resume(manager) == (2, 2)
            manager.save(3, state(3)).wait()
            promise(resumes(3, kept=[2, 3]))

    def check(self, top, promised):
        with self.manager(top) as manager:
            assert resume(manager)[1] in promised.resumes
            listed = {step: version_of(manager.path(step)) for step in manager.steps()}
        assert all(version % 10 == step for step, version in listed.items())
        assert not promised.gone.intersection(listed.values())
        assert promised.kept <= {*listed.values(), *map(version_of, top.glob("run/abandoned/*"))}

    def recover(self, top, promised, turn):
        with self.manager(top, keep=1) as manager:
            found = resume(manager)[0]
            step = found + 1 + turn % 2
            manager.save(step, state(90 + step))
        assert version_of(top / "run") == 90 + step
        folders = [top / f"run/step-{step}", *top.glob("run/abandoned/*")]
        own = {
            os.path.relpath(folder / name, top / "run") for folder in folders for name in own_files(folder)
        }
        # An empty folder for a step to come may be the user's.
        ahead = {f"step-{later}/" for later in range(found + 1, 5)}
        assert standin.tree(top / "run") - {"abandoned/", "log.txt", *ahead} == own


class FirstStep(Rolling):
    def prepare(self, top):
        assert not os.listdir(top)

    def act(self, top, promise):
        promise(resumes(None, 1))
        with self.manager(top) as manager:
            manager.save(1, state(1)).wait()
            promise(resumes(1))


class Reading(Rolling):
    """No failing disk is taken for damage or for absence, which would bring back an older step."""

    def act(self, top, promise):
        promise(resumes(2, kept=[1, 2]))
        assert version_of(top / "run") == 2
        gpuckpt.verify(top / "run")
        with gpuckpt.open(top / "run") as reader, self.manager(top) as manager:
            assert reader["frozen"][7] == 7
            assert (manager.steps(), resume(manager)) == ([1, 2], (2, 2))


class Rollback(Rolling):
    """From step 3 back to step 1. Step 2 is in the way of its new self, and step 3 must not resume."""

    def prepare(self, top):
        super().prepare(top, (1, 2, 3))

    def act(self, top, promise):
        promise(resumes(3, 12, kept=[1, 2, 3]))
        with self.manager(top) as manager:
            assert resume(manager, step=1) == (1, 1)
            manager.save(2, state(12)).wait()
            promise(resumes(12, kept=[1, 2, 3, 12], gone=[2, 3]))


class AmongStaleFiles(Rolling):
    """A save of step 4 and a deletion of step 0 have died."""

    def prepare(self, top):
        super().prepare(top, (0, 1, 2))
        with frozen_at(top, lambda name, args: name == "rmdir"), suppress(gpuckpt.StorageError):
            gpuckpt.remove(top / "run/step-0")
        committing = frozen_at(top, lambda name, args: name == "rename" or is_commit(name, args))
        with committing, suppress(gpuckpt.StorageError):
            gpuckpt.save(top / "run/step-4", state(4))


class LocalTier(Rolling):
    """Step 3 goes to a folder on the node's own disk, and then step 4. The run directory stays at step 2."""

    def prepare(self, top):
        Rolling(self.mode).prepare(top)

    def manager(self, top):
        return gpuckpt.CheckpointManager(top / "run", keep=2, every=100, local=top / "node", pack_below=0)

    def act(self, top, promise):
        promise(resumes(2, 3))
        with self.manager(top) as manager:
            assert resume(manager) == (2, 2)
            for step in (3, 4):
                manager.save(step, state(step))
                manager.wait()
                promise(resumes(step, step + 1))

    def check(self, top, promised):
        with warnings.catch_warnings():
            if 2 in promised.resumes:  # step 3 may be there before the run directory has its tag
                warnings.filterwarnings("ignore", "step-3 in .* is passed over: it was left by another run")
            super().check(top, promised)

    def recover(self, top, promised, turn):
        with warnings.catch_warnings(action="ignore"), self.manager(top) as manager:
            step = resume(manager)[0] + 1
            manager.save(step, state(90 + step))
        with self.manager(top) as manager:
            assert resume(manager) == (step, 90 + step)


class LocalTierByTwoWriters(LocalTier):
    def act(self, top, promise):
        with by_two_writers(ScratchStore):
            super().act(top, promise)


LOCAL = [LocalTier("rename"), LocalTierByTwoWriters("rename")]
MAIN = [Rolling("rename", incremental=True), Rollback("rename")]
OTHERS = [
    Rolling("rename"),
    Rolling("in-place", incremental=True),
    Rollback("in-place", incremental=True),
    *(story(mode) for story in (FirstStep, AmongStaleFiles) for mode in ("rename", "in-place")),
]
