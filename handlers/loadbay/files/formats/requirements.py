"""Reads a pip requirements file."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import Requirement


def numbered_lines(file: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, without its comment, and joined to the next if it ends in a backslash."""
    content = file.read_bytes()
    text = content.decode(json.detect_encoding(content), errors="replace")  # PowerShell's `>` writes UTF-16.
    first, line = 1, ""
    for number, written in enumerate([*text.splitlines(), ""], 1):
        part = re.sub(r"(^|\s)#.*", "", written)
        line += part.removesuffix("\\")
        if not part.endswith("\\"):
            if line.strip():
                yield first, line.strip()
            first, line = number + 1, ""


def applies(needed: Requirement, extras: Iterable[str] = ()) -> bool:
    """Whether its marker, such as `sys_platform == "win32"`, holds on this host."""
    try:
        return not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras))
    except (UndefinedComparison, UndefinedEnvironmentName):
        return False
