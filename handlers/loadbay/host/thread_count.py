"""Sets how many CPU threads torch gives the calling thread's operators."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

_wanted: ContextVar[int | None] = ContextVar("threads", default=None)


def use_threads(count: int) -> None:
    if _wanted.get() != count:
        _wanted.set(count)
        inherit_thread_count()


def inherit_thread_count() -> None:
    """Apply the context's thread count, in a thread that runs with a copy of another's context."""
    import torch

    # Asking first makes torch set this thread up, which would otherwise undo the change later.
    if (count := _wanted.get()) and torch.get_num_threads() != count:
        for setter in _setters():
            setter(count)


@cache
def _setters() -> list[Callable[[int], object]]:
    """OpenMP's and MKL's setters. `torch.set_num_threads` would also resize other threads' pools."""
    import torch

    with suppress(OSError):
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        names = ("omp_set_num_threads", "MKL_Set_Num_Threads_Local")
        return [getattr(library, name) for name in names if hasattr(library, name)]
    return []
