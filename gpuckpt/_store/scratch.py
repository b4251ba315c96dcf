"""A step of a local tier. The tier owns its folder, so it is written in place, with the root last."""

import errno
import os
import shutil
from collections.abc import Callable, Sequence

from .._core import budget
from .._core.errors import StorageError
from . import calls, files, mounts, system
from .contract import ROOT, Inventory, Part, Transaction
from .local import LocalStore
from .output import LocalOutput
from .staging import StagingDirectory

_MOST_RESERVE = 4 << 30


class ScratchStore(LocalStore):
    """`prepare` makes the tier's folder. It is called before the first write, off the training's thread."""

    def __init__(self, path: str, prepare: Callable[[], None]) -> None:
        super().__init__(path)
        self._prepare = prepare

    def begin(self, inventory: Inventory, *, overwrite: bool) -> Transaction:
        return _Output(self.path, self._prepare)

    def join(self, token: Callable[[], str]) -> Part:
        return _Output(self.path, self._prepare)


class _Output(LocalOutput):
    def __init__(self, path: str, prepare: Callable[[], None]) -> None:
        super().__init__(path)
        self._prepare = prepare

    def _open_staging(self) -> StagingDirectory:
        self._prepare()
        os.makedirs(self._path, 0o700, exist_ok=True)  # /dev/shm is open to every user of the machine
        return StagingDirectory(self._path, system.file_system(self._path))

    def _leave(self) -> None:
        """What a failed save wrote is deleted with the tier's old steps."""

    def share(self) -> str:
        return ""

    def finish(self) -> None:
        with self._finishing("cannot sync the checkpoint") as staging:
            staging.sync(None)

    def commit(self, root: Callable[[str], bytes], beside: Sequence[str] = ()) -> None:
        with self._finishing("cannot commit the checkpoint") as staging:
            staging.sync(None)
            draft = os.path.join(self._path, f".{ROOT}")
            files.write_file(draft, root(""))
            calls.rename(draft, os.path.join(self._path, ROOT))
            files.sync_folder(self._path)
            files.sync_folder(os.path.dirname(self._path))


def nearest_folder(path: str) -> str:
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path


def check_room(path: str, nbytes: int, staging_bytes: int = 0) -> None:
    """Raise unless the job can spare the room. `staging_bytes` is memory that the save has yet to take."""
    with files.storage_errors("cannot look at the folder", path):
        usage = shutil.disk_usage(nearest_folder(path))
    # A data loader's workers pass their batches through /dev/shm, and die if it is full.
    room, limit = usage.free - min(usage.total // 10, _MOST_RESERVE), "its file system"
    if mounts.mount_of(path).is_memory and (memory := budget.free_memory() // 2 - staging_bytes) < room:
        room, limit = memory, "the machine's memory"
    if nbytes > room:
        reason = f"a step takes {nbytes:,} bytes, and {limit} can spare {max(room, 0):,}"
        raise StorageError(errno.ENOSPC, reason, path)
