"""A Chrome trace that is valid after every addition, since TorchServe ends its workers with SIGKILL."""

import json
import logging
import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson

log = logging.getLogger("loadbay")

MAX_BYTES = 256 << 20  # Chrome's viewer opens no more.
_END = b"\n]}"
_DAY_NS = 86_400 * 10**9


class TraceFile:
    def __init__(self, path: Path, title: str) -> None:
        self._path, self._lock = path, threading.Lock()
        self._base_ns = time.time_ns() // _DAY_NS * _DAY_NS  # the same on every rank, so that they line up
        name = {"ph": "M", "name": "process_name", "pid": os.getpid(), "args": {"name": title}}
        self.is_open = True
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            start = b'{"baseTimeNanoseconds":%d,"traceEvents":[\n' % self._base_ns
            path.write_bytes(start + orjson.dumps(name) + _END)
            log.info("loadbay: tracing to %s", path)
        except OSError as error:
            self._stop_writing(error)

    def add_span(self, stage: str, model: str | None, started_ns: int, ended_ns: int) -> None:
        event = {
            "ph": "X",
            "cat": "loadbay",
            "name": f"{stage} {model}" if model else stage,
            "pid": os.getpid(),
            "tid": threading.get_native_id(),
            "ts": (started_ns - self._base_ns) / 1000,
            "dur": (ended_ns - started_ns) / 1000,
            "args": {"stage": stage, "model": model},
        }
        self._add([event])

    def add_profile(self, text: str) -> None:
        """Add the events of a trace that torch.profiler exported."""
        profile = json.loads(text, strict=False)
        shift = (profile.get("baseTimeNanoseconds", 0) - self._base_ns) / 1000
        self._add(one | {"ts": one["ts"] + shift} for one in profile["traceEvents"] if one["ph"] != "M")

    def _add(self, events: Iterable[dict[str, Any]]) -> None:
        addition = b"".join(b",\n" + orjson.dumps(event) for event in events) + _END
        with self._lock:
            if not self.is_open:
                return
            try:
                with self._path.open("r+b") as file:
                    if file.seek(-len(_END), os.SEEK_END) + len(addition) > MAX_BYTES:
                        raise OSError(f"it would pass {MAX_BYTES >> 20} MiB")
                    file.write(addition)
            except OSError as error:
                self._stop_writing(error)

    def _stop_writing(self, error: OSError) -> None:
        self.is_open = False
        log.warning("loadbay: no more is written to the trace %s: %s", self._path, error)
