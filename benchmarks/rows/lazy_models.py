"""The rows with many lazy models, which only loadbay runs. Each is one pass of fixed length."""

from benchmarks import many_models
from benchmarks.contenders import OWN_SERVER, Settings
from benchmarks.plan import Plan
from benchmarks.results import Result

CONTENDERS = {"loadbay": Settings(), "loadbay-server": OWN_SERVER}


def budget(plan: Plan) -> Result:
    """100 models under a budget for 10"""
    result = Result()
    for entry in plan.entries(CONTENDERS):
        figures = many_models.under_budget(own_server=entry.settings.own_server)
        result.remarks[entry.label], allowed = figures, figures["budget_mib"]
        for what, value, target in (
            ("peak resident model files (MiB)", figures["peak_files_mib"], allowed),
            ("peak growth of the whole worker / budget", figures["peak_growth_mib"] / allowed, None),
            ("p99 of a cold request / a worker's start", figures["cold_p99_over_start"], 0.05),
        ):
            result.judge(f"{what}: {entry.label}", [value], at_most=target)
    return result


def scaling(plan: Plan) -> Result:
    """10,000 lazy models against 1,000"""
    result = Result()
    for entry in plan.entries(CONTENDERS):
        figures = result.remarks[entry.label] = many_models.scaling(own_server=entry.settings.own_server)
        for what, key, target in (
            ("a worker's start", "start_s_ratio", 10),
            ("a worker's memory", "worker_mib_ratio", 10),
            ("median warm latency", "warm_median_ms_ratio", 1.1),  # No slower, but for noise.
            ("median cold latency", "cold_median_ms_ratio", None),
        ):
            result.judge(f"{what}: {entry.label}", [figures[key]], at_most=target)
    return result
