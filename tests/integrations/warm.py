"""Runs each test in a fork of one process, which has imported the test's library once.

The `rig` fixture names a module. pytest's own process never imports it, and has too many threads to fork.
"""

import gc
import importlib
import io
import json
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import contextmanager, redirect_stdout
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from unittest import mock

from gpuckpt._store import system
from tests.disk import through_python


def start(function, *args, **kwargs):
    """Call it in a child, and return a function that gives its result, or raises its failure."""
    ours, theirs = Pipe()
    if not (pid := os.fork()):
        try:
            signal.alarm(400)
            theirs.send_bytes(pickle.dumps((function(*args, **kwargs), None)))
        except BaseException:
            theirs.send_bytes(pickle.dumps((None, traceback.format_exc())))
        finally:
            os._exit(0)
    theirs.close()

    def result():
        try:
            # A child's own children hold the pipe too, so its death alone gives no end of file.
            while not ours.poll(1):
                if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) and not ours.poll():
                    raise EOFError
            value, failure = pickle.loads(ours.recv_bytes())
        except EOFError:
            return signal.Signals(os.WTERMSIG(os.waitpid(pid, 0)[1]))
        finally:
            ours.close()
        os.waitpid(pid, 0)
        assert failure is None, failure
        return value

    return result


def killed(function, *args, **kwargs):
    assert start(function, *args, **kwargs)() == signal.SIGKILL


def on_ranks(size, function, *args, **kwargs):
    """Each gloo rank's result, or the signal that killed it. They are launched as by `torchrun`."""

    def rank(number, folder):
        import torch.distributed as dist

        for name, value in (("RANK", number), ("WORLD_SIZE", size)):
            os.environ[name] = os.environ[f"LOCAL_{name}"] = str(value)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=number, world_size=size)
        # Before Python 3.12, a fork hangs if one of Gloo's threads is just entering Python to free a tensor.
        os.register_at_fork(before=lambda: time.sleep(0.02))
        result = function(*args, **kwargs)
        dist.barrier()
        return result

    with tempfile.TemporaryDirectory() as folder:
        return [result() for result in [start(rank, number, folder) for number in range(size)]]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def slow():
    """A save takes longer than several steps."""
    real = system.write_at
    delayed = mock.patch.object(system, "write_at", lambda *args: (time.sleep(0.05), real(*args))[1])
    with through_python(), delayed:
        yield


def modes(folder, pattern):
    return {path.stat().st_mode & 0o777 for path in Path(folder).glob(pattern)}


def benchmark(library):
    """The contenders of a tiny run, which it both prints and records."""
    from benchmarks import trainers

    tiny = f"--libraries {library} --scale 0.0005 --checkpoints 2 --interval 0 --json out/lost.json"
    with redirect_stdout(io.StringIO()) as printed, mock.patch.object(trainers, "STEPS", 2):
        trainers.main(tiny.split())
    assert os.listdir() == ["out"]
    recorded = list(json.loads(Path("out/lost.json").read_text())["seconds_lost"][library])
    assert [line.split()[1] for line in printed.getvalue().splitlines()[1:]] == [*recorded, "best"]
    return recorded


def _test(rig, module, name, arguments):
    os.chdir(arguments.get("tmp_path", "."))
    warnings.simplefilter("error")
    rig.quiet()
    getattr(module, name)(rig=rig, **arguments)


def serve(rig, connection):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        rig.warm_up()
        os.chdir("/")
    gc.freeze()  # or each collection in a fork walks, and copies, the whole library
    while request := connection.recv():
        module, name, arguments = request
        try:
            died = start(_test, rig, importlib.import_module(module), name, arguments)()
            connection.send(died and f"the test died of {died!r}")
        except AssertionError as failure:
            connection.send(str(failure))


if __name__ == "__main__":
    serve(importlib.import_module(sys.argv[1]), Connection(int(sys.argv[2])))
