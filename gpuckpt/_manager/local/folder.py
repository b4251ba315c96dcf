"""One node's local folder: its lock, what its steps say of their run, and their deletion."""

import json
import os
import platform
import shutil
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..._core.errors import CheckpointError, CheckpointExistsError, printable
from ..._core.process import finalize
from ..._read.root import inventory
from ..._read.stored import StoredSource
from ..._store import files, in_bucket, open_store
from ..._store.contract import LIKE_A_STEP, STEP
from ..._store.local_run import RUN_LOCK, LocalRun
from ..._store.scratch import nearest_folder
from ..._write.options import PathLike
from ..directory import Anchor, RunDirectory

RECORD_FILE = "local.json"
_MARK = ".gpuckpt-local"


class Record(NamedTuple):
    """What makes a local step one of a certain run, and of its present line of training."""

    run: str
    tag: str
    """As the run directory has it. A job that does not resume the newest local step changes it."""
    follows: Sequence[Anchor]
    """The run directory's newest step at the time, and those that were on their way there."""
    owed: bool = False
    """Whether the step itself was on its way there."""

    def to_file(self) -> dict[str, bytes]:
        return {RECORD_FILE: json.dumps(self._asdict()).encode() + b"\n"}

    def goes_on_from(self, anchor: Anchor) -> bool:
        return any(step == anchor[0] and anchor[1] in (None, id) for step, id in self.follows)


def read_record(source: StoredSource) -> Record | None:
    with suppress(CheckpointError, KeyError):
        return Record(**json.loads(source.plain_file(RECORD_FILE)))
    return None


def resolve(folder: PathLike, run: str | None = None) -> str:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"local takes the path of a folder, not {type(folder).__name__}")
    store = open_store(folder)
    if in_bucket(store):
        raise ValueError("local takes a folder in memory or on the node's own disk, and not a bucket's URL")
    if run is not None and (Path(store.path).is_relative_to(run) or Path(run).is_relative_to(store.path)):
        raise ValueError(
            printable(f"local must lie apart from the run directory, but {store.path} and {run} overlap")
        )
    return store.path


class LocalFolder:
    def __init__(self, path: str) -> None:
        self.path, self._run = path, LocalRun(path)
        self.directory = RunDirectory(self._run, None, path)
        self._lock, self._is_ours = threading.Lock(), False
        finalize(self, self._run.unlock, at_exit=True)

    def node(self) -> str:
        """Equal for the ranks that see this very folder. Each container may have its own."""
        boot = Path("/proc/sys/kernel/random/boot_id")
        machine = boot.read_text() if boot.exists() else platform.node()
        return f"{machine} {os.stat(nearest_folder(self.path)).st_dev} {self.path}"

    def make(self) -> None:
        with files.storage_errors("cannot make the folder", self.path):
            files.make_folders(self.path, made := list[str]())
            if self.path in made:
                os.chmod(self.path, 0o700)

    def claim(self) -> None:
        """Take the lock, and take it again if the folder has been wiped. Its steps may then be deleted."""
        with self._lock, files.storage_errors("cannot write to the folder", self.path):
            self.make()
            names = os.listdir(self.path)
            if not self._is_ours and _MARK not in names and any(map(LIKE_A_STEP.fullmatch, names)):
                raise CheckpointExistsError(
                    f"{printable(self.path)} holds steps that no local tier has saved, and a local "
                    "tier deletes its old steps; give it a folder of its own"
                )
            if RUN_LOCK not in names:
                self._run.unlock()
            self._run.lock()
            self._is_ours = True
            if _MARK not in names:
                Path(self.path, _MARK).touch()
                files.sync_folder(self.path)

    def release(self) -> None:
        with self._lock:
            self._is_ours = False
            self._run.unlock()

    def delete(self, is_old: Callable[[int], bool]) -> None:
        """Delete those steps, whole or not, if this process has the folder."""
        with self._lock, suppress(OSError):
            for found in filter(None, map(STEP.fullmatch, os.listdir(self.path) if self._is_ours else ())):
                if is_old(step := int(found[1])):
                    with suppress(CheckpointError):
                        self._run.remove(step, inventory)  # native threads do this, and leave the GIL alone
                    shutil.rmtree(self._run.path(step), ignore_errors=True)
