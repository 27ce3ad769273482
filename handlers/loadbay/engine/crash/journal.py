"""Records this worker's loads and calls, and turns the records of dead workers into marks.

The records also keep the loads of a host's workers apart, and reserve the memory that each will take.
Where `state_dir` cannot be written, loads go on without them.
"""

import atexit
import faulthandler
import fcntl
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from loadbay.engine.crash import death_monitor
from loadbay.engine.crash.backend_pause import BackendPauses
from loadbay.engine.crash.call_table import CallTable
from loadbay.engine.crash.crash_report import CrashReport
from loadbay.engine.crash.marks import Marks
from loadbay.engine.crash.native_output import capture
from loadbay.engine.crash.records import LoadRecord, WorkerFiles, workers
from loadbay.engine.crash.watchdog import exit_if_longer_than
from loadbay.failures import printable
from loadbay.host.processes import lineage
from loadbay.host.state_dir import hold, make_private, write_whole
from loadbay.host.telemetry.trace import stage
from loadbay.models.backends.registry import host_fault

log = logging.getLogger("loadbay")

# The host's lock is held for moments. Only a process that is stopped or stuck keeps it this long.
_LOCK_SECONDS = 2


class Excluded(Exception):
    """A load that this one must not overlap is running."""


class Journal:
    def __init__(
        self,
        state_dir: Path,
        response_timeout: float,
        *,
        rank: int,
        owns_process: bool,
        connection: int | None,
    ) -> None:
        """`connection` is the descriptor of the socket to the frontend, when there is one."""
        self.marks, self.pauses, self.calls = Marks(state_dir), BackendPauses(state_dir), CallTable()
        self._state_dir, self._connection, self._owns_process = state_dir, connection, owns_process
        self._response_timeout, self._rank = response_timeout, rank
        self._files = WorkerFiles(state_dir / "loading", uuid.uuid4().hex)
        self._loads: dict[Path, LoadRecord] = {}
        self._numbers = count()
        self._proven: set[str] = set()
        self._lock = threading.RLock()
        self._open_files = ExitStack()
        self._monitor: subprocess.Popen[bytes] | None = None
        self._has_warned = self._is_forgotten = False
        with self._host_lock():
            self._loads_of_live_workers()
        if owns_process:
            self._record_signals()
        # An exit that Python runs is no crash, though a load in native code may abort in the course of it.
        atexit.register(self.forget)

    def forget(self) -> None:
        """Remove this worker's files, so that the next worker does not take its exit for a crash."""
        self._is_forgotten = True
        self._files.remove()

    def close(self) -> None:
        atexit.unregister(self.forget)
        self.forget()
        self._open_files.close()
        if self._monitor:
            self._monitor.communicate()

    def keep_alive(self) -> None:
        """Show that Python still runs. This worker's files are made again if they have been deleted."""
        try:
            os.utime(self._files.live)
        except OSError:
            with self._host_lock():
                pass

    @contextmanager
    def load(
        self, mark: str, timeout: float, excludes: Collection[str] = (), *, isolated: bool = False
    ) -> Iterator[Path]:
        """Keep a record of a load, and give its path. Raises `Excluded` while one with the same key runs."""
        path = self._files.record(next(self._numbers))
        with self._host_lock():
            running = self._loads_of_live_workers()
            keys, alone = frozenset(excludes), self.marks.must_load_alone(mark)
            if self.marks.suspected_deaths(mark):
                keys |= {f"suspect in {self._files.id}"}
            if any(keys & other.excludes for other in running):
                raise Excluded
            if any(alone or other.alone for other in self._loads.values()):
                raise Excluded
            record = LoadRecord(
                mark=mark,
                load_timeout=timeout,
                response_timeout=self._response_timeout,
                rank=self._rank,
                proven=mark in self._proven,
                excludes=keys,
                alone=alone,
                isolated=isolated,
            )
            self._write(path, record)
        try:
            yield path
        finally:
            with self._lock, suppress(OSError):
                del self._loads[path]
                path.unlink()

    def reserve(self, record: Path, wanted: Mapping[str, int]) -> Counter[str]:
        """Reserve these bytes on each device. Gives what the host's other loads had reserved before."""
        with self._host_lock():
            own = self._loads[record]
            others = [load.reserved for load in self._loads_of_live_workers() if load is not own]
            self._write(record, own.model_copy(update={"reserved": dict(wanted)}))
        return sum(map(Counter, others), Counter())

    @contextmanager
    def watch(self, record: Path) -> Iterator[Callable[[], str]]:
        """Watch the model's own code. Gives a reader of what native code has printed meanwhile."""
        load = self._loads[record]
        output: Callable[[], str] = str
        with ExitStack() as undo:
            self.beat()
            with self._optional():
                output = undo.enter_context(capture.during_load(self._files.output))
            if not load.isolated:
                undo.enter_context(exit_if_longer_than(load.load_timeout))
            yield output
        self.marks.clear_suspicion(load.mark)

    def loaded(self, mark: str) -> None:
        """If this worker dies while it loads the same model again, that model is only a suspect."""
        self._proven.add(mark)

    def beat(self) -> None:
        """Show that Python still runs, and pass on what native code has printed."""
        with suppress(OSError):
            os.utime(self._files.live)
        capture.relay()

    def _write(self, path: Path, record: LoadRecord) -> None:
        self._loads[path] = record
        with self._optional():
            write_whole(path, record.model_dump_json().encode())

    def _loads_of_live_workers(self) -> list[LoadRecord]:
        """The caller holds the host's lock. Dead workers' records are turned into marks."""
        running = list(self._loads.values())
        with self._optional():
            for files, loads in workers(self._files.folder):
                if files.id == self._files.id:
                    continue
                if files.is_alive():
                    running += loads
                else:
                    self._assign_blame(files, CrashReport(files, loads))
                    files.remove()
        return running

    def _assign_blame(self, files: WorkerFiles, report: CrashReport) -> None:
        failures = [(load, report.failure_of(load)) for load in report.loads]
        blamed = [(load, failure) for load, failure in failures if failure]
        of_calls = report.failure_of_calls(self._response_timeout) if report.calls else None
        if blamed or of_calls:
            lines = "".join(f"\n  {printable(line)}" for line in report.output.splitlines()[-200:])
            log.error("loadbay: the last output of a worker that died:%s", lines)
        for mark in report.calls:
            if of_calls:
                self.marks.note_fault(mark, replace(of_calls, model=mark.rpartition("-")[0]))
        for load, failure in blamed:
            if fault := host_fault(failure):
                died = max(path.stat().st_mtime for path in files.folder.glob(f"{files.id}.*"))
                self.pauses.begin(*fault, died)
                return
            if len(report.loads) == 1 and not report.calls and not load.proven:
                self.marks.blame(load.mark, failure)
            else:
                self.marks.suspect(load.mark)

    @contextmanager
    def _host_lock(self) -> Iterator[None]:
        with self._lock, ExitStack() as held:
            with self._optional():
                lock = held.enter_context((make_private(self._state_dir, "loading") / "lock").open("ab"))
                held.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # A forked child would keep it otherwise.
                _lock_or_give_up(lock.fileno())
                if not self._is_forgotten and not self._files.live.exists():
                    self._make_files()
            yield

    def _make_files(self) -> None:
        live = self._open_files.enter_context(hold(self._files.live))
        self.calls.keep_in(self._files.calls)
        for path, record in self._loads.items():
            self._write(path, record)
        if self._monitor and self._owns_process:
            self._record_signals()
        self._monitor = self._monitor or self._start_monitor(live.fileno())

    def _record_signals(self) -> None:
        """faulthandler needs no GIL, so it can speak for a worker that is stuck in native code."""
        with self._optional():
            output = self._open_files.enter_context(self._files.output.open("ab"))
            faulthandler.enable(output)
            faulthandler.register(signal.SIGUSR1, output)
            terminated = self._open_files.enter_context(self._files.terminated.open("wb"))
            faulthandler.register(signal.SIGTERM, terminated, chain=True)

    def _start_monitor(self, live: int) -> subprocess.Popen[bytes]:
        files = self._files
        arguments = [os.getpid(), self._connection or -1, files.live, files.calls, files.ending]
        if self._owns_process:
            tags = lineage.own_tags()
            lineage.tag_this_process(tags)
            arguments += [lineage.__file__, tags.start, tags.stop]
        return subprocess.Popen(
            [sys.executable, "-I", "-S", death_monitor.__file__, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[live, *filter(None, [self._connection])],
        )

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                log.warning("loadbay: cannot use state_dir, so a crash would repeat: %s", error)
            self._has_warned = True


@stage("lock wait")
def _lock_or_give_up(descriptor: int) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.002)
    return None
