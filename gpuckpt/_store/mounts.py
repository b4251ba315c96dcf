"""What kind of file system a path is on, from Linux's table of mounts, and what follows for a save."""

import errno
import os
import re
from functools import partial
from typing import NamedTuple

from .._core.errors import StorageError
from . import files

TABLE = "/proc/self/mountinfo"

# A system that has no table gives "".
_LOCAL = {
    *("", "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs"),
    *("tmpfs", "ramfs", "rootfs", "overlay", "vfat", "exfat", "ntfs", "ntfs3", "fuseblk"),
}
_ESCAPE = re.compile(r"\\([0-7]{3})")


class Mount(NamedTuple):
    point: str = "/"
    root: str = "/"  # the folder of the file system that shows at `point`
    kind: str = ""
    source: str = ""
    options: str = ""

    @property
    def is_local(self) -> bool:
        return self.kind in _LOCAL

    @property
    def is_memory(self) -> bool:
        return self.kind in ("tmpfs", "ramfs")

    @property
    def is_nfs(self) -> bool:
        return self.kind in ("nfs", "nfs4")

    @property
    def is_gcsfuse(self) -> bool:
        return self.kind == "fuse.gcsfuse"

    @property
    def locks_reach(self) -> bool:
        """Whether every machine is known to see a `flock`. On GPFS, BeeGFS and FUSE it may stay on one."""
        options = set(self.options.split(","))
        if self.is_nfs:
            return options.isdisjoint({"nolock", "local_lock=flock", "local_lock=all"})
        if self.kind == "lustre":
            return "flock" in options
        return self.is_local or self.kind == "ceph"

    def name_of(self, path: str) -> str:
        """The path as the file system itself knows it."""
        return os.path.normpath(os.path.join(self.root, os.path.relpath(path, self.point))).strip("/")


def _read_table() -> bytes:
    with files.opened(TABLE, os.O_RDONLY) as fd:
        return b"".join(iter(partial(os.read, fd, 1 << 16), b""))


def mount_of(path: str) -> Mount:
    """`path` is absolute, and has no symbolic link in it. It need not exist."""
    try:
        lines = os.fsdecode(_read_table()).split("\n")[:-1]
    except OSError:
        return Mount()
    found = Mount()
    for line in lines:
        _, _, _, root, point, rest = line.split(" ", 5)
        point = _unescape(point)
        # Of two mounts at one point, the later hides the earlier.
        if len(point) >= len(found.point) and f"{path}/".startswith(point.rstrip("/") + "/"):
            found = Mount(point, _unescape(root), *rest.partition(" - ")[2].split(" ", 2))
    return found


def _unescape(field: str) -> str:
    return _ESCAPE.sub(lambda code: chr(int(code[1], 8)), field) if "\\" in field else field


def check_can_commit(path: str) -> None:
    """Call before the first change at `path`. On this mount, even a lock file might stay for good."""
    mount = mount_of(path)
    if mount.source == "mountpoint-s3":
        message = (
            "Mountpoint for Amazon S3 cannot rename or reopen files as gpuckpt must, so nothing was changed. "
            f"Use the bucket's URL instead: s3://<bucket>/{mount.name_of(path)}, with the mount's --prefix "
            "after the bucket if it has one"
        )
        raise StorageError(errno.ENOTSUP, message, path)


def gcsfuse_error(mount: Mount, path: str) -> StorageError:
    # A mount of all buckets has each one's name as a folder.
    bucket = "" if mount.source == "gcsfuse" else f"{mount.source}/"
    message = (
        "this rank does not see the first rank's save through the same gcsfuse mount, and separate mounts "
        "show each other's files too late to share one. Have every rank use the bucket's URL instead: "
        f"gs://{bucket}{mount.name_of(path)}, with the mount's --only-dir after the bucket if it has one"
    )
    return StorageError(errno.ENOTSUP, message, path)
