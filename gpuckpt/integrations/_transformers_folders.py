"""The `checkpoint-<n>` folders of a Transformers run, ours and the stock trainer's."""

import json
import os
import re
import shutil
import warnings
from contextlib import suppress
from operator import itemgetter
from pathlib import Path

from . import _places

STATE = "trainer_state.json"
SENTINEL = "checkpoint-is-incomplete.txt"  # of a just-in-time checkpoint
ADAPTER = "adapter_model.safetensors"
_WEIGHTS = re.compile(r".*\.(bin|safetensors)|pytorch_model_fsdp_0")  # the last is a folder of shards
_NAME = re.compile(r"checkpoint-([0-9]+)")
_INCOMING = re.compile(r"_incoming-checkpoint-([0-9]+)")
_IN_TRANSIT = re.compile(r"_(?:incoming|outgoing)-checkpoint-([0-9]+)")


def folder_of(run: str, step: int) -> str:
    return os.path.join(run, f"checkpoint-{step}")


def is_finished(folder: str) -> bool:
    if _places.is_ours(folder):
        return True
    # The stock trainer writes its arguments with the weights, and its state last.
    with suppress(OSError, ValueError):
        json.loads(Path(folder, STATE).read_bytes())
        names = os.listdir(folder)
        return SENTINEL not in names and any(map(_WEIGHTS.fullmatch, names))
    return False


def _folders(run: str, pattern: re.Pattern[str] = _NAME) -> list[tuple[int, str]]:
    names = os.listdir(run) if os.path.isdir(run) else []
    found = [(int(match[1]), os.path.join(run, match[0])) for match in map(pattern.fullmatch, names) if match]
    # A link that leads nowhere counts, so that a resume tells of it.
    return sorted((step, folder) for step, folder in found if not os.path.isfile(folder))


def newest(run: str, *, quietly: bool = False) -> str | None:
    # A crash inside `move_in` leaves a checkpoint under its other name.
    for _, folder in sorted(_folders(run) + _folders(run, _INCOMING), reverse=True, key=itemgetter(0)):
        if is_finished(folder):
            return folder
        if not quietly:
            warnings.warn(f"{folder!r} is passed over, because its save never finished", stacklevel=4)
    return None


def drop_adapters(folder: str) -> None:
    """These are made after the commit, and must not outlive the checkpoint that they were made from."""
    if _places.is_ours(folder):
        for file in (Path(folder, ADAPTER), *Path(folder).glob(f"*/{ADAPTER}")):
            file.unlink(missing_ok=True)


def _discard(folder: str) -> None:
    """It stops counting in one step. Then all of it goes, with what callbacks added, as in Transformers."""
    if not os.path.islink(folder):
        drop_adapters(folder)
    if os.path.islink(folder) or _places.is_ours(folder):
        _places.delete(folder)
    if os.path.isdir(folder):
        Path(folder, STATE).unlink(missing_ok=True)
        shutil.rmtree(folder)


def keep_only(run: str, best: str) -> None:
    for _, folder in _folders(run):
        if is_finished(folder) and not os.path.samefile(folder, best):
            _discard(folder)


def rotate(run: str, step: int, best: str | None, limit: int) -> None:
    """Keep `limit` checkpoints, and always the best, that of `step`, and the last from before a NaN."""
    # A higher number is left from an earlier run, so it is older than any of this one.
    ordered = sorted(_folders(run), key=lambda entry: entry[0] <= step)
    finished = [folder for _, folder in ordered if is_finished(folder)]
    kept = {os.path.realpath(folder) for folder in (folder_of(run, step), best) if folder}
    kept.update(map(os.path.realpath, _places.before_divergence(finished, "model/")))
    others = [folder for folder in finished if os.path.realpath(folder) not in kept]
    stranded = [folder for _, folder in _folders(run, _IN_TRANSIT)]
    for folder in stranded + others[: max(len(finished) - limit, 0)]:
        _discard(folder)


def is_in_the_way(folder: str) -> bool:
    return os.path.isdir(folder) and bool(os.listdir(folder)) and not _places.is_ours(folder)


def beside(folder: str, role: str = "incoming") -> str:
    """A name that neither a resume nor a push to the Hub looks at."""
    return os.path.join(os.path.dirname(folder), f"_{role}-{os.path.basename(folder)}")


def inherit_rights(folder: str) -> None:
    """Keep what will replace `folder` as private as that is."""
    if access := _places.private_access(folder):
        _places.restrict(beside(folder), access)


def move_in(folder: str) -> None:
    inherit_rights(folder)
    outgoing = beside(folder, "outgoing")
    _discard(outgoing)
    os.rename(folder, outgoing)
    _places.rename(beside(folder), folder)
    _discard(outgoing)
