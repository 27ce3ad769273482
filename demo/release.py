"""Releases a good version of one model and then a bad one, while a client calls it, by editing the config."""

import json
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import requests

from demo.models import CACHE
from loadbay.cli.display import out
from loadbay.cli.programs import ToolError
from loadbay.config import CONFIG_NAME

REPOSITORY = CACHE.absolute() / "repository"
_OLD, _NEW = "scorer-v1: {path: scorer-v1.pt}", "scorer-v2: {path: scorer-v2.pt}"
_FIRST = (_OLD, "scorer: {split: {scorer-v1: 1}}")
_EDITS = {
    "Add a model": (_OLD, _NEW, "scorer: {split: {scorer-v1: 1}}"),
    "Send it a tenth": (_OLD, _NEW, "scorer: {split: {scorer-v1: 90, scorer-v2: 10}}"),
    "Promote it": (_OLD, _NEW, "scorer: {split: {scorer-v2: 1}}"),
    "Remove the old one": (_NEW, "scorer: {split: {scorer-v2: 1}}"),
}
_BAD = 'scorer-v3: {class: "canary:Scorer", path: scorer-v2.pt}'
_BAD_CANARY = (_NEW, _BAD, "scorer: {split: {scorer-v2: 90, scorer-v3: 10}}")
_SETTLE_SECONDS, _SAMPLE, _PATIENCE_SECONDS = 2, 200, 120


def with_repository(folder: Path) -> Path:
    import torch

    REPOSITORY.mkdir(exist_ok=True)
    for name in ("scorer-v1.pt", "scorer-v2.pt"):
        torch.jit.script(torch.nn.Linear(3, 1).eval()).save(str(REPOSITORY / name))
    shutil.copy(Path(__file__).with_name("canary.py"), REPOSITORY)
    _write(_FIRST)
    with (folder / CONFIG_NAME).open("a") as config:
        print(f"\nloadbay:\n  repository: {json.dumps(str(REPOSITORY))}", file=config)
    return folder


def show(base: str) -> None:
    """After each edit, shows which models gave the next answers."""
    answered_by: list[str] = []
    stop = Event()

    def call() -> None:
        with requests.Session() as session:
            while not stop.is_set():
                reply = session.post(f"{base}/scorer", json=[[1, 2, 3]], timeout=60)
                if not reply.ok:
                    raise ToolError(f"A request failed during the release: {reply.text}")
                answered_by.append(reply.headers["X-Model"])

    out.print(f"Editing {REPOSITORY / CONFIG_NAME}")
    with ThreadPoolExecutor() as pool:
        client = pool.submit(call)
        try:
            for title, entries in _EDITS.items():
                _write(entries)
                time.sleep(_SETTLE_SECONDS)
                start = len(answered_by)
                while len(answered_by) < start + _SAMPLE and not client.done():
                    time.sleep(0.05)
                counts = sorted(Counter(answered_by[start : start + _SAMPLE]).items())
                out.print(f"{title:20}{', '.join(f'{name} {count}' for name, count in counts)}")
        finally:
            stop.set()
        client.result()
    out.print(f"{len(answered_by):,} answers, and no request failed.")


def show_bad_canary(base: str) -> None:
    """Sends a tenth of the requests to a version that loads well and then fails, and leaves it to loadbay."""
    with requests.Session() as session:

        def statuses(count: int) -> Counter[int]:
            replies = (session.post(f"{base}/scorer", json=[[1, 2, 3]], timeout=60) for _ in range(count))
            return Counter(reply.status_code for reply in replies)

        _write(_BAD_CANARY)
        out.print("Sending a tenth to scorer-v3, which loads well and fails every request.")
        before, deadline = Counter[int](), time.monotonic() + _PATIENCE_SECONDS
        warnings: list[dict] = []
        while not warnings:
            if time.monotonic() > deadline:
                raise ToolError(f"scorer-v3 was not withdrawn. The statuses were {dict(before)}.")
            before += statuses(20)
            entry = session.get(f"{base}/_status", timeout=60).json()["models"]["scorer"]
            warnings = [one for one in entry["failures"] if one["details"].get("withdrawn")]
        after = statuses(_SAMPLE)

    out.print(f"After {before.total() - before[200]} failed requests, and no edit, the report says:")
    out.print(warnings[0]["message"], style="yellow", markup=False)
    out.print(f"The log has that request under the id {warnings[0]['details']['request_id']}.")
    out.print(f"Of the next {_SAMPLE} requests, {_SAMPLE - after[200]} failed.")
    if after[200] != _SAMPLE:
        raise ToolError("Requests still fail after the withdrawal.")


def _write(entries: tuple[str, ...]) -> None:
    (REPOSITORY / CONFIG_NAME).write_text("models:\n" + "".join(f"  {entry}\n" for entry in entries))
