"""Requests a second from 8 clients."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.contenders import CONTINUOUS, OWN_SERVER, Settings
from benchmarks.plan import Entry, Plan
from benchmarks.results import Result
from benchmarks.rows.footprint import MEMORY, MIB

RATE, P99 = "requests a second", "p99 (ms)"
PEERS = ("stock", "litserve", "mlserver")
TINY = {
    "loadbay": Settings(batch=8),
    "stock": Settings(batch=8),
    "litserve": Settings(batch=8),
    "mlserver": Settings(workers=0, batch=8),
}
# The best found with --set, on two cores.
MIXED = {
    "loadbay": Settings(workers=2, batch=4),
    "stock": Settings(workers=2),
    "litserve": Settings(workers=2),
    "mlserver": Settings(workers=2, batch=8),
}


def tiny(plan: Plan) -> Result:
    """A tiny model"""
    # The frontend waits its whole `maxBatchDelay` for a batch that the clients cannot fill.
    continuous = {"loadbay-continuous": CONTINUOUS, "loadbay-continuous-8": replace(CONTINUOUS, batch=8)}
    result = race(
        plan,
        plan.entries(TINY | continuous | {"loadbay-server": OWN_SERVER}),
        workloads.tiny(),
        jvm_warm_up=3,
    )
    ours = result.best(RATE, "loadbay")
    stock = result.best(RATE, "stock")
    result.compare(RATE, ours, stock, at_least=1.0)
    for name in continuous:
        result.compare(RATE, result.best(RATE, name), stock, at_least=0.8)
    result.compare(RATE, result.best(RATE, "loadbay-server"), stock)
    result.compare(RATE, ours, result.best(RATE, "litserve", "mlserver"))
    return result


def handler(plan: Plan) -> Result:
    """An existing handler on a tiny model"""
    contenders = {"loadbay-start": TINY["stock"], "stock": TINY["stock"]}
    result = race(plan, plan.entries(contenders), workloads.tiny(), jvm_warm_up=3)
    ours, stock = (result.best(RATE, name) for name in contenders)
    result.compare(RATE, ours, stock, at_least=1.0)
    result.compare(P99, ours, stock)
    return result


def mixed(plan: Plan) -> Result:
    """The demo's models, float32"""
    tuned = {f"{name}-optimize": replace(MIXED[name], optimize=True) for name in ("loadbay", "mlserver")}
    tuned["mlserver-onnx"] = replace(MIXED["mlserver"], onnx=True)
    one_worker_modes = {"loadbay-continuous": CONTINUOUS, "loadbay-replicas": replace(CONTINUOUS, replicas=2)}
    entries = plan.entries(MIXED | tuned | one_worker_modes)
    result = race(plan, entries, workloads.demo())
    for entry in entries:
        if entry.name.startswith("loadbay") and entry.settings.replicas > 1:
            running = result.remarks[entry.label]["resnet"].get("replicas", 1)
            if running != entry.settings.replicas:
                raise RuntimeError(f"{entry.label} ran {running} of {entry.settings.replicas} replicas.")
    peer = result.best(RATE, *PEERS)
    for name, target in {"loadbay": 1.0, "loadbay-optimize": 1.3}.items():
        result.compare(RATE, result.best(RATE, name), peer, at_least=target)
        result.compare(P99, result.best(RATE, name), peer, at_most=1.0)
    for name in ("mlserver-optimize", "mlserver-onnx"):
        result.compare(RATE, result.best(RATE, "loadbay-optimize"), result.best(RATE, name))
    one_worker, workers = result.best(RATE, "loadbay-continuous"), result.best(RATE, "loadbay")
    replicas = result.best(RATE, "loadbay-replicas")
    result.compare(RATE, replicas, workers, at_least=0.95)
    result.compare(P99, replicas, workers)
    if one_worker and workers:
        for entry in entries:
            if entry.label in (one_worker, replicas, workers):
                result.add(entry, MEMORY, _memory_alone(entry, workloads.demo(), plan.seconds) / MIB)
        result.compare(RATE, one_worker, workers, at_least=0.95)
        result.compare(P99, one_worker, workers)
        result.compare(MEMORY, one_worker, workers, at_most=1.0)
        result.compare(MEMORY, replicas, workers)
    return result


def bfloat16(plan: Plan) -> Result:
    """The demo's models, bfloat16"""
    contenders = {name: replace(settings, dtype="bfloat16") for name, settings in MIXED.items()}
    contenders["loadbay"] = replace(contenders["loadbay"], optimize=True)
    is_native = "bf16" in Path("/proc/cpuinfo").read_text()
    if not is_native and not plan.only:  # Emulated, one picture takes seconds.
        contenders = {"loadbay": contenders["loadbay"]}
    contenders["stock-float32"] = MIXED["stock"]
    result = race(plan, plan.entries(contenders), workloads.demo())
    ours = result.best(RATE, "loadbay")
    result.compare(RATE, ours, result.best(RATE, "stock-float32"), at_least=2.0)
    if not is_native:
        result.caveat = "this CPU has no bfloat16 instructions"
    result.compare(RATE, ours, result.best(RATE, *PEERS))
    return result


def _memory_alone(entry: Entry, models: list[workloads.Served], seconds: float) -> int:
    """In a race the servers share pages, which lowers the PSS of each."""
    with entry.contender(models).running() as server:
        server.traffic(seconds)
        return server.pss()


def race(plan: Plan, entries: list[Entry], models: list[workloads.Served], jvm_warm_up: int = 1) -> Result:
    """Warm every server up, for a round's time or `jvm_warm_up` times that, then run one at a time."""
    result, servers = Result(), {}
    with ExitStack() as stack:
        for entry in entries:
            print(f"  starting {entry.label}", file=sys.stderr)
            server = servers[entry] = stack.enter_context(entry.contender(models).running())
            server.traffic(0)  # TorchScript profiles and compiles in its first calls, however long they take.
            server.traffic(plan.seconds * (jvm_warm_up if server.is_jvm else 1))
            result.remarks[entry.label] = server.remarks()
            server.pause()
        for entry in plan.turns(entries):
            servers[entry].resume()
            servers[entry].traffic(0)  # Timers that fell due during the pause fire now.
            traffic = servers[entry].traffic(plan.seconds)
            servers[entry].pause()
            result.add(entry, RATE, len(traffic.latencies) / traffic.seconds)
            result.add(entry, P99, float(np.percentile(traffic.latencies, 99)) * 1000)
    return result
