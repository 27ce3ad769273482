"""Looks into another thread, and ends what it is running."""

import ctypes
import sys
import traceback


class Interrupted(BaseException):
    """Ends a call that has passed its timeout, and whose requests have been answered."""


def stack_of(thread: int) -> str:
    frame = sys._current_frames().get(thread)
    return "".join(traceback.format_stack(frame)).rstrip() if frame else ""


def interrupt(thread: int, error: type[BaseException]) -> None:
    """The thread raises the error when it next runs Python: after any native call or sleep has ended."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error))
