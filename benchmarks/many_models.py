"""More models than memory, and many more models, under real servers. Linux only.

    .venv/bin/python -m benchmarks.many_models [under_budget] [scaling] [eager] [failed]

A worker's start is the time from the creation of its process to its first answer, so the JVM's is left out.
"""

import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests
import torch

from tests.support.archives import eventually
from tests.support.own_server import serve_own
from tests.support.torchserve import RunningServer, serve

MIB = 1 << 20
LAYERS = 4


def write_models(folder: Path, count: int, width: int) -> dict[str, dict[str, object]]:
    """Lazy models m1, m2, ..., each of which multiplies by its number. Gives their entries."""
    folder.mkdir()
    layers = [torch.nn.Linear(width, width, bias=False) for _ in range(LAYERS)]
    for layer in layers:
        torch.nn.init.eye_(layer.weight)
    traced = torch.jit.trace(torch.nn.Sequential(*layers).eval(), torch.zeros(1, width))
    entries: dict[str, dict[str, object]] = {}
    for n in range(1, count + 1):
        layers[0].weight.data.fill_diagonal_(n)
        traced.save(str(folder / f"m{n}.pt"))
        entries[f"m{n}"] = {"path": f"m{n}.pt", "load": "lazy", "warmup": {"shape": [1, width]}}
    return entries


def model_bytes(width: int) -> int:
    return LAYERS * width * width * 4


def mapped_bytes(worker: psutil.Process) -> int:
    """The resident pages of the model files that it maps."""
    return sum(region.rss for region in worker.memory_maps() if region.path.endswith(".pt"))


@dataclass
class _Zoo:
    server: RunningServer
    session: requests.Session
    width: int
    worker: psutil.Process
    start_seconds: float = 0

    def ask(self, n: int) -> float:
        """The milliseconds that this model takes to give the right answer."""
        started = time.perf_counter()
        reply = self.session.post(f"{self.server.base}/m{n}", json=[[1] * self.width], timeout=60)
        spent = time.perf_counter() - started
        if reply.json() != [[n] * self.width]:
            raise AssertionError(f"m{n} answered {reply.text[:300]}")
        return spent * 1000


@contextmanager
def _zoo(count: int, width: int, room: int, own_server: bool) -> Iterator[_Zoo]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "zoo")
        models = write_models(folder, count, width)
        config = {"loadbay": {"memory_budget": room * model_bytes(width)}, "models": models}
        (folder / "model-config.yaml").write_text(json.dumps(config, indent=1))
        if own_server:
            serving = serve_own(folder, scratch, "--no-access-log")
        else:
            serving = serve(folder, scratch, archive_format="no-archive")
        with serving as server, requests.Session() as session:
            zoo = _Zoo(server, session, width, psutil.Process(server.wait()["workers"][0]["pid"]))
            zoo.ask(1)
            # Both count from boot. The wall-clock time of boot is known only to the second.
            born = zoo.worker.create_time() - psutil.boot_time()
            zoo.start_seconds = round(time.clock_gettime(time.CLOCK_BOOTTIME) - born, 2)
            yield zoo


def under_budget(
    count: int = 100, room: int = 10, rounds: int = 3, own_server: bool = False
) -> dict[str, float]:
    """Models of 4 MiB, asked in turn so that every request loads one and evicts another.

    Memory is the worker's growth in resident pages since it held one model, plus that model's weights.
    It is read after every request.
    """
    width = 512
    with _zoo(count, width, room, own_server) as zoo:
        empty = zoo.worker.memory_info().rss - mapped_bytes(zoo.worker)
        cold, resident, mapped = [], [], []
        for turn in range(1, count * rounds + 1):
            cold.append(zoo.ask(turn % count + 1))
            resident.append(zoo.worker.memory_info().rss - empty)
            if turn % room == 0:
                mapped.append(mapped_bytes(zoo.worker))
        evictions = sum(entry["evictions"] for entry in zoo.server.wait()["models"].values())
    p99 = statistics.quantiles(cold, n=100, method="inclusive")[-1]
    return {
        "budget_mib": room * model_bytes(width) / MIB,
        "peak_files_mib": round(max(mapped) / MIB, 1),
        "peak_growth_mib": round(max(resident) / MIB, 1),
        "evictions": evictions,
        "cold_median_ms": round(statistics.median(cold), 1),
        "cold_p99_ms": round(p99, 1),
        "worker_start_s": zoo.start_seconds,
        "cold_p99_over_start": round(p99 / 1000 / zoo.start_seconds, 4),
    }


def scaling(few: int = 1000, many: int = 10_000, own_server: bool = False) -> dict[str, float]:
    """Tiny lazy models under a budget for 10. Each figure comes for both counts, with their ratio."""
    with _zoo(few, 8, 10, own_server) as small, _zoo(many, 8, 10, own_server) as large:
        zoos = {few: small, many: large}
        measured = {
            "start_s": {count: zoo.start_seconds for count, zoo in zoos.items()},
            "worker_mib": {count: zoo.worker.memory_full_info().uss / MIB for count, zoo in zoos.items()},
            "cold_median_ms": _median_ms(zoos, random.Random(0).sample(range(2, few + 1), min(few - 1, 90))),
        }
        _median_ms(zoos, [1] * 500)  # The JVM compiles meanwhile.
        measured["warm_median_ms"] = _median_ms(zoos, [1] * 500)
    figures = {}
    for key, by_count in measured.items():
        figures |= {f"{key}_{count}": round(value, 2) for count, value in by_count.items()}
        figures[f"{key}_ratio"] = round(by_count[many] / by_count[few], 2)
    return figures


def _median_ms(zoos: dict[int, _Zoo], models: list[int]) -> dict[int, float]:
    """The servers take turns, so that the machine's changing speed favours neither."""
    turns = [{count: zoo.ask(n) for count, zoo in zoos.items()} for n in models]
    return {count: statistics.median(turn[count] for turn in turns) for count in zoos}


def eager(count: int = 10_000, part: int = 500) -> dict[str, float]:
    """The worker's CPU time for each of the first and the last loads of many tiny eager models."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "zoo")
        models = {name: entry | {"load": "eager"} for name, entry in write_models(folder, count, 8).items()}
        (folder / "model-config.yaml").write_text(json.dumps({"models": models}, indent=1))
        with serve(folder, scratch, archive_format="no-archive", wait=False) as server:
            worker = _worker_of(server)

            def reach(loads: int) -> tuple[int, float]:
                # From the log, since a report on so many models would cost the worker more than a load.
                while (done := server.log().count(" is ready (")) < loads:
                    time.sleep(0.5)
                return done, _cpu_seconds(worker)

            def milliseconds_each(start: int) -> float:
                (first, before), (last, after) = reach(start), reach(start + part)
                return round(1000 * (after - before) / (last - first), 1)

            early, late = milliseconds_each(1), milliseconds_each(count - part)
    return {"first_loads_cpu_ms": early, "last_loads_cpu_ms": late, "ratio": round(late / early, 2)}


def failed(count: int = 10_000, seconds: float = 10) -> dict[str, float]:
    """What an idle worker costs when every model's file is missing, and the size of its `_ready`."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "zoo")).mkdir()
        models = {f"m{n}": {"path": f"{scratch}/m{n}.pt"} for n in range(count)}
        (folder / "model-config.yaml").write_text(json.dumps({"models": models}, indent=1))
        with serve(folder, scratch, archive_format="no-archive", wait=False) as server:
            worker = _worker_of(server)
            readiness = server.get("_ready")
            if readiness.json().get("type") != "ModelLoadFailure":
                raise AssertionError(f"_ready answered {readiness.text[:300]}")
            time.sleep(seconds)
            before = _cpu_seconds(worker)
            time.sleep(seconds)
            cores = (_cpu_seconds(worker) - before) / seconds
    return {"idle_cores": round(cores, 3), "ready_bytes": len(readiness.content)}


def _worker_of(server: RunningServer) -> psutil.Process:
    return psutil.Process(int(eventually(lambda: re.search(r"\[PID](\d+)", server.log()))[1]))


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


if __name__ == "__main__":
    measures = {one.__name__: one for one in (under_budget, scaling, eager, failed)}
    chosen = {name: measures[name] for name in sys.argv[1:] or measures}
    json.dump({name: measure() for name, measure in chosen.items()}, sys.stdout, indent=2)
