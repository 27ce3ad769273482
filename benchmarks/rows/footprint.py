"""What it costs to have models loaded: memory, and time to start."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

from benchmarks import workloads
from benchmarks.contenders import CONTINUOUS, OWN_SERVER, PEERS, Settings
from benchmarks.environments import ROOT
from benchmarks.plan import Entry, Plan
from benchmarks.results import Result

MIB = 1 << 20
MEMORY, START = "memory (MiB PSS)", "start (s)"
# The other peers load with torch.jit.load, as the stock handler does.
LOADERS = {"loadbay": Settings(), "stock": Settings()}


def small(plan: Plan) -> Result:
    """8 small models"""
    servers = {"loadbay": Settings(), "loadbay-server": OWN_SERVER} | dict.fromkeys(PEERS, Settings())
    result = _memory_and_start(plan, servers | {"mlserver": Settings(workers=0)}, workloads.small())
    for measure, target in ((MEMORY, 0.3), (START, 0.4)):
        best = partial(result.best, measure, pick=min)
        result.compare(measure, best("loadbay-server"), best(*PEERS), at_most=1.0)
        result.compare(measure, best("loadbay"), best("stock"), at_most=target)
    return result


def archives(plan: Plan) -> Result:
    """12 small existing archives"""
    servers = {"loadbay": replace(CONTINUOUS, threads=1), "loadbay-start": Settings(), "stock": Settings()}
    result = _memory_and_start(plan, servers, workloads.existing())
    for label, models in result.remarks.items():
        if shared := [name for name, entry in models.items() if not entry["isolated"]]:
            raise RuntimeError(f"Under {label}, these have no process of their own: {', '.join(shared)}.")
    targets = {"loadbay": {MEMORY: 0.3, START: 0.35}, "loadbay-start": {MEMORY: 0.25, START: None}}
    for name, by_measure in targets.items():
        for measure, target in by_measure.items():
            ours, stock = (result.best(measure, one, pick=min) for one in (name, "stock"))
            result.compare(measure, ours, stock, at_most=target)
    return result


def workers(plan: Plan) -> Result:
    """Each further worker, on the demo's models"""
    result, models = Result(), workloads.demo()
    size = sum(model.file.stat().st_size for model in models)
    private, whole = "private memory of a load (% of the files)", "a second worker (MiB PSS)"
    entries = plan.entries(LOADERS)
    for entry in plan.turns(entries):
        result.add(entry, private, 100 * _bare_load(entry, models)["private_bytes"] / size)
    for entry in entries:
        memory = []
        for count in (1, 2):
            with entry.contender(models, workers=count).running() as server:
                for _ in range(3):  # so that every worker has run every model
                    server.traffic(0)
                memory.append(server.pss())
        result.add(entry, whole, (memory[1] - memory[0]) / MIB)
    if ours := result.best(private, "loadbay", pick=min):
        result.judge(f"{private}: {ours}", result.figures[private][ours], at_most=5)
    result.compare(whole, ours, result.best(whole, "stock", pick=min))
    return result


def large(plan: Plan) -> Result:
    """Loading 2 GiB"""
    result, models = Result(), workloads.large()
    load, cold, warm = "load (s)", "first answer, cold cache (s)", "first answer, warm cache (s)"
    for entry in plan.turns(plan.entries(LOADERS)):
        with models[0].file.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for measure in (cold, warm):
            with entry.contender(models).running() as server:
                result.add(entry, measure, server.start_seconds)
                server.traffic(0, clients=1)
        result.add(entry, load, _bare_load(entry, models)["seconds"])
    ours, stock = (result.best(load, name, pick=min) for name in LOADERS)
    result.compare(load, stock, ours, at_least=20)
    for measure in (warm, cold):
        result.compare(measure, ours, stock)
    return result


def _memory_and_start(plan: Plan, servers: dict[str, Settings], models: list[workloads.Served]) -> Result:
    result = Result()
    for entry in plan.turns(plan.entries(servers)):
        with entry.contender(models).running() as server:
            server.traffic(0)
            result.add(entry, MEMORY, server.pss() / MIB)
            result.add(entry, START, server.start_seconds)
            result.remarks[entry.label] = server.remarks()
    return result


def _bare_load(entry: Entry, models: list[workloads.Served]) -> dict:
    command = [sys.executable, "-Wignore", "-m", "benchmarks.bare_load", entry.name]
    return json.loads(subprocess.check_output([*command, *(model.file for model in models)], cwd=ROOT))
