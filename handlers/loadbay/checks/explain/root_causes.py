"""Lists each cause once with its count, and leaves out the failures that another one explains."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace

from loadbay.checks.explain.occurrence import Evidence, Occurrence
from loadbay.failures.failure import Failure, Kind
from loadbay.failures.signatures import SIGNATURES

_MAX_CAUSES = 1000
# Sizes, ports, addresses and TorchServe's temp folders change from one restart to the next.
_VARYING = re.compile(r"\b0x\w+|[0-9a-f]{16,}|\b\d+\b")


def distinct_failures(occurrences: Iterable[Occurrence]) -> list[Failure]:
    first: dict[Hashable, Occurrence] = {}
    counts: Counter[Hashable] = Counter()
    for occurrence in occurrences:
        key = _identity(occurrence)
        if key in first or len(first) < _MAX_CAUSES:
            first.setdefault(key, occurrence)
            counts[key] += 1
    return [
        replace(one.failure, details={**one.failure.details, "count": counts[key]})
        for key, one in sorted(first.items(), key=lambda item: _order(item[1]))
        if not any(_explains(other, one) for other in first.values() if other is not one)
    ]


def _identity(occurrence: Occurrence) -> Hashable:
    failure = occurrence.failure
    text = failure.cause if occurrence.evidence is Evidence.RAISED else failure.message
    return failure.kind, failure.model, occurrence.archive, occurrence.evidence, _VARYING.sub("", str(text))


def _order(occurrence: Occurrence) -> tuple[bool, int]:
    return occurrence.is_symptom or occurrence.failure.kind is Kind.UPSTREAM_FAILED, occurrence.line


def _explains(better: Occurrence, other: Occurrence) -> bool:
    if better.archive and other.archive and better.archive != other.archive:
        return False
    if better.is_of_a_model and other.is_of_a_model and better.failure.model != other.failure.model:
        return False
    if better.failure.stage == "inference":
        return _is_trace_of(better.failure, other)
    if other.is_doubtful and other.evidence is Evidence.PRINTED:
        return not _says_more(other, better)
    if other.is_doubtful and not (better.is_doubtful or better.is_symptom) and better.line > other.line:
        return True  # the program went on, and ended in another error
    if better.is_doubtful:
        return other.is_death and better.evidence is Evidence.RAISED
    if other.is_symptom:
        return not better.is_symptom or _symptom_order(better) < _symptom_order(other)
    if better.is_symptom or better.evidence <= other.evidence:
        return False
    # With `on_failure: exit`, the worker ends by an exception that only points at its reports.
    is_covered = better.failure.model == other.failure.model or other.failure.kind is Kind.UNKNOWN
    return better.failure.kind is other.failure.kind or (better.evidence is Evidence.REPORTED and is_covered)


def _says_more(printed: Occurrence, other: Occurrence) -> bool:
    """Whether a line of output may be the cause of a death, or of an exception that nothing names."""
    if other.is_death:
        return printed.line <= other.line + 1  # C++ prints `what()` on the line after its `terminate`
    is_named_alone = other.failure.kind is Kind.UNKNOWN and printed.failure.kind is not Kind.UNKNOWN
    return is_named_alone and other.evidence is Evidence.RAISED and printed.line < other.line


def _is_trace_of(fault: Failure, other: Occurrence) -> bool:
    """A fault while serving explains the worker's death and its last output, but no failed load."""
    if other.is_symptom:
        return fault.kind is not Kind.CONFIG_INVALID  # a changed dtype ends no worker
    return other.evidence is Evidence.PRINTED and other.failure.kind is fault.kind


def _symptom_order(occurrence: Occurrence) -> tuple[int, int]:
    """The least informative symptoms come last in the table of signatures."""
    return SIGNATURES.index(occurrence.signature), occurrence.line
