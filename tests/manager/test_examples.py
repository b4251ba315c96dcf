"""The Slurm example and the soak, as users run them."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

import gpuckpt
from tests.conftest import FULL
from tests.disk import ROOT


def test_the_slurm_job_saves_on_its_signal_is_requeued_and_goes_on(tmp_path):
    tools = {
        "srun": f'echo $$; shift; exec "{sys.executable}" "$@"',
        "scontrol": 'echo scontrol "$@"',
    }
    for name, text in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    own = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT), "SLURM_JOB_ID": "17"}

    def submit(run, *arguments):
        command = ["bash", "examples/slurm.sbatch", tmp_path / run, *arguments]
        environment = os.environ | own | {"OMP_NUM_THREADS": "1"}
        return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)

    with submit("run") as job:
        pid = int(job.stdout.readline())
        assert job.stdout.readline() == "starting at step 1\n"
        os.kill(pid, signal.SIGUSR1)
        output = job.stdout.read()
    stopped = gpuckpt.open(tmp_path / "run").step
    assert job.returncode == 75 and output.startswith(f"saved step {stopped} ")
    assert output.endswith("scontrol requeue 17\n")
    with submit("run", "--steps", str(stopped + 20)) as job:
        output = job.stdout.read()
    assert job.returncode == 0 and f"starting at step {stopped + 1}\n" in output and "scontrol" not in output
    assert gpuckpt.open(tmp_path / "run")["optimizer/state/0/step"][...] == stopped + 20


def test_a_slurm_job_that_is_cancelled_waits_for_its_last_save_and_is_not_requeued():
    stand_ins = "srun() (kill -TERM $$; exit 75); scontrol() { echo requeued; }; . examples/slurm.sbatch"
    result = subprocess.run(["bash", "-c", stand_ins], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (75, "")


def test_a_short_soak_loses_no_checkpoint_and_holds_no_more(tmp_path):
    kills, saves = (72, 300) if FULL else (12, 90)
    sizes = f"--kills {kills} --local-kills {kills} --saves {saves}".split()
    arguments = [*sizes, "--directory", tmp_path, "--json", tmp_path / "j"]
    command = [sys.executable, "-m", "benchmarks.soak", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert re.match(rf"{kills} kills .*, [1-9]\d* of them .* no checkpoint lost", result.stdout)
    report = json.loads((tmp_path / "j").read_text())
    assert (report["passed"], report["killed"]["kills"], report["long"]["saves"]) == (True, kills, saves)
    assert report["local"]["resumed locally"] and os.listdir(tmp_path) == ["j"]


@pytest.mark.full
def test_the_benchmark_of_frequent_checkpoints_runs(tmp_path):
    arguments = [
        "--scale",
        "0.5",
        "--turns",
        "1",
        "--seconds",
        "2",
        "--kills",
        "1",
        "--delays",
        "0.1",
        "--directory",
        ".",
        "--json",
        "j",
    ]
    command = [sys.executable, "-m", "benchmarks.frequent", *arguments]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    found = json.loads((tmp_path / "j").read_text())
    assert {name: len(targets) for name, targets in found.items()} == {"overhead": 4, "resume": 1, "kills": 1}


def test_the_soak_sees_one_leaked_object_or_descriptor_per_save():
    from benchmarks import soak

    for name in ("without caches", "descriptors"):
        samples = [(step, dict.fromkeys(soak.SLACK, 0) | {name: step}) for step in range(33, 1001, 33)]
        with pytest.raises(SystemExit, match=f"grew: {name}$"):
            soak.judge_growth(samples, 333)
