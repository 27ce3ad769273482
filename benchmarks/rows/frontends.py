"""loadbay's own server against the same folder under TorchServe."""

import numpy as np

from benchmarks import workloads
from benchmarks.contenders import CONTINUOUS, OWN_SERVER
from benchmarks.plan import Plan
from benchmarks.results import Result
from benchmarks.rows.footprint import MEMORY, MIB, START
from benchmarks.rows.neighbours import LONGEST_PAUSE, NEIGHBOURS_CLIENTS

CONTENDERS = {"loadbay-server": OWN_SERVER, "loadbay-continuous": CONTINUOUS}
RATES = {1: "requests a second, 1 client", 8: "requests a second, 8 clients"}
BESIDE = "p95 beside a slow model, with pauses (ms)"
TARGETS = {
    MEMORY: {"at_most": 0.7},
    START: {"at_most": 0.6},
    RATES[1]: {"at_least": 3},
    RATES[8]: {"at_least": 2},
    BESIDE: {"at_most": 0.3},
}


def frontends(plan: Plan) -> Result:
    """The two frontends"""
    result, (fast,), slow = Result(), workloads.tiny(), workloads.waiting()
    quick = [fast, *workloads.small()]
    for entry in plan.turns(plan.entries(CONTENDERS)):
        with entry.contender([*quick, slow]).running() as server:
            result.add(entry, START, server.start_seconds - 1)  # less the slow model's first answer
            server.traffic(0, models=quick)
            result.add(entry, MEMORY, server.pss() / MIB)
            server.traffic(plan.seconds * (3 if server.is_jvm else 0.25), models=[fast])
            for clients, measure in RATES.items():
                traffic = server.traffic(plan.seconds, clients, [fast])
                result.add(entry, measure, len(traffic.latencies) / traffic.seconds)
            with server.busy_with(slow, NEIGHBOURS_CLIENTS):
                traffic = server.traffic(2 * plan.seconds, 1, [fast], pause=LONGEST_PAUSE)
            result.add(entry, BESIDE, float(np.percentile(traffic.latencies, 95)) * 1000)
    for measure, target in TARGETS.items():
        result.compare(measure, *(result.best(measure, name) for name in CONTENDERS), **target)
    return result
