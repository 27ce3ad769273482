"""Reads the kernel's files under /proc and /sys, which a container may hide."""

from pathlib import Path


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
