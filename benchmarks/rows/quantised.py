"""A GGUF file on loadbay's own server, beside llama.cpp's bare server."""

import os
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks import workloads
from benchmarks.contenders import OWN_SERVER, Settings
from benchmarks.plan import Entry, Plan
from benchmarks.results import Result
from benchmarks.rows.llm import EIGHT, ONE, SUBJECTS, post_to, rate

CONTENDERS = {"loadbay-server": replace(OWN_SERVER, batch=8), "llamacpp": Settings(threads=0, batch=8)}
START = "first token from a model that is not loaded (s)"
MODELS = 10


def gguf(plan: Plan) -> Result:
    """SmolLM2-135M in Q8_0"""
    from benchmarks.gguf_files import cached_gguf

    chat = workloads.chat()
    model = replace(chat, gguf=cached_gguf(chat.folder, workloads.CACHE, "Q8_0"))
    result, entries, servers, turns = Result(), plan.entries(CONTENDERS), {}, Counter()
    with ExitStack() as stack:
        for entry in entries:
            server = servers[entry] = stack.enter_context(entry.contender([model]).running())
            rate(server, SUBJECTS, 8, tokens=8)
            result.remarks[entry.label] = server.remarks()
            server.pause()
        for entry in plan.turns(entries):
            turns[entry] += 1
            stories = [
                f"{turns[entry]}.{i} Once upon a time there was {one}" for i, one in enumerate(SUBJECTS * 2)
            ]
            (server := servers[entry]).resume()
            rate(server, ["Hello"], 1, tokens=2)  # Timers that fell due during the pause fire now.
            result.add(entry, ONE, rate(server, stories[8:12], 1, tokens=64)[0])
            result.add(entry, EIGHT, rate(server, stories[:8], 8, tokens=64)[0])
            server.pause()
    for entry in plan.turns(entries):
        if entry.name == "llamacpp":
            with entry.contender([model]).running() as server:
                result.add(entry, START, server.start_seconds)
        else:
            result.add(entry, START, _swap_seconds(entry, model))

    ours, peer = result.best(ONE, "loadbay-server"), result.best(ONE, "llamacpp")
    result.compare(ONE, ours, peer, at_least=0.95)
    result.compare(EIGHT, ours, peer, at_least=0.95)
    result.compare(START, ours, peer, at_most=1.5)
    return result


def _swap_seconds(entry: Entry, model: workloads.Served) -> float:
    """The median, as ten models take turns under a budget for two."""
    with tempfile.TemporaryDirectory(dir=workloads.CACHE) as folder:
        models = [
            replace(model, name=f"chat{n}", gguf=Path(folder, f"{n}.gguf"), lazy=True) for n in range(MODELS)
        ]
        for one in models:
            os.link(model.gguf, one.gguf)
        budget, seconds = int(2.5 * model.gguf.stat().st_size), []
        with entry.contender(models, memory_budget=budget).running() as server:
            for one in models:
                if server.remarks()[one.name]["state"] != "idle":
                    raise AssertionError(f"{one.name} was not evicted.")
                started = time.perf_counter()
                post_to(server, "completions", model=one.name, prompt="Hello", max_tokens=1)
                seconds.append(time.perf_counter() - started)
    return median(seconds)
