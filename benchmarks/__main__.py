"""Measures loadbay against other model servers. See contributing/benchmarks.md."""

import argparse
import json
import os
import re
import signal
import sys
import time
import traceback
import warnings
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter

from benchmarks.contenders import SERVERS, Settings
from benchmarks.plan import Plan
from benchmarks.plot import plot
from benchmarks.report import markdown
from benchmarks.rows import ROWS
from benchmarks.workloads import CACHE

CONTENDERS = [*SERVERS, "loadbay-optimize", "loadbay-server", "loadbay-server-optimize", "loadbay-ranks"]
CONTENDERS += ["loadbay-keys", "stock-float32", "mlserver-onnx"]


def setting(text: str) -> tuple[str, str, list]:
    name, _, assignment = text.partition(".")
    key, _, values = assignment.partition("=")
    if name not in CONTENDERS or key not in Settings.__annotations__:
        raise ValueError(text)
    return name, key, TypeAdapter(list[Settings.__annotations__[key]]).validate_python(values.split(","))


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "scripts/bench", description=__doc__, epilog="--soak runs the soak test."
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)} (default: all)")
    add("--rounds", type=int, default=3, help="turns for each contender (default: 3)")
    add("--seconds", type=float, default=4, help="of traffic in a turn (default: 4)")
    add("--evictions", type=int, default=500, help="in the row of that name (default: 500)")
    only = "may be repeated; `loadbay` is all of its modes, and `loadbay-plain` the one without a suffix"
    add("--only", action="append", default=[], choices=[*CONTENDERS, "loadbay-plain"], help=only)
    keys = f"keys: {', '.join(Settings.__annotations__)}; each combination of values runs"
    add("--set", action="append", default=[], type=setting, metavar="CONTENDER.KEY=A,B", help=keys)
    add("--results", type=Path, default=CACHE / "results.json", help="where a row replaces its last result")
    add("--plot", type=Path, help="an .svg or .png file (default: beside the results)")
    add("--report", action="store_true", help="print and plot the saved results, and measure nothing")
    given = parser.parse_args()
    if unknown := set(given.rows) - set(ROWS):
        parser.error(f"no row is named {min(unknown)}; choose from {', '.join(ROWS)}")
    if given.rounds < 1 or given.evictions < 1 or given.seconds <= 0:
        parser.error("--rounds, --evictions and --seconds must be positive")
    return given


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpus = f"{len(os.sched_getaffinity(0))} CPUs ({model[1] if model else os.uname().machine})"
    return f"{cpus}, Python {sys.version.split()[0]}, torch {version('torch')}"


def main() -> int:
    given, failed = arguments(), []
    plan = Plan(given.rounds, given.seconds, given.only, given.evictions)
    for name, key, values in given.set:
        plan.overrides.setdefault(name, {})[key] = values
    saved = json.loads(given.results.read_text()) if given.results.exists() else {}
    given.results.parent.mkdir(parents=True, exist_ok=True)
    for name in [] if given.report else given.rows or ROWS:
        print(f"{ROWS[name].__doc__} (load average {os.getloadavg()[0]:.1f})", file=sys.stderr)
        started = time.monotonic()
        try:
            result = ROWS[name](plan)
        except Exception:  # The other rows are still worth their minutes.
            traceback.print_exc()
            failed.append(name)
            saved.pop(name, None)
        else:
            saved[name] = {
                "title": ROWS[name].__doc__,
                "machine": machine(),
                **asdict(plan),
                **asdict(result),
            }
        given.results.write_text(json.dumps(saved, indent=1))
        print(f"  {time.monotonic() - started:.0f} s", file=sys.stderr)
    rows = {name: saved[name] for name in ROWS if name in saved}
    print(markdown(rows))
    plot(rows, given.plot or given.results.with_suffix(".svg"))
    if failed:
        print(f"These rows failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*torch.jit")
    for ending in (signal.SIGTERM, signal.SIGHUP):  # The servers are stopped on the way out.
        signal.signal(ending, signal.default_int_handler)
    sys.exit(main())
