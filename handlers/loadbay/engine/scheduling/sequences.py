"""One model's sequences: the replica that has each one's state, and when each ends."""

import math
import time
import uuid
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from loadbay.api.job import Job
from loadbay.engine.lifecycle.replicas import Replica
from loadbay.failures.request_errors import ModelBusy, RequestError
from loadbay.model import BadRequest
from loadbay.models.backends.handler.rows import Row
from loadbay.models.backends.handler.sequence_settings import SEQUENCE_END, SEQUENCE_ID, SEQUENCE_START

_MOST_CLOSED = 10_000
_MOST_ID_CHARACTERS = 1024


class SequenceLost(RequestError):
    status = 409

    @classmethod
    def of(cls, name: str) -> "SequenceLost":
        return cls(
            f"The replica of {name} that had this sequence's state has gone. Begin again: with no "
            f"`{SEQUENCE_ID}`, or with the header `{SEQUENCE_START}: true`."
        )


class SequenceRefused(RequestError):
    status = 503


@dataclass(eq=False)
class Sequence:
    replica: Replica
    ends_at: float
    used_at: float = field(default_factory=time.monotonic)
    waiting: list[Job] = field(default_factory=list)
    running: list[Job] = field(default_factory=list)

    def is_over(self, now: float, idle_seconds: float) -> bool:
        is_busy = any(job.outcome is None for job in [*self.waiting, *self.running])
        return not is_busy and now >= min(self.ends_at, self.used_at + idle_seconds)


class Sequences:
    """Its caller holds a lock."""

    def __init__(self, name: str, restarted_at: float, has_siblings: Callable[[], bool]) -> None:
        """`restarted_at` is when this worker took the place of one that died with its sequences."""
        self._name, self._restarted_at, self._has_siblings = name, restarted_at, has_siblings
        self._open: dict[str, Sequence] = {}
        self._closed: OrderedDict[str, Sequence] = OrderedDict()
        """An id that comes again returns to its replica, whose handler may still have its state."""

    def admit(self, job: Job, row: Row, running: list[Replica], limits: Mapping[str, int]) -> Sequence:
        """Put the job in its sequence, which may be a new one. Raises its refusal."""
        key, starts = _identify(row)
        now, idle_seconds = time.monotonic(), limits["idle_ms"] / 1000
        sequence = self._open.get(key) or self._closed.get(key)
        is_over = not sequence or sequence.is_over(now, idle_seconds)
        if sequence and not is_over and sequence.replica not in running and not starts:
            sequence.used_at = now
            raise SequenceLost.of(self._name)
        if not sequence and not starts and now < self._restarted_at + idle_seconds:
            raise SequenceLost.of(self._name)
        if not sequence or is_over or sequence.replica not in running:
            self._close_finished(now, idle_seconds, running)
            sequence = self._begin(key, running, limits)
        sequence.waiting = [one for one in sequence.waiting if one.outcome is None]
        if len(sequence.waiting) >= limits["max_waiting"]:
            raise ModelBusy(
                f"The sequence already has the {limits['max_waiting']} waiting requests of "
                "`maxSequenceJobQueueSize`."
            )
        sequence.waiting.append(job)
        sequence.used_at = now
        return sequence

    def note_ends(self, row: Row) -> None:
        """A handler names the sequences that have ended in a header of any answer."""
        for name in filter(None, row.answered_with.get(SEQUENCE_END, "").split(";")):
            if sequence := self._open.get(name.strip()):
                sequence.ends_at = 0

    def _begin(self, key: str, running: list[Replica], limits: Mapping[str, int]) -> Sequence:
        if self._has_siblings():
            raise SequenceRefused(
                f"{self._name} sets `sequenceBatching`, and the server now has several workers, which "
                "would split a sequence. Go back to one worker, and give the model `replicas`."
            )
        if len(self._open) >= limits["max_open"]:
            raise ModelBusy(f"{self._name} already has the {len(self._open)} sequences of `maxNumSequence`.")
        earlier, counts = self._closed.pop(key, None), Counter(one.replica for one in self._open.values())
        replica = min(running, key=lambda one: counts[one])
        if earlier and earlier.replica in running:
            replica = earlier.replica
        seconds = limits["timeout_ms"] / 1000 or math.inf
        self._open[key] = Sequence(replica, time.monotonic() + seconds)
        return self._open[key]

    def _close_finished(self, now: float, idle_seconds: float, running: list[Replica]) -> None:
        for key, sequence in list(self._open.items()):
            if sequence.replica not in running or sequence.is_over(now, idle_seconds):
                self._closed[key] = self._open.pop(key)
        while len(self._closed) > _MOST_CLOSED:
            self._closed.popitem(last=False)


def _identify(row: Row) -> tuple[str, bool]:
    """The sequence's id, and whether the row starts it. A row without an id is given one."""
    key, start = row.headers.get(SEQUENCE_ID, ""), row.headers.get(SEQUENCE_START, "")
    if len(key) > _MOST_ID_CHARACTERS:
        raise BadRequest(f"`{SEQUENCE_ID}` may have {_MOST_ID_CHARACTERS:,} characters.")
    if not key:
        key, start = f"ts-seq-{uuid.uuid4()}", "true"
    marks = {SEQUENCE_ID: key, SEQUENCE_START: start} if start else {SEQUENCE_ID: key}
    row.message = row.message._replace(headers={**row.message.headers, **marks})
    return key, start.lower() == "true"
