"""Requests a second from 8 clients."""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.contenders import FRONTENDS, OWN_SERVER, PEERS, Contender, Settings
from benchmarks.plan import Entry, Plan
from benchmarks.results import Result

RATE, P99 = "requests a second", "p99 (ms)"
# The best found with --set, on two cores.
TINY = {
    "loadbay": Settings(workers=2, batch=4),
    "loadbay-server": replace(OWN_SERVER, batch=4),
    "stock": Settings(batch=8),
    "litserve": Settings(batch=8),
    "mlserver": Settings(workers=0, batch=8),
    "ray": Settings(batch=8, delay=0),
    "triton": Settings(workers=2, batch=4),
    "mosec": Settings(batch=4),
}
MIXED = {
    "loadbay": Settings(workers=2, batch=4),
    "loadbay-server": replace(OWN_SERVER, threads=1, replicas=2),
    "stock": Settings(workers=2),
    "litserve": Settings(workers=2),
    "mlserver": Settings(workers=2, batch=8),
    "ray": Settings(workers=2, model_threads=True),
    "triton": Settings(workers=2),
    "mosec": Settings(workers=2, batch=4),
}


def tiny(plan: Plan) -> Result:
    """A tiny model"""
    result = race(plan, plan.entries(TINY), workloads.tiny(), jvm_warm_up=3)
    own_server, stock = result.best(RATE, "loadbay-server"), result.best(RATE, "stock")
    result.compare(RATE, own_server, stock, at_least=1.2)
    result.compare(RATE, own_server, result.best(RATE, *PEERS), at_least=1.0)
    result.compare(RATE, result.best(RATE, "loadbay"), stock, at_least=0.9)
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
    tuned = {f"{name}-optimize": replace(MIXED[name], optimize=True) for name in FRONTENDS}
    tuned["mlserver-onnx"] = replace(MIXED["mlserver"], onnx=True)
    result = race(plan, plan.entries(MIXED | tuned), workloads.demo())
    peer = result.best(RATE, *PEERS)
    for name, target in {"loadbay-server": 1.0, "loadbay-server-optimize": 1.3}.items():
        result.compare(RATE, result.best(RATE, name), peer, at_least=target)
        result.compare(P99, result.best(RATE, name), peer, at_most=1.0)
    for name in ("loadbay", "loadbay-optimize"):
        for measure in (RATE, P99):
            result.compare(measure, result.best(RATE, name), peer)
    result.compare(RATE, result.best(RATE, "loadbay-server-optimize"), result.best(RATE, "mlserver-onnx"))
    return result


def bfloat16(plan: Plan) -> Result:
    """The demo's models, bfloat16"""
    contenders = {name: replace(settings, dtype="bfloat16") for name, settings in MIXED.items()}
    ours = {name: replace(contenders[name], optimize=True) for name in FRONTENDS}
    contenders |= ours
    is_native = "bf16" in Path("/proc/cpuinfo").read_text()
    if not is_native and not plan.only:  # Emulated, one picture takes seconds.
        contenders = ours
    contenders["stock-float32"] = MIXED["stock"]
    result = race(plan, plan.entries(contenders), workloads.demo())
    for name in FRONTENDS:
        result.compare(RATE, result.best(RATE, name), result.best(RATE, "stock-float32"), at_least=2.0)
        result.compare(RATE, result.best(RATE, name), result.best(RATE, *PEERS))
    if not is_native:
        result.caveat = "this CPU has no bfloat16 instructions"
    return result


def race(plan: Plan, entries: list[Entry], models: list[workloads.Served], jvm_warm_up: int = 1) -> Result:
    """Start every server, then run one at a time."""
    result = Result()
    with paused_servers(plan, entries, models, result, jvm_warm_up) as servers:
        for entry in plan.turns(entries):
            with turn(servers[entry]) as server:
                traffic = server.traffic(plan.seconds)
            result.add(entry, RATE, len(traffic.latencies) / traffic.seconds)
            result.add(entry, P99, float(np.percentile(traffic.latencies, 99)) * 1000)
    return result


@contextmanager
def paused_servers(
    plan: Plan, entries: list[Entry], models: list[workloads.Served], result: Result, jvm_warm_up: int
):
    """The server of each entry, warmed up for a turn's time, or `jvm_warm_up` times that."""
    servers = {}
    with ExitStack() as stack:
        for entry in entries:
            print(f"  starting {entry.label}", file=sys.stderr)
            server = servers[entry] = stack.enter_context(entry.contender(models).running())
            server.traffic(0)  # TorchScript profiles and compiles in its first calls, however long they take.
            server.traffic(plan.seconds * (jvm_warm_up if server.is_jvm else 1))
            result.remarks[entry.label] = server.remarks()
            server.pause()
        yield servers


@contextmanager
def turn(server: Contender):
    server.resume()
    server.traffic(0)  # Timers that fell due during the pause fire now.
    yield server
    server.pause()
