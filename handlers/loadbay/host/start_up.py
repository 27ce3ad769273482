"""Spares a starting process the garbage collector, which takes a sixth of the time of its imports."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collections() -> Iterator[None]:
    """All that exists at the block's end is kept for good, and no later collection walks it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
