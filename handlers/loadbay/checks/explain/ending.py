"""A program may survive an error that it logs. This decides which such errors ended it."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from loadbay.checks.explain.line_prefixes import Source
from loadbay.checks.explain.occurrence import Evidence, Occurrence
from loadbay.failures.failure import Kind

_MAX_KEPT = 1000
_NEAR_A_DEATH = 100  # lines
_RECOVERY = re.compile(
    r"loadbay: (\S+) is ready|-> WORKER_MODEL_LOADED|[Ll]oaded successfully|[Ss]uccessfully loaded [Mm]odel"
    r"|\b[Mm]odel loaded\b|startup complete|Uvicorn running on|\b[Ss]erver is ready|Falling back to"
)


class Ending:
    def __init__(self) -> None:
        self._doubtful: deque[Occurrence] = deque(maxlen=_MAX_KEPT)
        self._deaths: deque[Occurrence] = deque(maxlen=_MAX_KEPT)
        self._recovered: dict[str | None, int] = {}

    def read(self, source: Source, text: str, number: int) -> None:
        if recovery := _RECOVERY.search(text, 0, 300):
            for name in (None, recovery[1], source.model or source.archive):
                if name in self._recovered or len(self._recovered) < _MAX_KEPT:
                    self._recovered[name] = number

    def sift(self, occurrences: Iterator[Occurrence]) -> Iterator[Occurrence]:
        """Pass on the sure failures, and keep the others for `errors`."""
        for occurrence in occurrences:
            if occurrence.is_doubtful:
                self._doubtful.append(occurrence)
                continue
            if occurrence.is_death:
                self._deaths.append(occurrence)
            yield occurrence

    def errors(self, last_line: int) -> Iterator[Occurrence]:
        """The exceptions that ended the log or a worker, then its last printed errors merged into one."""
        printed = []
        for one in sorted(self._doubtful, key=lambda one: one.line):
            is_last = one.line + one.reach >= last_line
            if (is_last and self._recovered.get(one.failure.model, 0) <= one.line) or self._led_to_death(one):
                if one.evidence is Evidence.RAISED:
                    yield one
                else:
                    printed.append(one)
        if printed:
            yield _merged(printed)

    def _led_to_death(self, one: Occurrence) -> bool:
        if one.evidence is not Evidence.RAISED:
            return False
        return any(
            death.archive == one.archive and abs(death.line - one.line) <= _NEAR_A_DEATH
            for death in self._deaths
        )


def _merged(printed: list[Occurrence]) -> Occurrence:
    """The first error of a known kind. Its cause quotes the others, since any of them may say why."""
    named = (one for one in printed if one.failure.kind not in (Kind.UNKNOWN, Kind.CRASHED))
    first = next(named, printed[0])
    causes = list(dict.fromkeys(str(one.failure.cause) for one in (first, *printed)))
    cause = " | ".join(causes if len(causes) <= 4 else [*causes[:2], *causes[-2:]])
    return replace(first, failure=replace(first.failure, cause=cause))
