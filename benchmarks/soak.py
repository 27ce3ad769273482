"""Mixed traffic against a real server, with bad and poison requests, clients that leave, evictions and kills.

    .venv/bin/python -m benchmarks.soak [--minutes 10] [--frontend loadbay]

Each request is unique and each model multiplies by its own number, so a wrong or crossed answer shows.
Exits with 1 for any such answer, and unless memory, threads and file descriptors stay flat. Linux only.
"""

import argparse
import json
import random
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from itertools import cycle, product
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import requests

from benchmarks.environments import ROOT
from benchmarks.many_models import MIB, model_bytes, write_models
from tests.support.frontends import FRONTENDS
from tests.support.torchserve import QUICK_START, RunningServer

MODELS, ROOM, WIDTH, CLIENTS = 24, 8, 128, 4
FACTORS = {f"m{n}": n for n in range(1, MODELS + 1)} | {"chain": 2 * 3}
FRAGILE = {"isolated": {"isolate": True}, "unisolated": {}}
POISONS = {"crash": "ModelCrashed", "hang": "InferenceTimeout"}
# A heap that is still growing to its limit would hide a leak, or look like one.
JVM = {"vmargs": QUICK_START["vmargs"] + " -Xms128m -Xmx128m -XX:+AlwaysPreTouch"}
KILLS = {"torchserve": 1, "loadbay": 4}
# How far each median may rise from the middle of the run to its end. A load in progress holds a few of each.
ALLOWED = {
    "worker_mib": 8,
    "worker_threads": 2,
    "worker_fds": 8,
    "child_processes": 1,
    "frontend_mib": 16,
    "frontend_threads": 4,
    "frontend_fds": 4,
}


class Traffic:
    def __init__(self, base: str) -> None:
        self._base = base
        self.stop = threading.Event()
        self.outage = threading.Event()
        """Set while the worker is down, when a request may be lost, though never answered wrongly."""

    def run(self, seed: int) -> Counter[str]:
        dice, outcomes = random.Random(seed), Counter[str]()
        with requests.Session() as session:
            while not self.stop.is_set():
                outcomes[self._one(session, dice)] += 1
        return outcomes

    def _one(self, session: requests.Session, dice: random.Random) -> str:
        name = dice.choice(["m1", "m4", "chain"] if dice.random() < 0.6 else list(FACTORS))
        row = [dice.randrange(1 << 16) for _ in range(WIDTH)]
        bad = [(name, "[[1, 2", 400), (name, "[[1, 2]]", 400), (name, "", 400), (f"x{row[0]}", "[1]", 404)]
        route, body, status = dice.choice(bad) if dice.random() < 0.1 else (name, json.dumps([row]), 200)
        headers = {"Content-Type": "application/json"}
        reply = session.post(f"{self._base}/{route}", body, headers=headers, timeout=120)
        if reply.status_code == status and status != 200:
            return "refused"
        if reply.status_code == status and reply.json() == [[value * FACTORS[name] for value in row]]:
            return "right"
        if reply.status_code >= 500 and self.outage.is_set():
            return "lost_with_the_worker"
        return _wrong(route, status, reply)

    def leave(self) -> Counter[str]:
        """Clients that hang up in the middle of their request, or before its answer."""
        dice, outcomes, url = random.Random(0), Counter[str](), urlsplit(self._base)
        while not self.stop.wait(0.05):
            body = json.dumps([[dice.randrange(1 << 16) for _ in range(WIDTH)]]).encode()
            headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
            sent = body[: dice.choice([len(body), len(body), dice.randrange(len(body))])]
            with closing(HTTPConnection(url.netloc, timeout=120)) as client:
                client.request("POST", f"{url.path}/{dice.choice(list(FACTORS))}", sent, headers)
                time.sleep(dice.random() * 0.005)
            outcomes["clients_that_left"] += 1
        return outcomes

    def poison(self) -> Counter[str]:
        """Each poison must cost only its own request, so the same model must answer the next."""
        outcomes = Counter[str]()
        for number, (poison, name) in enumerate(cycle(product(POISONS, FRAGILE))):
            if self.stop.wait(1):
                break
            reply = self.send(name, poison)
            is_named = reply.status_code >= 500 and reply.json().get("type") == POISONS[poison]
            outcomes["poisons" if is_named else _wrong(name, POISONS[poison], reply)] += 1
            reply = self.send(name, [number])
            outcomes["right" if reply.json() == [number] else _wrong(name, [number], reply)] += 1
        return outcomes

    def send(self, name: str, body: object) -> requests.Response:
        return requests.post(f"{self._base}/{name}", json=body, timeout=120)


def _wrong(route: str, expected: object, reply: requests.Response) -> str:
    print(f"{route} should give {expected}, and gave {reply.status_code} {reply.text[:300]}", file=sys.stderr)
    return "wrong"


def _write_archive(scratch: Path) -> Path:
    """The weights lie outside it, so that they can be replaced."""
    models = write_models(scratch / "weights", MODELS, WIDTH)
    for name, entry in models.items():
        entry["path"] = str(scratch / "weights" / f"{name}.pt")
    models["m1"]["load"] = "eager"
    models["chain"] = {"class": "user_classes:Chain", "uses": ["m2", "m3"], "load": "lazy"}
    models |= {name: {"class": "user_classes:Fragile", "timeout": 2} | keys for name, keys in FRAGILE.items()}
    frontend = {"minWorkers": 1, "maxWorkers": 1, "batchSize": 64, "maxBatchDelay": 1}
    frontend["continuousBatching"] = True
    config = {**frontend, "loadbay": {"memory_budget": ROOM * model_bytes(WIDTH)}, "models": models}
    (folder := scratch / "zoo").mkdir()
    shutil.copy(ROOT / "benchmarks/user_classes.py", folder)
    (folder / "model-config.yaml").write_text(json.dumps(config, indent=1))
    return folder


def _usage(worker: psutil.Process) -> dict[str, float]:
    usage: dict[str, float] = {"child_processes": len(worker.children())}
    for name, process in {"worker": worker, "frontend": worker.parent()}.items():
        usage[f"{name}_mib"] = process.memory_info().rss / MIB
        usage[f"{name}_threads"] = process.num_threads()
        usage[f"{name}_fds"] = process.num_fds()
    return usage


def _ready_worker(server: RunningServer, after: psutil.Process | None = None) -> psutil.Process:
    def pids(report: dict) -> set[int]:
        return {one["pid"] for one in report["workers"] if one["state"] == "ready"} - {after and after.pid}

    def is_ready(report: dict) -> bool:
        # A death during a model's first load marks it as crashed. This is what the report's hint says to do.
        for mark in server.state_dir.glob("crashed/*.json"):
            with suppress(FileNotFoundError):
                mark.unlink()
        return bool(pids(report))

    return psutil.Process(*pids(server.wait(is_ready)))


def _end_workers(server: RunningServer, traffic: Traffic, kills: int, pause: float) -> psutil.Process:
    """Some by SIGKILL, and one by the poison that gets its model isolated. Gives the next."""
    worker = _ready_worker(server)
    for end in [psutil.Process.kill] * kills + [lambda _: traffic.send("unisolated", "crash")]:
        time.sleep(pause)
        traffic.outage.set()
        end(worker)
        worker = _ready_worker(server, after=worker)
        time.sleep(1)
        traffic.outage.clear()
    return worker


def _replace_files(weights: Path, worker: psutil.Process, until: float) -> list[dict[str, float]]:
    """One a second. Gives the usage after each."""
    dice, samples = random.Random(0), list[dict[str, float]]()
    while time.monotonic() < until or len(samples) < 8:
        shutil.copyfile(served := weights / f"m{dice.randint(1, 4)}.pt", weights / "next")
        (weights / "next").replace(served)
        time.sleep(1)
        samples.append(_usage(worker))  # which raises if this worker has died too
    return samples


def soak(minutes: float = 10, frontend: str = "torchserve") -> dict:
    """The figures, with `problems` empty if all is well."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = _write_archive(Path(scratch))
        is_own = frontend == "loadbay"
        serving = FRONTENDS[frontend].serve(folder, scratch, properties=None if is_own else JVM)
        with serving as server, ThreadPoolExecutor(CLIENTS + 2) as clients:
            _ready_worker(server)
            traffic, until = Traffic(server.base), time.monotonic() + minutes * 60
            runs = [clients.submit(traffic.run, seed) for seed in range(CLIENTS)]
            if is_own:
                runs.append(clients.submit(traffic.leave))
            try:
                worker = _end_workers(server, traffic, KILLS[frontend], pause=minutes * 60 / 20)
                runs.append(clients.submit(traffic.poison))
                samples = _replace_files(Path(scratch, "weights"), worker, until)
            finally:
                traffic.stop.set()
            outcomes = sum((run.result() for run in runs), Counter[str]())
            models, restarts = server.wait()["models"], server.restarts()
    evictions = sum(entry.get("evictions", 0) for entry in models.values())
    isolated = [name for name, entry in models.items() if entry.get("isolated")]
    quarter = len(samples) // 4
    windows = samples[quarter : 2 * quarter], samples[-quarter:]
    usage = {key: [round(statistics.median(s[key] for s in part), 1) for part in windows] for key in ALLOWED}
    problems = [f"{key} rose from {a} to {b}" for key, (a, b) in usage.items() if b - a > ALLOWED[key]]
    problems += [f"{outcomes['wrong']} wrong answers"] if outcomes["wrong"] else []
    counts = {"evictions": evictions, "right answers": outcomes["right"], "poisons": outcomes["poisons"]}
    problems += [f"there were no {what}" for what, count in counts.items() if not count]
    figures = {"frontend": frontend, "minutes": minutes, "restarts": restarts, "wrong": 0, **outcomes}
    figures |= {"evictions": evictions, "isolated": isolated}
    return figures | {"second_and_last_quarter": usage, "problems": problems}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--frontend", choices=FRONTENDS, default="torchserve")
    figures = soak(**vars(parser.parse_args()))
    print(json.dumps(figures, indent=2))
    return int(bool(figures["problems"]))


if __name__ == "__main__":
    sys.exit(main())
