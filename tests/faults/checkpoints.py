"""Stories of one checkpoint, told through the public functions, and what must hold wherever one is cut short.

A story has four steps. `prepare(top)` sets the scene. `act(top, promise)` does the work, and calls `promise`
whenever what the user may count on changes. Given the last promise, `check(top, promised)` only reads, and
`recover(top, promised, turn)` goes on as a user would, and finds no stale files afterwards.
"""

import os
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import gpuckpt
from gpuckpt._interop.convert import convert
from gpuckpt._read.root import inventory
from gpuckpt._store import system
from gpuckpt._store.local import LocalStore
from gpuckpt.integrations import _places
from tests.faults.operations import frozen_at
from tests.store import standin

LATE = "eval/late.txt"


@cache
def state(version):
    noise = b"\xff" * 4 + np.random.default_rng(version).bytes(396)
    return {"w": np.frombuffer(noise, np.float32), "frozen": np.arange(50), "version": version}


def plain_files(version):
    """One has the same name in every version, and one has a name of its own."""
    return {name: f"{name} {version}".encode() for name in ("config.json", f"only-{version}.txt")}


def save(path, version, **options):
    return gpuckpt.save(path, state(version), files=plain_files(version), pack_below=0, **options)


def same_state(found, version):
    assert found.keys() == state(version).keys() and found["version"] == version
    assert all(found[key].tobytes() == state(version)[key].tobytes() for key in ("w", "frozen"))


def own_files(path):
    root = Path(path, "zarr.json")
    return {"zarr.json", *inventory(root.read_bytes())} if root.exists() else set()


def version_at(path):
    """The version that loads from `path`, bit for bit and with every file there, or None."""
    try:
        found = gpuckpt.load(path)
    except gpuckpt.CheckpointNotFoundError:
        return None
    same_state(found, found["version"])
    assert all(os.path.getsize(f"{path}/{name}") for name in own_files(path))
    return found["version"]


def add_synced(path, name):
    standin.add_files(path, [name])
    for made in (path / name, (path / name).parent):
        fd = os.open(made, os.O_RDONLY)
        os.fsync(fd)
        os.close(fd)


class Promised(NamedTuple):
    versions: frozenset  # one of these stands at the path; None stands for no checkpoint
    late: bool = False  # whether a user has written LATE


def either(*versions, late=False):
    return Promised(frozenset(versions), late)


@dataclass(frozen=True)
class Story:
    """A save, from version 1 or from nothing to version 2."""

    mode: str
    before: int | None = None
    place: str = "run/c"
    first_mode: str | None = None  # of the file system when version 1 was saved

    def __str__(self):
        verb = type(self).__name__.replace("Story", "Overwrite" if self.before else "Save")
        return "-".join(filter(None, [verb, self.mode, self.first_mode and f"after-{self.first_mode}"]))

    def prepare(self, top):
        (top / "run").mkdir()
        if self.before:
            save(top / self.place, 1)
            # Among the arrays too, where they keep a folder from going.
            array = next(name for name in own_files(top / self.place) if name.endswith("w/zarr.json"))
            standin.add_files(top / self.place, ["notes.txt", "eval/scores.txt", f"{array[:-9]}notes.txt"])

    def act(self, top, promise):
        promise(either(self.before, 2))
        save(top / self.place, 2, overwrite=bool(self.before))
        promise(either(2))

    def users(self, path):
        """The user's files, all of which must be there."""
        found = {name for name in standin.tree(path) if name.endswith(("notes.txt", "scores.txt"))}
        found = {name for name in found if (path / name).read_text() == f"the user's {name}"}
        assert len(found) == (3 if self.before else 0)
        return found

    def check(self, top, promised):
        path = top / self.place
        version = version_at(path)
        assert version in promised.versions
        self.users(path)
        for name in plain_files(version) if version else ():
            # In place, a plain file follows the root by one step, so it is the old one for a moment.
            allowed = promised.versions if any(path.glob("gpuckpt-*")) else {version}
            assert (path / name).read_bytes() in [plain_files(v).get(name) for v in allowed if v]
        return version

    def recover(self, top, promised, turn):
        path = top / self.place
        present = (path / "zarr.json").exists()
        if turn % 4 == 3 or (self.before and not present):
            with ExitStack() as stack:
                if not present:
                    stack.enter_context(pytest.raises(gpuckpt.CheckpointNotFoundError))
                gpuckpt.remove(path)
            assert version_at(path) is None
        else:
            save(path, 9, overwrite=present)
            assert self.check(top, either(9))
        left = {
            os.path.relpath(top / name, path)
            for name in standin.tree(top)
            if not path.is_relative_to(top / name)
        }
        late = {LATE} if promised.late else left & {LATE}
        assert left - own_files(path) == self.users(path) | late


class IntoEmptyFolder(Story):
    def prepare(self, top):
        (top / self.place).mkdir(parents=True)


class WithNewParents(Story):
    def prepare(self, top):
        assert not os.listdir(top)


class Removal(Story):
    def act(self, top, promise):
        promise(either(1, None))
        gpuckpt.remove(top / self.place)
        promise(either(None))


class GivenUp(Story):
    """A save that fails when all is written, and clears its own work."""

    def act(self, top, promise):
        def give_up(done, total):
            if done == total:
                raise ZeroDivisionError

        promise(either(self.before))
        with pytest.raises(ZeroDivisionError):
            save(top / self.place, 2, overwrite=True, progress=give_up)


def is_commit(name, args):
    if name == "exchange":
        return not standin.is_probe(*args)
    return name in ("replace", "link") and args[1].endswith("/zarr.json")


class AfterDeathBeforeCommit(Story):
    """A save that finds the unsynced work of a dead one."""

    committed = False

    def act(self, top, promise):
        promise(either(self.before, 2, 3))
        with frozen_at(top, is_commit, self.committed), suppress(gpuckpt.StorageError):
            save(top / self.place, 2, overwrite=True)
        save(top / self.place, 3, overwrite=True)
        promise(either(3))


class AfterDeathAtCommit(AfterDeathBeforeCommit):
    committed = True


class Untidy(Story):
    """The disk fails once the commit is made, so the save succeeds and leaves the old files."""

    def act(self, top, promise):
        with frozen_at(top, lambda name, args: name == "unlink" and args[0].endswith("/c.0")):
            super().act(top, promise)


class BesideAUser(Story):
    """A user writes a file into the old checkpoint at the last moment."""

    def act(self, top, promise):
        real = system.exchange

        def exchange(*args):
            if not standin.is_probe(*args):
                add_synced(top / self.place, LATE)
                promise(either(1, 2, late=True))
            real(*args)

        promise(either(1, 2))
        with mock.patch.object(system, "exchange", exchange):
            save(top / self.place, 2, overwrite=True)
        promise(either(2, late=True))


class AroundAUsersFile(Story):
    """A user's file has the name of an array that only the new checkpoint has."""

    def prepare(self, top):
        with mock.patch.dict(state(1)):
            state(1)["other"] = state(1).pop("frozen")
            super().prepare(top)
        standin.add_files(top / self.place, ["frozen"])

    def users(self, path):
        standin.check_files(path, ["frozen"])
        return super().users(path) | {"frozen"}

    def check(self, top, promised):
        path = top / self.place
        if "other" not in gpuckpt.load(path):
            return super().check(top, promised)
        assert 1 in promised.versions and self.users(path)


class OnItself(Story):
    """An overwrite that links to the checkpoint that it replaces."""

    def act(self, top, promise):
        promise(either(1, 2))
        save(top / self.place, 2, overwrite=True, base=top / self.place)
        promise(either(2))


class Conversion(Story):
    """To safetensors shards, which have no commit: their index is absent while old and new mix."""

    def convert(self, top, version):
        place = top / "run/model.safetensors"
        convert(top / f"source-{version}", place, max_shard_bytes=400, overwrite=True)

    def prepare(self, top):
        for version in (1, 2):
            gpuckpt.save(top / f"source-{version}", {key: np.full(50, version) for key in "ab"})
        self.convert(top, 1)

    def act(self, top, promise):
        promise(either(1, None, 2))
        self.convert(top, 2)
        promise(either(2))

    def check(self, top, promised):
        index, found = top / "run/model.safetensors.index.json", {None}
        if index.exists():
            with gpuckpt.open(index) as reader:
                found = {*reader["a"][...], *reader["b"][...]}
        assert len(found) == 1 and found <= promised.versions

    def recover(self, top, promised, turn):
        self.convert(top, 2)
        self.check(top, either(2))


class ByATrainer(Story):
    """A trainer's checkpoint is saved under another name and moved, and then the one before is deleted."""

    def prepare(self, top):
        save(top / "run/old", 1)

    def act(self, top, promise):
        promise(either(None, 2))
        save(top / "run/incoming", 2)
        _places.rename(str(top / "run/incoming"), str(top / self.place))
        promise(either(2))
        _places.delete(str(top / "run/old"))

    def check(self, top, promised):
        version = version_at(top / self.place)
        assert version in promised.versions and (version or version_at(top / "run/old"))

    def recover(self, top, promised, turn):
        for name in ("old", "incoming", "c"):
            _places.delete(str(top / "run" / name))
        assert not os.listdir(top / "run")


def by_two_writers(kind):
    """The data files go through a part that has joined the save, as another rank's do."""
    real = kind.begin

    def begin(store, *args, **options):
        leader = real(store, *args, **options)
        part, commit, abort = store.join(leader.share), leader.commit, leader.abort
        leader.write, leader.hand_over = part.write, part.hand_over
        leader.commit = lambda *args: (part.finish(), commit(*args))
        leader.abort = lambda: (part.abort(), abort())
        return leader

    return mock.patch.object(kind, "begin", begin)


class ByTwoWriters(Story):
    def act(self, top, promise):
        with by_two_writers(LocalStore):
            super().act(top, promise)


@contextmanager
def file_system(mode):
    with pytest.MonkeyPatch.context() as patch:
        standin.enter(mode, patch)
        yield


KINDS = ["rename", "no-exchange", "in-place"]
# Each kind of commit: by rename, by exchange, and in place, with or without a probe first.
MAIN = [
    *(Story(mode) for mode in ("rename", "in-place")),
    *(Story(mode, 1) for mode in KINDS),
    *(Removal(mode, 1) for mode in ("rename", "in-place")),
]
OTHERS = [
    *(Story(mode, 1) for mode in ("no-links", "in-place-no-links", "no-folder-rename", "no-direct-open")),
    Story("unlistable"),
    Story("no-exchange", 1, first_mode="rename"),
    Story("rename", 1, first_mode="in-place"),
    Story("in-place", 1, first_mode="rename"),
    *(IntoEmptyFolder(mode) for mode in ("rename", "no-folder-rename")),
    *(WithNewParents(mode) for mode in ("rename", "in-place")),
    *(OnItself(mode, 1) for mode in ("rename", "in-place", "no-direct-open")),
    *(ByTwoWriters(mode, 1) for mode in ("rename", "in-place", "no-folder-rename")),
]
# These have a fault or a rival of their own, and a power cut comes on top.
TWISTED = [
    GivenUp("in-place"),
    *(Untidy(mode, 1) for mode in ("rename", "in-place")),
    BesideAUser("rename", 1),
    AroundAUsersFile("rename", 1),
    Conversion("rename"),
    ByATrainer("rename"),
    AfterDeathBeforeCommit("in-place"),
    *(
        story(mode, 1)
        for story in (AfterDeathBeforeCommit, AfterDeathAtCommit)
        for mode in ("rename", "in-place")
    ),
]
