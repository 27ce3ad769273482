import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/migration-demo"


def run_demo(*server):
    run = subprocess.run([SCRIPT, *server], capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.fixture(scope="module")
def printed():
    return run_demo("loadbay", "serve")


def test_a_deploy_script_releases_a_version_and_stops(printed):
    answers = [line.strip() for line in printed.splitlines() if line.startswith("  ")]
    assert [answer[:3] for answer in answers] == [*["200"] * 9, "404", "200"]
    assert [answer[-5:-2] for answer in answers if "Hello, world" in answer] == ["1.0", "2.0", "1.0", "2.0"]
    assert answers[-1].endswith('"batchSize": 2, "maxBatchDelay": 5, "workers": ["READY", "READY"]}]')
    assert printed.endswith("Nothing answers.\n")


@pytest.mark.long
def test_it_prints_the_same_under_torchserve(printed):
    assert printed == run_demo("torchserve")
