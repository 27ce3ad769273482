"""Diagnoses a chain of exceptions, with the help of what native code printed."""

from collections.abc import Sequence
from dataclasses import dataclass

from loadbay.failures.failure import Failure, Kind
from loadbay.failures.matching import Match, best_match, origin_match, output_match, rule_match
from loadbay.failures.signatures import GENERAL_RULES, Priority

# Code may catch a failed import or read and carry on, but it never runs out of memory or disk on purpose.
_NEVER_EXPECTED = (Kind.HOST_MEMORY, Kind.DEVICE_MEMORY, Kind.DISK_FULL)


@dataclass(frozen=True)
class ChainedError:
    """One exception of a chain."""

    text: str
    summary: str
    handled: bool = False
    """It was being handled when the next was raised (`__context__`), and is not its stated cause."""
    frame: str = ""
    """The file, function and line of source that raised it."""


def diagnose_chain(chain: Sequence[ChainedError], output: str) -> tuple[Failure, Match | None]:
    """The match of highest priority wins, and among equals the exception that was raised first.

    `chain` starts with the exception that was raised last.
    """
    best: Match | None = None
    blamed = outer = chain[0]
    causes = []
    for error in chain:
        match = best_match(error.text)
        if error.handled and not _may_be_cause(outer, best, error, match):
            break
        if match and (best is None or match.priority >= best.priority):
            best, blamed = match, error
        outer = error
        causes.append(error)
    if best is None or best.priority is Priority.SYMPTOM:
        native = output_match(output)
        if native and native.priority > (best.priority if best else Priority.GENERAL):
            best = native
    best = best or origin_match(blamed.frame, blamed.summary)
    while best is None and causes:
        blamed = causes.pop()
        best = rule_match(GENERAL_RULES, blamed.summary)
    if best:
        return best.failure(blamed.summary, blamed.text, blamed.frame), best
    cause, hint = chain[0].summary, "The traceback is in the server's log."
    return Failure(Kind.UNKNOWN, f"The load raised {cause}", stage="load", hint=hint, cause=cause), None


def _may_be_cause(
    outer: ChainedError, best: Match | None, handled: ChainedError, match: Match | None
) -> bool:
    """Whether an exception that was being handled may explain `outer`, which was raised meanwhile."""
    message = handled.summary.partition(": ")[2]
    if len(message) > 12 and message in " ".join(outer.text.split()):
        return True
    if best:
        return best.priority is Priority.SYMPTOM
    return match is not None and match.signature.kind in _NEVER_EXPECTED
