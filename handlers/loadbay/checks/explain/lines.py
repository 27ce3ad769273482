"""Reads a log in blocks of whole lines, and tells which blocks can be skipped."""

from collections.abc import Iterator
from typing import TextIO

from loadbay.failures.matching import best_match, candidates
from loadbay.failures.phrases import uncoloured, words

BLOCK = 1 << 16
_ERROR_LENGTH = 2000
_MARKERS = ("Traceback (most", "loadbay: fail", " failed at its ", " failed on a request", " State change ")


def _blocks(stream: TextIO) -> Iterator[str]:
    """The log in blocks of whole lines. A line that is longer than a block is split over several."""
    rest = ""
    while read := stream.read(BLOCK):
        text = rest + read
        end = len(text) if len(read) < BLOCK else text.rfind("\n") + 1 or _cut(text)
        block, rest = text[:end], text[end:]
        yield uncoloured(block)
    yield uncoloured(rest)


def marked_blocks(stream: TextIO) -> Iterator[tuple[str, bool]]:
    """Each block, and whether it can be skipped. Those just before an error or the end cannot."""
    held: list[tuple[str, bool]] = []
    for block in filter(None, _blocks(stream)):
        held.append((block, _is_quiet(block)))
        if len(held) > 2:
            first, is_quiet = held.pop(0)
            yield first, is_quiet and held[0][1]
    yield from ((block, False) for block, _ in held)


def _is_quiet(block: str) -> bool:
    """Whether the block holds no error, traceback or change of a worker's state."""
    return not any(marker in block for marker in _MARKERS) and not any(candidates(words(_unescaped(block))))


def _unescaped(block: str) -> str:
    return block.replace("\\n", " ").replace("\\t", " ") if "\\" in block else block


def _cut(line: str) -> int:
    """Where to break an unfinished line, so that an error stays with the sizes that follow it."""
    if len(line) < BLOCK:
        return 0
    end = len(line) - _ERROR_LENGTH
    if best_match(line[end - _ERROR_LENGTH :]):
        end -= 2 * _ERROR_LENGTH
    return line.rfind(" ", end - 100, end) + 1 or end
