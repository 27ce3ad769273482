"""Ends calls that pass their timeout, and tells the manager which model is to blame."""

import logging
import threading

from loadbay.engine.isolation.isolated import Isolated
from loadbay.engine.lifecycle.manager import ModelManager
from loadbay.engine.lifecycle.running_calls import Overdue
from loadbay.engine.runtime.interruption import stack_of
from loadbay.failures import Failure, Kind, traceback_text
from loadbay.failures.request_errors import InferenceTimeout

log = logging.getLogger("loadbay")

_POLL_SECONDS = 0.1


def supervise(manager: ModelManager, stopping: threading.Event) -> None:
    while not stopping.wait(_POLL_SECONDS):
        for overdue in manager.calls.take_overdue():
            try:
                _end(manager, overdue)
            except Exception as error:
                log.error("loadbay: a call could not be ended%s", traceback_text(error))


def _end(manager: ModelManager, overdue: Overdue) -> None:
    culprit, revision, seconds = overdue.culprit, overdue.culprit.revision, overdue.seconds
    name, loaded = revision.spec.name, getattr(culprit.replica, "instance", None)
    stack = loaded.stack() if isinstance(loaded, Isolated) else stack_of(culprit.thread)
    log.error("loadbay: %s timed out here:\n%s", name, stack)
    message = f"A call did not finish in {seconds:g} s."
    hint = "If it is only slow, raise `timeout`. TorchServe's log shows where it was waiting."
    failure = Failure(
        Kind.TIMEOUT, message, stage="inference", model=name, hint=hint, details={"timeout_seconds": seconds}
    )
    manager.harmed(revision, failure)
    if on_timeout := culprit.chain()[-1].on_timeout:
        on_timeout(InferenceTimeout(f"{name}: {message}", [failure]))
    if isinstance(loaded, Isolated):
        loaded.kill()
    elif overdue.is_innermost:  # An innocent peer finishes its call, and the pipeline is ended after that.
        manager.calls.interrupt(culprit)
