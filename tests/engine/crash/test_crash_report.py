import pytest

from loadbay.engine.crash.crash_report import CrashReport
from loadbay.engine.crash.death_monitor import DIED, STOPPED
from loadbay.engine.crash.records import LoadRecord, WorkerFiles

LOAD = LoadRecord(mark="net-0.json", load_timeout=60, response_timeout=120, rank=1)


@pytest.mark.parametrize(
    ("ending", "fatal", "is_blamed"),
    [
        (DIED, "Aborted", True),
        (DIED, None, True),
        (STOPPED, "Segmentation fault", True),
        (STOPPED, "Bus error", True),
        (STOPPED, "Illegal instruction", True),
        (STOPPED, "Aborted", False),
        (STOPPED, None, False),
    ],
)
def test_a_fault_is_blamed_though_torchserve_hung_up_before_the_monitor_looked(
    tmp_path, ending, fatal, is_blamed
):
    files = WorkerFiles(tmp_path, "worker")
    files.ending.write_text(f"{ending} 0.1")
    files.output.write_text(f"Fatal Python error: {fatal}\n" if fatal else "")
    failure = CrashReport(files, [LOAD]).failure_of(LOAD)
    assert (failure and (failure.kind, failure.rank)) == (("crashed", 1) if is_blamed else None)
