"""Reads each worker's and rank's lines separately, and drops the deaths of workers that were serving."""

import re
from collections.abc import Callable, Iterator
from typing import TextIO

from loadbay.checks.explain.ending import Ending
from loadbay.checks.explain.line_prefixes import Line, Source, split
from loadbay.checks.explain.lines import marked_blocks
from loadbay.checks.explain.occurrence import Evidence, Occurrence
from loadbay.checks.explain.records import unfolded
from loadbay.checks.explain.tracebacks import TracebackReader
from loadbay.failures.failure import Kind

_STATE_CHANGE = re.compile(r"(W-\d+-\S+) State change (\w+) -> (\w+)")
_LOADED = "WORKER_MODEL_LOADED"
_MAX_HELD = 1000
_MAX_WORKERS = 10_000


def occurrences(stream: TextIO) -> Iterator[Occurrence]:
    workers, ending, source, number = _WorkerStreams(), Ending(), Source(), 0
    for block, can_skip in marked_blocks(stream):
        start = number
        if can_skip and not workers.is_reading:
            source = split(block.rstrip().rpartition("\n")[2], source).source
            number += block.count("\n")
            continue
        for folded in filter(None, map(str.rstrip, block.split("\n"))):
            for text in unfolded(folded):
                line = split(text, source)
                source, number = line.source, number + 1
                if line.text:
                    ending.read(source, line.text, number)
                    yield from ending.sift(workers.read(line, number))
        yield from ending.sift(workers.end_block(start))
    yield from ending.sift(workers.end())
    yield from ending.errors(number)


class _WorkerStreams:
    """A reader for each stream of lines.

    TorchServe logs a timeout or a death in the same words during a load and during a request. So those are
    held back until the worker's next change of state, which says what it was doing.
    """

    def __init__(self) -> None:
        self._readers: dict[Source, TracebackReader] = {}
        self._serving: set[str] = set()
        self._held: list[tuple[str, Occurrence]] = []

    @property
    def is_reading(self) -> bool:
        return bool(self._readers)

    def read(self, line: Line, number: int) -> Iterator[Occurrence]:
        source = line.source
        if change := _STATE_CHANGE.match(line.text):
            yield from self._change_state(*change.groups())
            return
        if source not in self._readers:
            self._readers[source] = TracebackReader(source)
        for occurrence in self._readers[source].read(line.text, number, is_routine=line.is_routine):
            yield from self._yield_or_hold(source, occurrence)

    def end_block(self, start: int) -> Iterator[Occurrence]:
        """Close the readers that are not inside an error, or have had no line since `start`."""
        return self._close(lambda _, reader: reader.is_idle or reader.last_line <= start)

    def end(self) -> Iterator[Occurrence]:
        yield from self._close(lambda _, reader: True)
        yield from (occurrence for _, occurrence in self._held)

    def _change_state(self, worker: str, old: str, new: str) -> Iterator[Occurrence]:
        yield from self._close(lambda source, reader: source.worker == worker and not reader.in_traceback)
        if old != _LOADED:
            yield from (occurrence for owner, occurrence in self._held if owner == worker)
        self._held = [(owner, occurrence) for owner, occurrence in self._held if owner != worker]
        if new != _LOADED:
            self._serving.discard(worker)
        elif len(self._serving) < _MAX_WORKERS:
            self._serving.add(worker)

    def _close(self, is_done: Callable[[Source, TracebackReader], bool]) -> Iterator[Occurrence]:
        for source in [source for source, reader in self._readers.items() if is_done(source, reader)]:
            for occurrence in self._readers.pop(source).close():
                yield from self._yield_or_hold(source, occurrence)

    def _yield_or_hold(self, source: Source, occurrence: Occurrence) -> Iterator[Occurrence]:
        if occurrence.is_doubtful:
            # A serving worker's errors come from requests, and its Java thread only echoes other errors.
            is_serving = source.worker in self._serving and source.model is None
            if not source.in_request and (source.worker is None or (source.pipe and not is_serving)):
                yield occurrence
            return
        is_timeout = occurrence.failure.kind is Kind.TIMEOUT and occurrence.evidence is not Evidence.REPORTED
        if source.worker is None or not (is_timeout or occurrence.is_symptom):
            yield occurrence
        elif source.worker not in self._serving:
            self._held.append((source.worker, occurrence))
            if len(self._held) > _MAX_HELD:
                yield self._held.pop(0)[1]
