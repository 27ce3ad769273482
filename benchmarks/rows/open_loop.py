"""Latency when requests arrive at random, whether or not earlier ones have been answered."""

from dataclasses import replace
from statistics import median

import numpy as np

from benchmarks import workloads
from benchmarks.contenders import FRONTENDS, OWN_SERVER, PEERS, Settings
from benchmarks.plan import Plan
from benchmarks.results import Result
from benchmarks.rows.speed import P99, paused_servers, turn

P50, CAPACITY = "p50 (ms)", "capacity (requests a second)"
MODELS, LOAD, SATURATING_CLIENTS = 20, 0.7, 32
# Few requests meet another for the same model, so no server waits for a batch to fill.
CONTENDERS = {
    "loadbay": Settings(workers=2),
    "loadbay-server": replace(OWN_SERVER, threads=1),
    "stock": Settings(),
    "litserve": Settings(),
    "mlserver": Settings(workers=0),
    "ray": Settings(),
    "triton": Settings(batch=8, delay=0),
    "mosec": Settings(),
}


def open_loop(plan: Plan) -> Result:
    """Random arrivals over 20 models"""
    result, entries, models = Result(), plan.entries(CONTENDERS), workloads.small(MODELS)
    if not entries:
        return result
    result.figures = {P50: {}, P99: {}}  # The plot shows the first two measures.
    # Zipf's law: the model of rank n gets 1/n of the requests that the first gets.
    mix = [model for rank, model in enumerate(models, 1) for _ in range(round(MODELS / rank))]
    with paused_servers(plan, entries, models, result, jvm_warm_up=2) as servers:
        for entry in plan.turns(entries):
            with turn(servers[entry]) as server:
                traffic = server.traffic(plan.seconds / 2, SATURATING_CLIENTS, mix)
            result.add(entry, CAPACITY, len(traffic.latencies) / traffic.seconds)
        slowest = result.best(CAPACITY, *CONTENDERS, pick=min)
        capacity = median(result.figures[CAPACITY][slowest])
        for entry in plan.turns(entries):
            with turn(servers[entry]) as server:
                traffic = server.random_traffic(2 * plan.seconds, LOAD * capacity, mix)
            for measure, percentile in ((P50, 50), (P99, 99)):
                result.add(entry, measure, float(np.percentile(traffic.latencies, percentile)) * 1000)
    result.caveat = (
        f"every contender got {LOAD * capacity:.0f} requests a second, which is {LOAD:.0%} of "
        f"the {capacity:.0f} that the slowest, {slowest}, answers to {SATURATING_CLIENTS} clients"
    )
    for name in FRONTENDS:
        for measure in (P50, P99):
            ours, peer = result.best(measure, name, pick=min), result.best(measure, *PEERS, pick=min)
            result.compare(measure, ours, peer)
    return result
