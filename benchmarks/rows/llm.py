"""A language model, beside llama.cpp."""

import json
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import requests

from benchmarks import workloads
from benchmarks.contenders import OWN_SERVER, Contender, Settings
from benchmarks.plan import Plan
from benchmarks.results import Result
from benchmarks.rows.footprint import MEMORY, MIB
from loadbay.cli.ports import LOOPBACK

ONE, EIGHT = "tokens a second, 1 client", "tokens a second, 8 clients"
LONG, NEXT = "first token of a long prompt (s)", "first token of the next turn (s)"
CONTENDERS = {
    "loadbay": OWN_SERVER,
    "loadbay-optimize": replace(OWN_SERVER, optimize=True),
    "llamacpp": Settings(threads=0, batch=8),
    "loadbay-ranks": replace(OWN_SERVER, ranks=2),
}
TOKENS = 32
SUBJECTS = ["a fox", "a king", "a small town", "an old ship", "a robot", "a baker", "a river", "a lost key"]
DOCUMENT = " ".join(workloads.TEXTS * 10)


def llm(plan: Plan) -> Result:
    """SmolLM2-135M in float32"""
    result, entries, servers = Result(), plan.entries(CONTENDERS), {}
    texts = {entry.label: [] for entry in entries}
    with ExitStack() as stack:
        for entry in entries:
            print(f"  starting {entry.label}", file=sys.stderr)
            server = servers[entry] = stack.enter_context(entry.contender([workloads.chat()]).running())
            rate(server, SUBJECTS, 8, tokens=8)
            result.remarks[entry.label] = server.remarks()
            if entry.settings.optimize and '"optimized": true' not in json.dumps(result.remarks[entry.label]):
                raise AssertionError(f"{entry.label} runs without a trace.")
            server.pause()
        turns = Counter()
        for entry in plan.turns(entries):
            turns[entry] += 1
            (server := servers[entry]).resume()
            rate(server, ["Hello"], 1, tokens=2)  # Timers that fell due during the pause fire now.
            figures = _turn(server, turns[entry], texts[entry.label]) | {MEMORY: server.pss() / MIB}
            for measure, value in figures.items():
                print(f"    {measure}: {value:.2f}", file=sys.stderr)
                result.add(entry, measure, value)
            server.pause()

    peer = result.best(ONE, "llamacpp")
    for entry in entries:
        if entry.name == "llamacpp":
            continue
        if peer and entry.settings.ranks == 1:
            result.compare(ONE, entry.label, peer)
            result.compare(EIGHT, entry.label, peer)
            result.compare(LONG, entry.label, peer, at_most=1.0)
        pairs = zip(result.figures[NEXT][entry.label], result.figures[LONG][entry.label], strict=True)
        result.judge(f"next turn / first turn: {entry.label}", [a / b for a, b in pairs], at_most=0.15)
    _compare_texts(result, texts, peer)
    return result


def _compare_texts(result: Result, texts: dict[str, list[str]], peer: str | None) -> None:
    """llama.cpp keeps its keys and values in 16 bits, so some of its answers take another turn."""
    theirs = texts.pop(peer, None)
    if len(set(map(tuple, texts.values()))) > 1:
        raise AssertionError(f"loadbay's contenders wrote different texts: {texts}")
    if theirs and texts:
        same = [a == b for a, b in zip(theirs, next(iter(texts.values())), strict=True)]
        result.judge("share of answers with llama.cpp's very text", [sum(same) / len(same)])


def _turn(server: Contender, number: int, texts: list[str]) -> dict[str, float]:
    """The turn's number begins each prompt, so that no server has seen it before."""
    stories = [
        f"{number}.{i} Once upon a time, far away, there was {one}" for i, one in enumerate(SUBJECTS * 2)
    ]
    figures = {}

    def measure(name: str, function, *arguments):
        before = server.cpu_seconds().total()
        figures[name], written = function(server, *arguments)
        figures[f"CPU seconds for the test of {name}"] = server.cpu_seconds().total() - before
        return written

    alone, together = measure(ONE, rate, stories[8:10], 1), measure(EIGHT, rate, stories[:8], 8)
    messages = [{"role": "user", "content": f"{number}. {DOCUMENT}\nWhat are these reviews about?"}]
    answer = measure(LONG, _first_token, messages)
    messages += [
        {"role": "assistant", "content": answer},
        {"role": "user", "content": "Which is the kindest?"},
    ]
    next_answer = measure(NEXT, _first_token, messages)
    texts += [*alone, *together, answer, next_answer]
    return figures


def post_to(server: Contender, route: str, **body) -> requests.Response:
    url = f"http://{LOOPBACK}:{server.ports.inference}{server.base}/v1/{route}"
    reply = requests.post(url, json={"temperature": 0, **body}, stream="stream" in body, timeout=600)
    reply.raise_for_status()
    return reply


def rate(
    server: Contender, prompts: list[str], clients: int, tokens: int = TOKENS
) -> tuple[float, list[str]]:
    def complete(prompt: str) -> dict:
        return post_to(server, "completions", prompt=prompt, max_tokens=tokens).json()

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(complete, prompts))
    speed = sum(reply["usage"]["completion_tokens"] for reply in replies) / (time.perf_counter() - started)
    return speed, [reply["choices"][0]["text"] for reply in replies]


def _first_token(server: Contender, messages: list[dict]) -> tuple[float, str]:
    """The seconds until the first text of a streamed answer, and all of its text."""
    started, times, text = time.perf_counter(), [], ""
    reply = post_to(server, "chat/completions", messages=messages, max_tokens=8, stream=True)
    for line in reply.iter_lines(chunk_size=None):
        if line.startswith(b"data: {") and (
            piece := json.loads(line[6:])["choices"][0]["delta"].get("content")
        ):
            times.append(time.perf_counter() - started)
            text += piece
    return times[0], text
