"""Sends requests from several threads for as long as a block runs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def traffic(*senders):
    """Each sender is called again and again. Gives a list for each, of what it has returned so far."""
    results, stop = [[] for _ in senders], threading.Event()

    def run(send, into):
        while not stop.is_set():
            into.append(send())

    with ThreadPoolExecutor(len(senders)) as pool:
        runs = [pool.submit(run, *pair) for pair in zip(senders, results, strict=True)]
        try:
            yield results
        finally:
            stop.set()
        for one in runs:
            one.result()
