"""Formats sizes, lists and exceptions for messages."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice
from traceback import format_exception, format_exception_only

from loadbay.failures.phrases import uncoloured


def human_bytes(count: float) -> str:
    """`2.0 GiB`, `512 MiB` or `17 B`."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} {unit}" if unit == "B" or count >= 100 else f"{count:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    """`1 worker` or `2 workers`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """` Did you mean `x`?` for the nearest choice, or nothing when none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word.lower()[:200], by_lower_case, n=1)
    return f" Did you mean `{by_lower_case[nearest[0]]}`?" if nearest else ""


def listed(names: Iterable[str], most: int = 20) -> str:
    """`a, b, c and 4 more`."""
    remaining = iter(names)
    shown = ", ".join(islice(remaining, most))
    hidden = sum(1 for _ in remaining)
    return f"{shown} and {hidden} more" if hidden else shown


def printable(text: str) -> str:
    """Escape control characters, so that users' text cannot forge a log line or drive a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def summary(error: BaseException) -> str:
    """An exception in one bounded line, without the traceback that TorchScript puts in its text."""
    text = without_secrets("".join(format_exception_only(type(error), error)).strip())
    if "Traceback of TorchScript" in text:
        text = text.splitlines()[-1]
    line = " ".join(uncoloured(text[:2000]).split()).removeprefix("builtins.")
    return line if len(line) <= 500 else line[:497] + "..."


def traceback_text(error: BaseException) -> str:
    """The traceback, indented because TorchServe acts on lines that start with `[METRICS]` or `[PID]`."""
    lines = without_secrets("".join(format_exception(error))).splitlines()
    return "".join(f"\n  {printable(line)}" for line in lines)


def without_secrets(text: str) -> str:
    """Take the user, the password and the query out of each URL in text that another program wrote."""
    if "/" not in text:
        return text
    # A password may hold a slash. What follows the first colon is one unless it is a port.
    text = re.sub(r"://([^\s/:\[]{0,2000}:(?!\d*/)\S{0,2000}|[^\s/]{1,2000})@", "://", text)
    # A query may hold quotes, so only those at its end are left. urllib3 names a URL by its path alone.
    return re.sub(r"((?:://|url: /)[^\s?]{0,2000})\?\S*[^\s'\"`),.]", r"\1", text)
