"""What following a large repository costs."""

import shutil
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.plan import Plan
from benchmarks.results import Result
from tests.support.archives import Archive
from tests.support.repositories import Repository, wait_for_factor
from tests.support.torchserve import serve

MODELS, IDLE_SECONDS = 1000, 10


def releases(plan: Plan) -> Result:
    """Adding a model to 1,000"""
    seconds, idle = [], []
    with tempfile.TemporaryDirectory() as scratch:
        archive, repository = Archive(Path(scratch, "archive")), Repository(Path(scratch, "repository"))
        archive.config(f"loadbay: {{repository: {repository.folder}}}")
        first, entries = repository.scaler("first.pt"), {}
        for number in range(MODELS):
            shutil.copyfile(first, repository.folder / f"m{number}.pt")
            entries[f"m{number}"] = {"path": f"m{number}.pt"}
        repository.models(**entries)
        with serve(archive.folder, scratch) as server:
            worker = psutil.Process(server.wait_until_loaded()["workers"][0]["pid"])
            for number in range(plan.rounds):
                entries[name := f"new{number}"] = repository.times(3)
                repository.models(**entries)
                edited = time.monotonic()
                wait_for_factor(server, name, 3)
                seconds.append(time.monotonic() - edited)
                time.sleep(IDLE_SECONDS)
                idle.append(worker.cpu_percent(IDLE_SECONDS))
    result = Result()
    result.judge("from the edit to the first answer (s)", seconds, at_most=3)
    result.judge("the idle worker (% of a core)", idle, at_most=1)
    return result
