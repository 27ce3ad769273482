"""What keys and the access log cost the own server."""

from dataclasses import replace

from benchmarks import workloads
from benchmarks.contenders import OWN_SERVER
from benchmarks.plan import Plan
from benchmarks.results import Result
from benchmarks.rows.speed import RATE, race

CONTENDERS = {
    "loadbay-keys": replace(OWN_SERVER, keys=True, access_log=True),
    "loadbay-server": OWN_SERVER,
}


def overhead(plan: Plan) -> Result:
    """Ids, keys and the access log"""
    result = race(plan, plan.entries(CONTENDERS), workloads.tiny())
    result.compare(RATE, *(result.best(RATE, name) for name in CONTENDERS), at_least=0.9)
    return result
