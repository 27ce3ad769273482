"""Finds every process that descends from one of ours, also after it has become a daemon.

A parent, a session and an environment can all be left behind, but resource limits are always inherited. So a
process is tagged with a number in RLIMIT_LOCKS, a limit that Linux has ignored since 2.4.25. It owns a range
of tags, and gives a part of that range to each process that it starts.

The death monitor runs this file as a script, so it imports only the standard library.
"""

import os
import resource
import signal
import sys
from contextlib import suppress

_RLIMIT_LOCKS = 10
_PARTS = 1 << 16


def _random_range() -> range:
    start = (int.from_bytes(os.urandom(4), "big") // 4 + 1) * _PARTS**2
    return range(start, start + _PARTS**2)


_tags = _random_range()


def own_tags() -> range:
    """The first is for this process, and the others are for those that it starts."""
    return _tags


def tags_for_child(number: int) -> range:
    """`number` counts from 1."""
    size = len(_tags) // _PARTS
    return _tags[number * size : (number + 1) * size]


def tag_this_process(tags: range) -> None:
    global _tags
    _tags = tags
    with suppress(ValueError, OSError):  # Someone has set a hard limit.
        resource.setrlimit(_RLIMIT_LOCKS, (tags.start, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def kill_tagged(tags: range) -> None:
    """The caller and its parent are spared. It looks again, since a process may have forked meanwhile."""
    seen = {os.getpid(), os.getppid()}
    while found := _tagged(tags) - seen:
        seen |= found
        for pid in found:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def _tagged(tags: range) -> set[int]:
    found = set()
    for name in filter(str.isdecimal, os.listdir("/proc")):  # noqa: PTH208
        with suppress(OSError):
            if resource.prlimit(int(name), _RLIMIT_LOCKS)[0] in tags:
                found.add(int(name))
    return found


if __name__ == "__main__":
    kill_tagged(range(int(sys.argv[1]), int(sys.argv[2])))
