"""Ends calls that pass their timeout, and names the model that is to blame."""

import logging

from loadbay.engine.isolation.isolated import Isolated
from loadbay.engine.lifecycle.blame import Blame
from loadbay.engine.lifecycle.running_calls import Overdue, RunningCalls
from loadbay.engine.runtime.interruption import stack_of
from loadbay.failures import Failure, Kind, traceback_text
from loadbay.failures.request_errors import InferenceTimeout
from loadbay.host.telemetry.tags import about

log = logging.getLogger("loadbay")


def end_overdue_calls(calls: RunningCalls, blame: Blame) -> None:
    for overdue in calls.take_overdue():
        try:
            with about(overdue.culprit.revision.spec.name, overdue.culprit.requests):
                _end(overdue, calls, blame)
        except Exception as error:
            log.error("loadbay: a call could not be ended%s", traceback_text(error))


def _end(overdue: Overdue, calls: RunningCalls, blame: Blame) -> None:
    culprit, revision, seconds = overdue.culprit, overdue.culprit.revision, overdue.seconds
    name, loaded = revision.spec.name, getattr(culprit.replica, "instance", None)
    stack = loaded.stack() if isinstance(loaded, Isolated) else stack_of(culprit.thread)
    log.error("loadbay: %s timed out here:\n%s", name, stack)
    message = f"A call did not finish in {seconds:g} s."
    hint = "If it is only slow, raise `timeout`. The server's log shows where it was waiting."
    failure = Failure(
        Kind.TIMEOUT, message, stage="inference", model=name, hint=hint, details={"timeout_seconds": seconds}
    )
    blame.revision_failed(revision, failure)
    if on_timeout := culprit.chain()[-1].on_timeout:
        on_timeout(InferenceTimeout(f"{name}: {message}", [failure]))
    if isinstance(loaded, Isolated):
        loaded.kill()
    elif overdue.is_innermost:  # An innocent peer finishes its call, and the pipeline is ended after that.
        calls.interrupt(culprit)
