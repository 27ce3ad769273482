"""Finds the processes that the test client has started."""

from contextlib import suppress

import psutil

FORK_SERVER = "loadbay-forks"


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def fork_servers():
    found = []
    for one in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if one.name() == FORK_SERVER:
                found.append(one)
    return found


def children():
    """Those of models."""
    servers = fork_servers()
    return [one for server in servers for one in server.children() if one not in servers]
