"""Starts llama.cpp's server in a process that can map only 2 GiB more."""

import resource

import psutil

from loadbay.models.backends.llamacpp.server import start


def start_limited(*arguments):
    limit = psutil.Process().memory_info().vms + (2 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    return start(*arguments)
