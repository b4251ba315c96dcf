"""That the local tier's benchmark runs. It checks each step that it restores."""

import json
import subprocess
import sys

import pytest

from tests.benchmarks.test_benchmarks import ROOT


@pytest.mark.full
def test_a_resume_and_the_redone_steps_are_judged(tmp_path):
    options = [
        "--parts",
        "resume",
        "kills",
        "--scale",
        "0.01",
        "--seconds",
        "5",
        "--kills",
        "2",
        "--delays",
        "0",
    ]
    places = ["--directory", tmp_path, "--json", output := tmp_path / "found.json"]
    subprocess.run([sys.executable, "-m", "benchmarks.frequent", *options, *places], cwd=ROOT, check=True)
    found = json.loads(output.read_text())
    assert {part: [target["limit"] for target in own] for part, own in found.items()} == {
        "resume": [0.9],
        "kills": [0.1],
    }
