"""What a slow or busy model costs the others of its server, and what loadbay pays to keep them apart."""

import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import workloads
from benchmarks.contenders import CONTINUOUS, FRONTENDS, OWN_SERVER, PEERS, Contender, Settings
from benchmarks.plan import Entry, Plan
from benchmarks.results import Result
from benchmarks.rows.footprint import MEMORY, MIB
from benchmarks.workloads import Served

# Each in its smallest form in which no model waits for another.
CONTENDERS = {
    "loadbay": CONTINUOUS,
    "loadbay-server": OWN_SERVER,
    "stock": Settings(),
    "litserve": Settings(),
    "mlserver": Settings(workers=0, model_threads=True),
    "ray": Settings(model_threads=True),
    "triton": Settings(),
    "mosec": Settings(),
}
NEIGHBOURS_CLIENTS = 3
LONGEST_PAUSE = 0.2
FAST, PAUSING, MINILM = "fast model", "fast model with pauses", "MiniLM"
BODIES = {"small bodies": 100, "600 KB bodies": 600_000}
ISOLATION = "an isolated call adds (ms)"


def neighbours(plan: Plan) -> Result:
    """Beside a slow model"""
    result, entries = Result(), plan.entries(CONTENDERS)
    (fast,), (resnet, _, minilm), slow = workloads.tiny(), workloads.demo(), workloads.waiting()
    # The headline measures come first, since the plot shows those.
    result.figures = {_measure(FAST, 95, "beside"): {}, MEMORY: {}}
    for entry in entries:
        print(f"  starting {entry.label}", file=sys.stderr)
        # One server at a time, since others would share its libraries' pages and so lower its PSS.
        with entry.contender([fast, slow, minilm, resnet]).running() as server:
            server.traffic(0)
            server.traffic(plan.seconds * (3 if server.is_jvm else 1), models=[fast])
            server.traffic(plan.seconds / 2, models=[minilm, resnet])
            compare = partial(_alone_and_beside, result, entry, server)
            for _ in plan.turns([entry]):
                compare(FAST, fast, slow, plan.seconds)
                compare(PAUSING, fast, slow, 2 * plan.seconds, LONGEST_PAUSE)
                compare(MINILM, minilm, resnet, plan.seconds)
                result.add(entry, MEMORY, server.pss() / MIB)
            if entry.name == "loadbay":
                _holding(result, entry, server, plan)
        if entry.name in FRONTENDS:
            _isolation(result, entry, fast, plan)
    for entry in entries:
        if entry.name in FRONTENDS:
            _judge(result, entry)
    for what in (FAST, PAUSING):
        _against_best_peer(result, _measure(what, 95, "beside"))
    for name in FRONTENDS:
        result.compare(MEMORY, result.best(MEMORY, name, pick=min), result.best(MEMORY, *PEERS, pick=min))
    return result


def _against_best_peer(result: Result, measure: str) -> None:
    peer = result.best(measure, *PEERS, pick=min)
    for name, target in {"loadbay-server": 0.5, "loadbay": None}.items():
        ours = result.best(measure, name, pick=min)
        if ours and peer:
            gaps = np.subtract(result.figures[measure][ours], result.figures[measure][peer]).tolist()
            result.judge(f"{measure}: {ours} less {peer}", gaps, at_most=target)


def _measure(what: str, percentile: int, company: str) -> str:
    return f"{what}, p{percentile} {company} (ms)"


def _alone_and_beside(
    result: Result,
    entry: Entry,
    server: Contender,
    what: str,
    model: Served,
    neighbour: Served,
    seconds: float,
    pause: float = 0,
) -> None:
    one_client = partial(server.traffic, seconds, clients=1, models=[model], pause=pause)
    runs = {"alone": one_client()}
    with server.busy_with(neighbour, NEIGHBOURS_CLIENTS):
        runs["beside"] = one_client()
    for company, traffic in runs.items():
        for percentile in (50, 95):
            milliseconds = float(np.percentile(traffic.latencies, percentile)) * 1000
            result.add(entry, _measure(what, percentile, company), milliseconds)


def _holding(result: Result, entry: Entry, server: Contender, plan: Plan) -> None:
    """All the CPU that the server takes while its only requests are to the model that waits."""
    for _ in plan.turns([entry]):
        for bodies, size in BODIES.items():
            with server.busy_with(workloads.waiting(size), NEIGHBOURS_CLIENTS):
                before, started = server.cpu_seconds(), time.perf_counter()
                time.sleep(plan.seconds)
                spent, seconds = server.cpu_seconds() - before, time.perf_counter() - started
            for part, cpu in {"all": spent.total(), "JVM": spent["JVM"], "worker": spent["Python"]}.items():
                result.add(entry, _holding_measure(bodies, part), 100 * cpu / seconds)


def _holding_measure(bodies: str, part: str) -> str:
    return f"holding {bodies}, {part} (% of a core)"


def _isolation(result: Result, entry: Entry, fast: Served, plan: Plan) -> None:
    """The same file under two names, in a server of its own, since the child process takes memory."""
    isolated = replace(fast, name="isolated", isolate=True)
    with entry.contender([fast, isolated]).running() as server:
        server.traffic(plan.seconds * (3 if server.is_jvm else 1))
        if not server.remarks()[isolated.name].get("isolated"):
            raise RuntimeError("The report does not show the model as isolated.")
        for _ in plan.turns([entry]):
            runs = (server.traffic(plan.seconds / 2, clients=1, models=[one]) for one in (fast, isolated))
            inside, outside = (float(np.median(run.latencies)) for run in runs)
            result.add(entry, ISOLATION, (outside - inside) * 1000)


def _judge(result: Result, entry: Entry) -> None:
    def p95(what: str, company: str) -> np.ndarray:
        return np.array(result.figures[_measure(what, 95, company)][entry.label])

    ratios = (p95(MINILM, "beside") / p95(MINILM, "alone")).tolist()
    result.judge(f"{MINILM}, p95 beside / alone: {entry.label}", ratios, at_most=3)
    result.judge(f"{ISOLATION}: {entry.label}", result.figures[ISOLATION][entry.label], at_most=1)
    if entry.name == "loadbay":  # Only under TorchServe does a held request cost CPU.
        for what in (FAST, PAUSING):
            added = (p95(what, "beside") - p95(what, "alone")).tolist()
            result.judge(f"{what}, p95 beside less alone (ms): {entry.label}", added, at_most=30)
        for measure in (_holding_measure(bodies, "all") for bodies in BODIES):
            result.judge(f"{measure}: {entry.label}", result.figures[measure][entry.label], at_most=15)
