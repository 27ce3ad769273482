"""Reads the files of a dead worker: how it ended, and which of its loads and calls may have ended it."""

import re
import signal
from collections.abc import Sequence
from dataclasses import replace

from loadbay.engine.crash.call_table import read_calls
from loadbay.engine.crash.death_monitor import DIED, STOPPED, STUCK
from loadbay.engine.crash.native_output import tail
from loadbay.engine.crash.records import LoadRecord, WorkerFiles
from loadbay.failures import Failure, Kind, Stage, recognise

_FATAL = re.compile(r"Fatal Python error: (.+)")
_WATCHDOG = re.compile(r"Timeout \(\d+:\d\d:[\d.]+\)!\nThread 0x")
_FAULTING_THREAD = re.compile(r"^Current thread 0x(\w+).*\n((?:  .*\n)*)", re.MULTILINE)
_PYTHON_STACKS = re.compile(
    r"^(?:  File \"|(?:Current t|T)hread 0x|Extension modules: |\s*$).*\n?", re.MULTILINE
)
_REPORTED_CHARACTERS = 2000


def timed_out(seconds: float, rank: int = 0) -> Failure:
    return Failure(
        Kind.TIMEOUT,
        f"{f'Rank {rank}: ' if rank else ''}The load did not finish in {seconds:g} s.",
        stage="load",
        rank=rank,
        hint="If it is only slow, raise `load_timeout`. The server's log shows where it was waiting.",
        details={"timeout_seconds": seconds},
    )


class CrashReport:
    """`loads` and `calls` are the suspects: all that was running, unless a stack shows which it was."""

    def __init__(self, files: WorkerFiles, loads: Sequence[LoadRecord]) -> None:
        self.output = tail(files.output)
        self._ending, _, silent = tail(files.ending).partition(" ")  # Empty if the monitor was killed too.
        self._silent_seconds = float(silent or 0)
        self._was_terminated = bool(tail(files.terminated))
        self.loads, calls = [load for load in loads if not load.isolated], read_calls(files.calls)
        if _FATAL.search(self.output) and (faulting := _FAULTING_THREAD.search(self.output)):
            thread = int(faulting[1], 16)
            if thread in calls:
                self.loads, calls = [], {thread: calls[thread]}
            elif "loadbay/engine/lifecycle/attempt.py" in faulting[2]:
                calls = {}
        self.calls = set(calls.values())

    def failure_of(self, load: LoadRecord) -> Failure | None:
        """The failure if this load is to blame, or None when the worker was stopped on purpose."""
        failure = self._timeout(load) or self._death("load")
        if failure and load.rank:
            return replace(failure, rank=load.rank, message=f"Rank {load.rank}: {failure.message}")
        return failure

    def failure_of_calls(self, response_timeout: float) -> Failure | None:
        """The failure of each model in `calls`, or None when they are not to blame."""
        if _WATCHDOG.search(self.output):
            return None  # A load had passed its timeout.
        failure = self._death("inference")
        if self._ending == STUCK or self._was_silent_for(response_timeout):
            message = "A call held the GIL past its timeout, which stopped the whole worker."
            hint = "The log has its stack. If it is only slow, raise `timeout` and `responseTimeout`."
            failure = Failure(Kind.TIMEOUT, message, stage="inference", hint=hint)
        if failure and len(self.calls) + len(self.loads) > 1:
            message = f"{failure.message} Other models were running too, and may be to blame."
            return replace(failure, message=message)
        return failure

    def _was_silent_for(self, response_timeout: float) -> bool:
        return self._ending == STOPPED and self._silent_seconds > 0.9 * response_timeout

    def _timeout(self, load: LoadRecord) -> Failure | None:
        if _WATCHDOG.search(self.output):
            return timed_out(load.load_timeout)
        if self._was_silent_for(load.response_timeout):
            return Failure(
                Kind.TIMEOUT,
                f"The load held the GIL for {self._silent_seconds:.0f} s, "
                "and the server ended the silent worker.",
                stage="load",
                hint="Raise `responseTimeout` above the time that this model takes to load.",
                details={"timeout_seconds": load.response_timeout},
            )
        return None

    def _death(self, stage: Stage) -> Failure | None:
        fatal = _FATAL.search(self.output)
        # One rank's crash can make TorchServe hang up before the monitor looks. An abort may follow a stop.
        was_stopped = self._ending == STOPPED and (not fatal or fatal[1].startswith("Aborted"))
        if self._was_terminated or was_stopped or self._ending == STUCK:
            return None
        if self._ending != DIED and not fatal:
            return None  # The whole process group was killed, as when a container is stopped.
        return _crashed("The worker", self.output, stage, "was killed, or exited,")


def child_death(status: int | None, output: str, stage: Stage) -> Failure:
    """For the process of an isolated model. Its exit status is known unless its fork server died first."""
    if status is None:
        return _crashed("Its process", output, stage, "was killed, or exited,")
    how = f"exited with status {status}"
    if -status in set(signal.Signals):
        how = f"was ended by {signal.Signals(-status).name}"
    return _crashed("Its process", output, stage, how, may_be_oom=status == -signal.SIGKILL)


def _crashed(process: str, output: str, stage: Stage, how: str, *, may_be_oom: bool = True) -> Failure:
    when = "while it answered a request" if stage == "inference" else "while loading it"
    native = _PYTHON_STACKS.sub("", output[-50 * _REPORTED_CHARACTERS :])[-_REPORTED_CHARACTERS:].strip()
    details: dict[str, object] = {"output": native}
    hint: str | None
    if (known := recognise(_FATAL.sub("", native))) and known.kind is not Kind.CRASHED:
        message, hint = f"{process} died {when}. {known.message}", known.hint
        details = {**known.details, **details}
    elif (ended := recognise(f"{how}\n{native}")) and ended.details.get("signal") == "SIGILL":
        message, hint = f"{process} died {when}: Illegal instruction.", ended.hint
    elif fatal := _FATAL.search(output):
        message = f"{process} died {when}: {fatal[1].strip()}."
        hint = "Check that the file and its native libraries were built for the installed torch."
        if stage == "inference":
            hint = "The server's log has the stack. Look for the input that causes it."
    elif may_be_oom:
        message = f"{process} {how} {when}."
        hint = "Most often this is the kernel's out-of-memory kill: see `dmesg`, and `loadbay check`'s plan."
    else:
        message, hint = f"{process} {how} {when}.", "The server's log has its last output."
    return Failure(Kind.CRASHED, message, stage=stage, hint=hint, details=details)
