"""The opt-in trace of this process: the stages of each load, and the first requests under torch.profiler."""

import logging
import math
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import ClassVar

from loadbay.config import Config
from loadbay.failures import summary
from loadbay.host.telemetry.tags import about, subject
from loadbay.host.telemetry.trace_file import TraceFile

log = logging.getLogger("loadbay")

_TORCHSERVE_FOLDER = Path("/tmp/pytorch_profiler")
# torch has one profiler for the whole process, and it cannot be started while it runs.
_PROFILER = threading.Lock()


class Trace:
    """Records to a trace file, from any thread. Without a file, it does nothing."""

    current: ClassVar["Trace"]

    def __init__(self, file: TraceFile | None = None, requests: float = 0) -> None:
        self._file, self._requests_left = file, requests
        self._counting = threading.Lock()
        self.is_profiling = False
        """True from the first request for a model until one arrives past the limit."""

    @classmethod
    def begin(cls, config: Config, archive: str, rank: int) -> None:
        if wanted := config.settings.trace:
            folder, requests = config.folder / wanted.dir, float(wanted.requests)
        elif os.environ.get("ENABLE_TORCH_PROFILER", "").lower() not in ("", "0", "false"):
            folder, requests = _TORCHSERVE_FOLDER / archive, math.inf
        else:
            cls.current = cls()
            return
        path = folder / f"{archive}-rank{rank}-{os.getpid()}.pt.trace.json"
        cls.current = cls(TraceFile(path, f"{archive}, rank {rank}"), requests)

    def note(self, stage: str, started_ns: int) -> None:
        """Record a stage that ends now."""
        if self._file:
            self._file.add_span(stage, subject.get(), started_ns, time.time_ns())

    def count(self, requests: int) -> bool:
        """Count a batch, and say whether to profile it. Another thread's batch may change `is_profiling`."""
        with self._counting:
            self.is_profiling = self._requests_left > 0
            self._requests_left -= requests
            return self.is_profiling

    @contextmanager
    def profile(self, name: str) -> Iterator[None]:
        """Profile this thread's work. While the profiler is in use, record only how long the work takes."""
        with ExitStack() as running:
            if (file := self._file) and file.is_open:
                if _PROFILER.acquire(blocking=False):
                    running.callback(_PROFILER.release)
                    running.enter_context(_profiled(name, file))
                else:
                    started = time.time_ns()
                    running.callback(lambda: file.add_span(name, None, started, time.time_ns()))
            yield


Trace.current = Trace()


@contextmanager
def stage(name: str, model: str | None = None) -> Iterator[None]:
    """One stage of the load of `model`, by default the one that this thread is working on."""
    started = time.time_ns()
    with about(model) if model else nullcontext():
        try:
            yield
        finally:
            Trace.current.note(name, started)


def profiled(name: str, *, when: bool) -> AbstractContextManager[None]:
    return Trace.current.profile(name) if when else nullcontext()


@contextmanager
def _profiled(name: str, file: TraceFile) -> Iterator[None]:
    import torch
    from torch.profiler import ProfilerActivity, profile, record_function

    activities = [ProfilerActivity.CPU]
    if torch.cuda.is_initialized():  # Otherwise profiling CUDA would create its context.
        activities.append(ProfilerActivity.CUDA)
    with profile(activities=activities, record_shapes=True) as profiler, record_function(name):
        yield
    try:
        with tempfile.TemporaryDirectory() as scratch:
            exported = Path(scratch, "trace.json")
            profiler.export_chrome_trace(str(exported))
            file.add_profile(exported.read_text(errors="replace"))
    except (OSError, RuntimeError, ValueError) as error:
        log.warning("loadbay: a profile of %s is left out of the trace: %s", name, summary(error))
