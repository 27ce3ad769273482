import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
def test_every_example_rule_fires_for_a_sick_archive_alone():
    cases = Path(__file__).with_name("alert_cases.yaml")
    run = subprocess.run(["promtool", "test", "rules", cases], capture_output=True, text=True, timeout=60)
    assert run.returncode == 0, run.stdout + run.stderr
