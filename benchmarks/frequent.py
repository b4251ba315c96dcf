"""What `overhead=` really costs, how fast a local step resumes, and how much work it saves. Linux only."""

import argparse
import json
import logging
import math
import mmap
import os
import random
import signal
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import count, product
from pathlib import Path
from typing import Any, TextIO
from unittest import mock

import numpy as np
import torch

import gpuckpt
from gpuckpt._store.transaction import LocalTransaction

from .soak import forked
from .targets import Target, judge

BUDGETS = (0.01, 0.05)
_CALM_SECONDS = 0.15  # after a commit, in which the old step is deleted
PARTS = ("overhead", "resume", "kills")


class Training:
    """Each step keeps one core and the GIL busy for some milliseconds, and changes the state."""

    def __init__(self, nbytes: float) -> None:
        self.state = {f"w{k}": torch.ones(max(1, int(nbytes / 4 / 16))) for k in range(16)}
        self._matrix = torch.rand(96, 96)

    def step(self) -> None:
        for _ in range(200):
            self._matrix @ self._matrix
        for tensor in self.state.values():
            tensor[0] += 1


@contextmanager
def places(directory: Path) -> Iterator[tuple[Path, Path]]:
    with (
        tempfile.TemporaryDirectory(dir=directory) as disk,
        tempfile.TemporaryDirectory(dir="/dev/shm") as memory,
    ):
        yield Path(disk, "run"), Path(memory, "local")


class _Watched(logging.Handler):
    """A state, and a log handler, that between them know whether a save is running or has just been."""

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__()
        self._state, self.saves, self.calm_from = state, 0, 0.0

    def state_dict(self) -> dict[str, Any]:
        self.calm_from = math.inf  # the first call prepares the buffers, and a save soon follows it
        return self._state

    def load_state_dict(self, _: object) -> None:
        raise NotImplementedError

    def emit(self, record: logging.LogRecord) -> None:
        self.saves, self.calm_from = self.saves + 1, time.perf_counter() + _CALM_SECONDS


def _long_run(training: Training, manager: gpuckpt.CheckpointManager, seconds: float) -> tuple[float, int]:
    """The share of the time that was lost, and the saves.

    The control is the same loop's steps that are well clear of any save, without their calls to the manager.
    """
    watched, log, control = _Watched(training.state), logging.getLogger("gpuckpt"), []
    log.addHandler(watched)
    log.setLevel(logging.INFO)
    started = time.perf_counter()
    for step in count(1):
        before = time.perf_counter()
        training.step()
        if watched.calm_from <= before:
            control.append(time.perf_counter() - before)
        manager.save(step, watched)
        if (elapsed := time.perf_counter() - started) > seconds and watched.calm_from <= before:
            break
    log.removeHandler(watched)
    log.setLevel(logging.NOTSET)
    return 1 - step * statistics.fmean(control) / elapsed, watched.saves


def overhead(args: argparse.Namespace) -> list[Target]:
    training, found = Training(128e6 * args.scale), []
    print("Overhead, times the budget")
    for budget, where in product(BUDGETS, ("disk", "tmpfs")):
        seconds = args.seconds * max(BUDGETS) / budget  # so each may lose as much, and pays for as many saves
        with places(args.directory) as (run, local):
            tier: dict[str, Any] = {"local": local, "every": 10**9} if where == "tmpfs" else {}
            with gpuckpt.CheckpointManager(run, overhead=budget, keep=1, **tier) as manager:
                measured, saves = _long_run(training, manager, seconds)
        reported = manager.stats["checkpoint/overhead"]
        figure = f"{budget:.0%} {where}, {seconds:g} s: {measured:.2%}, {saves} saves; stats {reported:.2%}"
        found.append(judge(figure, measured / budget, "at most", 1.5))
    return found


def resume(args: argparse.Namespace) -> list[Target]:
    state, times = Training(1e9 * args.scale).state, {"restore": list[float](), "resume": list[float]()}
    with places(args.directory) as (run, local):
        with gpuckpt.CheckpointManager(run, every=2, local=local) as manager:
            for step in (2, 3):
                manager.save(step, state)
        gpuckpt.save(plain := local.with_name("plain"), state)
        for _ in range(args.turns):
            for name, own in times.items():
                for tensor in state.values():
                    tensor.zero_()
                # With a schedule, a manager would start to make its buffers beside the next turn.
                manager, started = gpuckpt.CheckpointManager(run, local=local), time.perf_counter()
                status = manager.restore_latest(state) if name == "resume" else gpuckpt.restore(plain, state)
                own.append(time.perf_counter() - started)
                if not (
                    status and status.local == (name == "resume") and all(it.all() for it in state.values())
                ):
                    raise AssertionError(f"the {name} went wrong")
    restore, resumed = (statistics.median(own) for own in times.values())
    print("A resume from tmpfs, times the rate of a plain restore from there")
    return [
        judge(f"{1e3 * resumed:.0f} ms against {1e3 * restore:.0f} ms", restore / resumed, "at least", 0.9)
    ]


def _slowed(seconds: float) -> AbstractContextManager[object]:
    """A model of slower storage: each save to the run directory takes longer, on no more processor time."""
    commit = LocalTransaction.commit

    def late(*arguments: Any) -> None:
        time.sleep(seconds)
        commit(*arguments)

    return mock.patch.object(LocalTransaction, "commit", late) if seconds else nullcontext()


def _job(run: Path, nbytes: float, options: dict[str, Any], board: Any, reports: TextIO) -> None:
    """`board` has the step that was resumed, the last that was trained, and the overhead so far."""
    warnings.simplefilter("ignore")
    training, manager = Training(nbytes), gpuckpt.CheckpointManager(run, keep=1, **options)
    resumed = manager.restore_latest(training.state)
    board[:2] = first = resumed.step if resumed and resumed.step else 0
    if training.state["w0"][0] != 1 + first:
        raise AssertionError(f"step {first} was restored wrongly")
    print(file=reports, flush=True)
    for step in count(first + 1):
        training.step()
        board[1] = step
        manager.save(step, training.state)
        if step % 16 == 0:
            board[2] = manager.stats["checkpoint/overhead"]


def _redone(run: Path, nbytes: float, options: dict[str, Any], lives: list[float]) -> tuple[float, float]:
    """The steps that are trained again after each kill, and the overhead, on average."""
    board, redone, shares, trained = np.frombuffer(mmap.mmap(-1, 24), np.float64), [], [], None
    for seconds in [*lives, 0]:
        with forked(partial(_job, run, nbytes, options, board)) as (child, reports):
            if not reports.readline():
                raise AssertionError("a job failed")
            if trained is not None:
                redone.append(trained - board[0])
            time.sleep(seconds)
            os.kill(child, signal.SIGKILL)
        trained = board[1]
        shares += [board[2]] * bool(seconds)
    return statistics.fmean(redone), statistics.fmean(shares)


def kills(args: argparse.Namespace) -> list[Target]:
    nbytes, budget, chance, found = 32e6 * args.scale, BUDGETS[-1], random.Random(0), []
    with places(args.directory) as (run, _):
        gpuckpt.save(run, Training(nbytes).state)  # so that each job inherits the kernels
    print(
        f"Redone steps with a local tier, times those without, over {args.kills} kills at overhead={budget}"
    )
    for delay in args.delays:
        # Several saves fit in each life.
        lives = [max(args.seconds / 20, 2.5 * delay) * chance.uniform(1, 1.5) for _ in range(args.kills)]
        with _slowed(delay), places(args.directory) as (run, local):
            without = _redone(run.with_name("alone"), nbytes, {"overhead": budget}, lives)
            options = {"overhead": budget, "local": local, "every_seconds": max(lives)}
            tiered = _redone(run, nbytes, options, lives)
        storage = f"{delay:g} s slower" if delay else "this disk"
        figure = (
            f"{storage}: {tiered[0]:.1f} at {tiered[1]:.1%}, against {without[0]:.1f} at {without[1]:.1%}"
        )
        found.append(judge(figure, float(tiered[0] / max(without[0], 1)), "at most", 0.1))
    return found


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.frequent", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--scale", type=float, default=1, help="of the states' bytes (default: 1)")
    parser.add_argument("--turns", type=int, default=7, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=60, help="of a run at 5%% (default: %(default)s)")
    parser.add_argument("--kills", type=int, default=10, help="default: %(default)s")
    parser.add_argument(
        "--delays", type=float, nargs="+", default=[0, 2], help="seconds added to each save to the run"
    )
    parser.add_argument("--directory", type=Path, default=Path("benchmark-data"))
    parser.add_argument("--json", type=Path, help="where to write the figures")
    args = parser.parse_args(arguments)
    args.directory.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    parts = {"overhead": overhead, "resume": resume, "kills": kills}
    found = {name: parts[name](args) for name in args.parts}
    if args.json:
        args.json.write_text(json.dumps(found, indent=2) + "\n")


if __name__ == "__main__":
    main()
