"""What it costs when an existing handler's process ends: by a crash, or by an eviction."""

import time
from contextlib import suppress
from dataclasses import replace
from itertools import cycle, islice

from benchmarks import workloads
from benchmarks.contenders import CONTINUOUS, Contender, Settings
from benchmarks.plan import Plan
from benchmarks.results import Result
from benchmarks.rows.footprint import MEMORY, MIB
from benchmarks.traffic import Refused, drive

RECOVERY = "from a segfault to the next right answer (s)"
OUTSIDE_JVM, DESCRIPTORS, PROCESSES = "memory outside the JVM (MiB PSS)", "descriptors", "processes"
_ONE_WORKER = replace(CONTINUOUS, threads=1)
_RECOVERY_SECONDS = 120
_WARM_UP_LOADS = 10


def crash(plan: Plan) -> Result:
    """An existing handler's segfault"""
    result, model = Result(), workloads.crashing()
    for entry in plan.turns(plan.entries({"loadbay": _ONE_WORKER, "stock": Settings()})):
        with entry.contender([model]).running() as server:
            server.traffic(0)
            result.add(entry, RECOVERY, _recovery_seconds(server, model))
    if ours := result.best(RECOVERY, "loadbay", pick=min):
        result.judge(f"{RECOVERY}: {ours}", result.figures[RECOVERY][ours], at_most=1)
    return result


def evictions(plan: Plan) -> Result:
    """Two lazy archives under a budget for one"""
    result, models = Result(), [replace(one, lazy=True) for one in workloads.existing(2)]
    budget = max(model.file.stat().st_size for model in models) * 3 // 2
    for entry in plan.entries({"loadbay": replace(_ONE_WORKER, memory_budget=budget)}):
        with entry.contender(models).running() as server:
            _alternate(server, _WARM_UP_LOADS)
            before, earlier = _at_rest(server), _evictions(server)
            _alternate(server, plan.evictions)
            after, count = _at_rest(server), _evictions(server) - earlier
        if count < plan.evictions:
            raise RuntimeError(f"Only {count} of {plan.evictions} loads evicted the other archive.")
        for measure in before:
            result.add(entry, f"{measure}, before", before[measure])
            result.add(entry, f"{measure}, after", after[measure])
        # The JVM's heap grows with any traffic, so the whole has no target.
        for measure, target in ((MEMORY, None), (OUTSIDE_JVM, 1.05)):
            ratio = after[measure] / before[measure]
            result.judge(f"{measure}: after {count} evictions / before", [ratio], at_most=target)
        for measure in (DESCRIPTORS, PROCESSES):
            result.judge(
                f"{measure} added by {count} evictions", [after[measure] - before[measure]], at_most=0
            )
    return result


def _recovery_seconds(server: Contender, model: workloads.Served) -> float:
    """From just before the request that crashes it."""
    started = time.perf_counter()
    with suppress(Refused):
        drive(server.ports.inference, [server.request(model, [])], 1, 0)
        raise RuntimeError("The request that should crash the handler was answered.")
    while time.perf_counter() < started + _RECOVERY_SECONDS:
        with suppress(Refused):
            server.traffic(0, clients=1, models=[replace(model, inputs=model.inputs[:1])])
            return time.perf_counter() - started
        time.sleep(0.01)
    raise TimeoutError(f"The handler gave no answer within {_RECOVERY_SECONDS} s of its crash.")


def _alternate(server: Contender, loads: int) -> None:
    for model in islice(cycle(server.models), loads):
        server.traffic(0, clients=1, models=[model])


def _evictions(server: Contender) -> int:
    return sum(entry["evictions"] for entry in server.remarks().values())


def _at_rest(server: Contender) -> dict[str, float]:
    """The least of several looks, since connections close late and TorchServe's metrics start a process."""
    looks = []
    for _ in range(6):
        time.sleep(0.5)
        looks.append(
            {
                MEMORY: server.pss() / MIB,
                OUTSIDE_JVM: server.pss(with_jvm=False) / MIB,
                DESCRIPTORS: server.descriptors(),
                PROCESSES: len(server.processes()),
            }
        )
    return {measure: min(look[measure] for look in looks) for measure in looks[0]}
