"""Finds the signature that matches an error's text."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from loadbay.failures.failure import Failure, Kind
from loadbay.failures.names import Names
from loadbay.failures.oom_sizes import with_sizes
from loadbay.failures.phrases import captured, flattened, literal_words, search, uncoloured, words
from loadbay.failures.signatures import ORIGINS, SIGNATURES, Priority, Signature

# NCCL calls its errors WARN, so that word counts only in brackets.
_WARNING = re.compile(
    r"Warning:(?: |$)|\bWARNING\b|\[(?i:warn|warning) *\]|\bwarning: |warnings\.warn\(|(?<!NCCL )\bWARN\b"
    r'|level"?[:=] ?"?(?i:warn)'
    r"|^\s{0,8}\[?W\d{0,4} |\bW\d{4} \d\d:|: W |\[W[]:]"  # glog, TensorFlow, TensorRT, ONNX Runtime
    r"|failed call to cuInit"  # TensorFlow, which then uses the CPU
    r"|thrown while requesting|Retrying \(Retry\("  # a download that is tried again
    r"|\b(?i:falling back to|can (?:safely )?ignore this|can be (?:safely )?ignored)"
    r"|\b(?:Ignor(?:e|ing)|Skipping) \w"
    r"|-smi not available"  # TorchServe's search for accelerators
    r"|Unable to register cu\w+ factory|computation placer already registered"  # TensorFlow, as it starts
    r"|\bdf: \S*\.triton"  # DeepSpeed, as it is imported
    r"|Requested resource is not found, please refer|ResourceNotFoundException"  # TorchServe's 404
    r"|NCCL INFO "  # tells of each optional plugin that it could not open
)
_RAISED = re.compile(r"[\w.]{0,200}(?:Error|Exception): ")
_SOURCE_LINE = re.compile(r'\s{0,40}(?:File "|raise |except |assert |│|-+> \d+ |\d+ {4})')


@dataclass(frozen=True)
class Match:
    signature: Signature
    found: re.Match[str]

    @property
    def priority(self) -> Priority:
        return self.signature.priority

    def failure(self, cause: str | None = None, exception: str = "", frame: str = "") -> Failure:
        """If the match is in native output, pass the raised error's text as `exception`."""
        row = self.signature
        text = self.found.string[max(self.found.start() - 200, 0) : self.found.end() + 1500]
        details: dict[str, Any] = {**row.details, **captured(self.found)}
        if "library" in details:
            details["library"] = re.split(r"[.:]", str(details["library"]))[0]
        status = re.search(r"\bstatus=(\d{1,4})\b", f"{exception} {text}")
        if status and "runtime" in details:
            details["status"] = int(status[1])
        names = Names(self.found, details, frame)
        failure = Failure(
            row.kind,
            row.message.format_map(names),
            stage="load",
            hint=row.hint.format_map(names),
            retryable=row.retryable,
            details=details,
            cause=cause or self.found.string[self.found.start() : self.found.start() + 300],
        )
        return with_sizes(failure, text) if row.kind in (Kind.HOST_MEMORY, Kind.DEVICE_MEMORY) else failure


def best_match(text: str) -> Match | None:
    flat = flattened(text)
    for _, signature, phrase in sorted(candidates(words(flat))):
        if found := search(phrase, flat):
            return Match(signature, found)
    return None


def origin_match(frame: str, summary: str) -> Match | None:
    """Names an exception by the frame that raised it: its file, function and line of source."""
    text = flattened(f"{frame} raised {summary}")
    for signature in ORIGINS:
        for phrase in signature.lines:
            if found := search(phrase, text):
                return Match(signature, found)
    return None


def rule_match(rules: Iterable[Signature], text: str) -> Match | None:
    """The first match among rows whose lines are regular expressions. `text` must be short."""
    for signature in rules:
        for pattern in signature.lines:
            if found := re.search(pattern, text, re.IGNORECASE):
                return Match(signature, found)
    return None


def output_match(output: str) -> Match | None:
    """The best match in what a program printed, leaving out its warnings and quoted source code."""
    lines = uncoloured(output).splitlines()
    return best_match("\n".join(line for line in lines if not is_harmless(line)))


def is_harmless(line: str) -> bool:
    """Whether the line is a warning or quoted source code, which may hold an error's words."""
    return is_warning(line) or bool(_SOURCE_LINE.match(line))


def is_warning(line: str) -> bool:
    return bool(_WARNING.search(line, 0, 400)) and not _RAISED.match(line)


def candidates(present: set[bytes]) -> Iterator[tuple[int, Signature, str]]:
    """The phrases whose words are all present, each after its position in the order of matching."""
    index = _index()
    for word in present & index.keys():
        yield from (entry for needed, entry in index[word] if needed <= present)


@cache
def _index() -> dict[bytes, list[tuple[set[bytes], tuple[int, Signature, str]]]]:
    """Every phrase, keyed by its longest word."""
    phrases = [(row, line) for row in sorted(SIGNATURES, key=_matching_order) for line in row.lines]
    index: dict[bytes, list[tuple[set[bytes], tuple[int, Signature, str]]]] = {}
    for position, (row, phrase) in enumerate(phrases):
        needed = literal_words(phrase)
        index.setdefault(max(needed, key=len), []).append((needed, (position, row, phrase)))
    return index


def _matching_order(row: Signature) -> tuple[int, int]:
    return (-Priority.GENERAL, 0) if row.looks_general else (-row.priority, 1)
