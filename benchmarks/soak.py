"""A run that is killed again and again, and a process that saves for a long time.

python -m benchmarks.soak [--kills 1000] [--local-kills 300] [--saves 1000] [--json PATH]

The exit status is 1 if a checkpoint is lost or wrong, or if anything that the process holds grows.
"""

import argparse
import gc
import hashlib
import json
import logging
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch

import gpuckpt
from gpuckpt._core import memo

from . import disk

EVERY, KEEP, LOCAL_RUN_EVERY = 3, 2, 5
JOB_SECONDS = 120  # a job that outlives this has hung, or has lost the process that was to kill it
# How far a peak of the last third of the saves may lie above that of the middle third.
SLACK = {
    "resident KiB": 8 << 10,
    "Python blocks": 10_000,  # the caches of shapes fill, and are emptied
    "without caches": 300,  # less than one for each save
    "threads": 4,
    "descriptors": 0,
    "mappings": 32,
}


def require(condition: bool, fault: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {fault}")


class Training:
    """Its data and its dropout come from the global generator."""

    def __init__(self) -> None:
        nn = torch.nn
        layers = nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 1)
        self.model = nn.Sequential(*layers)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.state = {"model": self.model, "optimizer": self.optimizer, "rng": gpuckpt.RNGState()}

    def step(self) -> None:
        x = torch.randn(256, 64)
        (self.model(x) - x.sum(1, keepdim=True).sin()).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def digest(self) -> str:
        return digest({"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()})


def digest(state: dict[str, Any]) -> str:
    moments = [tensor for own in state["optimizer"]["state"].values() for tensor in own.values()]
    tensors = [*state["model"].values(), *moments]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


class Unbroken:
    """The run that is never killed and never restored, trained as far as is asked."""

    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self._training, self._digests = Training(), [""]

    def digest_at(self, step: int) -> str:
        while len(self._digests) <= step:
            self._training.step()
            self._digests.append(self._training.digest())
        return self._digests[step]


def _job(run: Path, seed: int, keep_every: int, last: int, reports: TextIO) -> None:
    """Report each step that the manager calls durable, and the final digest."""
    handler, log = logging.StreamHandler(reports), logging.getLogger("gpuckpt")
    handler.setFormatter(logging.Formatter("%(step)s", defaults={"step": "trouble"}))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    warnings.simplefilter("error")  # such as a fall-back from damage
    with gpuckpt.CheckpointManager(run, every=EVERY, keep=KEEP, keep_every=keep_every) as manager:
        # Only a restore can put a resumed job on the unbroken run's track.
        torch.manual_seed(seed + 1 if manager.steps() else seed)
        training = Training()
        resumed = manager.restore_latest(training.state)
        for step in range(resumed.step + 1 if resumed else 1, last + 1):
            training.step()
            manager.save(step, training.state)
    print(training.digest(), file=reports, flush=True)


def _job_with_a_local_tier(
    run: Path, local: Path, seed: int, keep_every: int, last: int, reports: TextIO
) -> None:
    """Report the step that was resumed with its digest, each step that is saved, and the final digest."""
    handler, log = logging.StreamHandler(reports), logging.getLogger("gpuckpt")
    handler.setFormatter(
        logging.Formatter("saved %(step)s %(local)s", defaults={"step": "-1", "local": "trouble"})
    )
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    warnings.simplefilter("ignore")  # of the local steps that are passed over
    options: dict[str, Any] = {"keep": KEEP, "keep_every": keep_every, "local": local, "local_every": 1}
    with gpuckpt.CheckpointManager(run, every=LOCAL_RUN_EVERY, **options) as manager:
        torch.manual_seed(seed + 1)
        training = Training()
        if resumed := manager.restore_latest(training.state):
            print("resumed", resumed.step, training.digest(), resumed.local, file=reports, flush=True)
        else:
            torch.manual_seed(seed)
            training = Training()
            print("resumed 0 - False", file=reports, flush=True)
        for step in range(resumed.step + 1 if resumed else 1, last + 1):
            training.step()
            manager.save(step, training.state)
    print(training.digest(), file=reports, flush=True)


def _fork() -> int:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # idle helper threads
        return os.fork()


@contextmanager
def forked(job: Callable[[TextIO], None]) -> Iterator[tuple[int, TextIO]]:
    """A fork of this warm process starts in milliseconds, and a new one in seconds."""
    reading, writing = os.pipe()
    if not (child := _fork()):
        try:
            os.close(reading)
            signal.alarm(JOB_SECONDS)
            job(os.fdopen(writing, "w"))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as reports:
        try:
            yield child, reports
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _leftovers(run: Path, steps: list[int]) -> set[str]:
    return {path.name for path in run.glob("*")} - {f"step-{step}" for step in steps}


def _warm_up(run: Path, seed: int) -> tuple[Unbroken, float]:
    """The unbroken run, and about the seconds that a job needs to resume and to save twice."""
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    unbroken = Unbroken(seed)
    unbroken.digest_at(1)
    with tempfile.TemporaryDirectory(dir=run.parent) as warm:
        for _ in range(2):
            started = time.perf_counter()
            gpuckpt.save(warm, unbroken._training.state, overwrite=True)
            gpuckpt.restore(warm, unbroken._training.state["model"], prefix="model")
    return unbroken, 2 * (time.perf_counter() - started)


def _kill(child: int, reports: TextIO, lines: int, seconds: float) -> list[str]:
    """Kill a job so long after so many of its lines. Return all of them."""
    found = [reports.readline() for _ in range(lines)]
    time.sleep(seconds)
    os.kill(child, signal.SIGKILL)
    found += reports.readlines()
    ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    killed = ended is not None and (ended.si_code, ended.si_status) == (os.CLD_KILLED, signal.SIGKILL)
    require(killed, "a job hung, or ended by itself")
    return found


def kill_and_resume(run: Path, kills: int, seed: int) -> dict[str, Any]:
    (unbroken, span), chance, watcher = (
        _warm_up(run, seed),
        random.Random(seed),
        gpuckpt.CheckpointManager(run),
    )
    keep_every = EVERY * max(kills // 5, 3)  # a handful of steps, however long the run
    durable = mid_write = 0
    for kill in range(1, kills + 1):
        with forked(partial(_job, run, seed, keep_every, sys.maxsize)) as (child, reports):
            # A third of the kills come at the start, among the restore and the clearing of stale files.
            lines = _kill(child, reports, chance.randrange(3), chance.uniform(0, span))
        require("trouble\n" not in lines, f"job {kill} logged a warning")
        durable, steps = max([durable, *map(int, lines)]), watcher.steps()
        promised = {durable, *range(keep_every, durable, keep_every)} - {0}
        newer = len([step for step in steps if step > durable])
        lost = promised - set(steps) - ({durable} if newer >= KEEP else set())
        require(not lost, f"kill {kill} lost {sorted(lost)}, and left {steps}")
        for step in steps if kill == kills else steps[-KEEP - 2 :]:
            right = digest(gpuckpt.load(watcher.path(step))) == unbroken.digest_at(step)
            require(right, f"after kill {kill}, step {step} is not the unbroken run's")
        mid_write += bool(_leftovers(run, steps) - {".gpuckpt-run.lock"})
    last = (watcher.latest_step or 0) + EVERY * KEEP
    with forked(partial(_job, run, seed, keep_every, last)) as (_, reports):
        require(reports.read().split()[-1:] == [unbroken.digest_at(last)], "the final state is not the same")
    kept = sorted({*range(keep_every, last, keep_every), *range(last, last - EVERY * KEEP, -EVERY)})
    require(watcher.steps() == kept, f"the run ends with {watcher.steps()}, and should with {kept}")
    require(not _leftovers(run, kept), f"stale files are left: {sorted(_leftovers(run, kept))}")
    print(
        f"{kills:,} kills (target 1,000), {mid_write:,} of them with a save or a deletion unfinished: "
        f"no checkpoint lost, and step {last:,} equals the unbroken run's"
    )
    return {"kills": kills, "with_work_unfinished": mid_write, "last_step": last}


def _spoil(local: Path, chance: random.Random) -> str | None:
    """Lose the local folder, or damage a file of its newest step, or neither."""
    how = chance.choice([None, None, None, "lost", "damaged"])
    roots = sorted(local.glob("step-*/zarr.json"), key=lambda root: int(root.parent.name[5:]))
    if how is None or not roots:
        return None
    if how == "lost":
        shutil.rmtree(local)
        return how
    folder = roots[-1].parent
    file = chance.choice([roots[-1], folder / "local.json", *sorted(folder.rglob("c.*"))])
    data = bytearray(file.read_bytes())
    data[chance.randrange(min(len(data), 256))] ^= 1 << chance.randrange(8)
    file.write_bytes(data[: chance.choice([len(data), len(data) // 2])])
    return how


def kill_with_a_local_tier(run: Path, kills: int, seed: int) -> dict[str, Any]:
    (unbroken, span), chance, watcher = (
        _warm_up(run, seed),
        random.Random(seed),
        gpuckpt.CheckpointManager(run),
    )
    keep_every, promised, is_spoiled, counts = 2 * LOCAL_RUN_EVERY, 0, False, Counter[str]()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        local = Path(folder, "local")
        for kill in range(1, kills + 1):
            job = partial(_job_with_a_local_tier, run, local, seed, keep_every, sys.maxsize)
            with forked(job) as (child, reports):
                lines = _kill(child, reports, chance.randrange(6), chance.uniform(0, span))
            is_known = False  # whether the run directory is sure to know this job's local steps
            for what, step, *rest in map(str.split, lines):
                if what == "resumed":
                    require(
                        int(step) >= promised, f"job {kill} resumed step {step}, and {promised} was saved"
                    )
                    require(
                        step == "0" or rest[0] == unbroken.digest_at(int(step)), f"job {kill} resumed wrongly"
                    )
                    is_known = rest[1] == "True" and not is_spoiled
                    counts["resumed locally"] += rest[1] == "True"
                else:
                    require(rest != ["trouble"], f"job {kill} logged a warning")
                    is_known |= rest == ["False"]
                promised = max(promised, int(step)) if is_known else promised
            if how := _spoil(local, chance):
                counts[how] += 1
            is_spoiled = bool(how) or (is_spoiled and not is_known)
            promised = max(0 if how else promised, watcher.latest_step or 0)
        last = (watcher.latest_step or 0) // keep_every * keep_every + 4 * keep_every
        with forked(partial(_job_with_a_local_tier, run, local, seed, keep_every, last)) as (_, reports):
            require(
                reports.read().split()[-1:] == [unbroken.digest_at(last)], "the final state is not the same"
            )
        require([path.name for path in local.glob("step-*")] == [f"step-{last}"], "old local steps are left")
    kept = sorted({*range(keep_every, last + 1, keep_every), last - LOCAL_RUN_EVERY})
    require(watcher.steps() == kept, f"the run ends with {watcher.steps()}, and should with {kept}")
    for step in watcher.steps():
        require(digest(gpuckpt.load(watcher.path(step))) == unbroken.digest_at(step), f"step {step} is wrong")
    print(
        f"{kills:,} kills with a local tier: {counts['resumed locally']:,} resumed from it, "
        f"{counts['lost']:,} lost it and {counts['damaged']:,} damaged it. No kept step is missing, and step "
        f"{last:,} equals the unbroken run's"
    )
    return {"kills": kills, "last_step": last, **counts}


def _blocks_without_caches() -> int:
    """Counted in a fork, so that here the caches stay, and one with no bound shows."""
    reading, writing = os.pipe()
    if not (child := _fork()):
        try:
            for _, clear in memo._caches:
                clear()
            sys._clear_type_cache()  # Python's own, of attributes' names
            gc.collect()
            os.write(writing, b"%d" % sys.getallocatedblocks())
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(child, 0)
    with os.fdopen(reading) as answer:
        return int(answer.read())


def holdings() -> dict[str, int]:
    gc.collect()
    return {
        "resident KiB": disk.counter("self/status", "VmRSS"),
        "Python blocks": sys.getallocatedblocks(),
        "without caches": _blocks_without_caches(),
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
    }


def save_for_long(run: Path, saves: int, seed: int) -> dict[str, Any]:
    """No two saves have the same shapes or keys. The first third fills the buffers and caches."""
    chance, third, samples = random.Random(seed), saves // 3, []
    gc.freeze()  # so that a collection passes over PyTorch's own objects
    with gpuckpt.CheckpointManager(run, keep=KEEP, keep_best=("loss", "min", 1)) as manager:
        for step in range(1, saves + 1):
            rows = [chance.randrange(1, 2000 if k < 4 else 60) for k in range(24)]
            state = {
                f"{step}.{k}": np.full((n, 64 + step % 61), step, np.float32) for k, n in enumerate(rows)
            }
            state["torch"] = [torch.full((step, n % 7 + 1), step) for n in rows]
            manager.save(step, state, metrics={"loss": chance.random()})
            if step % max(1, third // 10) == 0:
                manager.restore_latest(state)
                samples.append((step, holdings()))
    print(f"{saves:,} saves with changing shapes (target 1,000); the peaks:")
    return {"saves": saves, "peaks": judge_growth(samples, third)}


def judge_growth(samples: list[tuple[int, dict[str, int]]], third: int) -> dict[str, dict[str, int]]:
    middle = [held for step, held in samples if third < step <= 2 * third]
    late = [held for step, held in samples if step > 2 * third]
    print(f"  {'':14}{'middle third':>14}{'last third':>14}{'at most':>14}")
    peaks = {}
    for name, slack in SLACK.items():
        before, after = (max(held[name] for held in part) for part in (middle, late))
        peaks[name] = {"middle_third": before, "last_third": after, "at_most": before + slack}
        print(f"  {name:14}{before:14,}{after:14,}{before + slack:14,}")
    grown = [name for name, peak in peaks.items() if peak["last_third"] > peak["at_most"]]
    require(not grown, f"these grew: {', '.join(grown)}")
    return peaks


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Kill a run many times; then save many times.")
    parser.add_argument("--kills", type=int, default=1000, help="0 leaves that part out")
    parser.add_argument("--local-kills", type=int, default=300, help="with a local tier; 0 leaves that out")
    parser.add_argument("--saves", type=int, default=1000, help="0 leaves that part out")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--directory", default=".", help="where to write")
    parser.add_argument("--json", type=Path, help="write the results there too")
    options = parser.parse_args(arguments)
    if min(options.kills, options.local_kills) < 0 or (options.saves and options.saves < 3):
        parser.error("the kills must be at least 0, and --saves 0 or at least 3")
    parts = {
        "killed": (kill_and_resume, options.kills),
        "local": (kill_with_a_local_tier, options.local_kills),
        "long": (save_for_long, options.saves),
    }
    results: dict[str, Any] = {"seed": options.seed, "passed": False}
    try:
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            for name, (part, size) in parts.items():
                if size:
                    started = time.perf_counter()
                    results[name] = part(Path(directory, name), size, options.seed)
                    results[name]["seconds"] = seconds = round(time.perf_counter() - started, 1)
                    print(f"  in {seconds} s", flush=True)
        results["passed"] = True
    finally:
        if options.json:
            options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
