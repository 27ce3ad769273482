"""Draws a split's member for each request, counts the answers, and withdraws a member that fails."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from loadbay.engine.lifecycle.splits import answering, pick, pick_by_key
from loadbay.engine.lifecycle.store import ModelStore
from loadbay.engine.releases.comparison import Comparison, Count
from loadbay.failures import Failure, Kind

STICKY_KEY = "X-Sticky-Key"


class _Record:
    """What one split's members have answered since it was last edited."""

    def __init__(self, split: Mapping[str, float]) -> None:
        self.split, self.comparison = split, Comparison(split)
        self.counts = {member: Count() for member in split}
        self.errors: dict[str, Mapping[str, str]] = {}


class Step(NamedTuple):
    split: str
    member: str
    record: _Record
    diverted_from: str | None


@dataclass
class Draw:
    """A request's way from the name that it asks for to the model that answers."""

    name: str
    steps: list[Step] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [self.name, *(step.member for step in self.steps)]

    @property
    def model(self) -> str:
        return self.steps[-1].member if self.steps else self.name


class Results:
    def __init__(
        self, store: ModelStore, load: Callable[[list[str]], None], on_shares: Callable[[str], None]
    ) -> None:
        """`on_shares` is told of a split that has lost or regained a member."""
        self._store, self._load, self._on_shares = store, load, on_shares
        self._records: dict[str, _Record] = {}
        self._unreported: dict[str, dict[str, Any]] = {}
        self._lock = threading.RLock()

    def draw(self, name: str, sticky_key: str = "") -> Draw:
        draw = Draw(name)
        while split := self._store[draw.model].split:
            draw.steps.append(self._step(draw.model, split, sticky_key))
        return draw

    def count(self, draw: Draw, error: Mapping[str, str] | None) -> None:
        """Count a success or a server error. A client's own error says nothing of a member."""
        if not (error or draw.steps):
            return
        with self._lock:
            if error:
                for name in draw.names:
                    self._unreported.setdefault(name, {})["last_error"] = error
                if error["type"] == "ModelLoading":  # A slow load is no fault, and ends by itself.
                    return
            changed = [step.split for step in draw.steps if self._count_step(step, error)]
        for split in changed:
            self._on_shares(split)

    def model_changed(self, name: str) -> None:
        """It has another revision, so its record is cleared, and it returns to any split that withdrew it."""
        for split in self._store.splits_with(name):
            with self._lock:
                withdrawn = dict(self._store[split].withdrawn)
                was_withdrawn = withdrawn.pop(name, None)
                if (record := self._records.get(split)) and name in record.counts:
                    record.counts[name] = Count()
                    record.comparison = Comparison(one for one in record.split if one not in withdrawn)
                    self._store.set_withdrawn(split, record.split, withdrawn)
                    self._unreported.setdefault(split, {})
            if was_withdrawn:
                self._on_shares(split)
            self.model_changed(split)

    def forget(self, name: str) -> None:
        with self._lock:
            self._records.pop(name, None)

    def report(self) -> None:
        """Put what has changed in the report. Writing it for each answer would slow the requests."""
        with self._lock:
            unreported, self._unreported = self._unreported, {}
            for name, fields in unreported.items():
                if (record := self._records.get(name)) and record.split is self._store[name].split:
                    fields["members"] = {member: asdict(count) for member, count in record.counts.items()}
                self._store.show_results(name, **fields)

    def _step(self, name: str, split: Mapping[str, float], sticky_key: str) -> Step:
        record = self._records.get(name)
        if not record or record.split is not split:
            record = self._records[name] = _Record(split)
        members = answering(self._store[name], split, self._store, waits_for_lazy=bool(sticky_key))
        if sticky_key:
            return Step(name, pick_by_key(members, sticky_key), record, None)
        member, diverted_from = pick(members), None
        ready = {one: weight for one, weight in members.items() if self._store[one].state == "ready"}
        if ready and member not in ready:
            self._load([member])
            member = pick(ready)
        others = {one: weight for one, weight in ready.items() if one != member}
        with self._lock:
            if others and record.comparison.diverts(member):
                member, diverted_from = pick(others), member
        return Step(name, member, record, diverted_from)

    def _count_step(self, step: Step, error: Mapping[str, str] | None) -> bool:
        """True if it has withdrawn a member."""
        record = step.record
        record.counts[step.member].add(bool(error))
        self._unreported.setdefault(step.split, {})
        if error:
            record.errors[step.member] = error
        worse = record.comparison.add(step.member, bool(error), step.diverted_from)
        if not worse:
            return False
        withdrawn = self._store[step.split].withdrawn
        staying = [one for one, weight in record.split.items() if weight and one not in (worse, *withdrawn)]
        if not any(self._store[one].can_answer for one in staying):
            return False
        record.comparison = Comparison(staying)
        warning = self._warning(step.split, worse, record, staying)
        self._store.set_withdrawn(step.split, record.split, {**withdrawn, worse: warning})
        self.report()
        return True

    def _warning(self, split: str, member: str, record: _Record, others: list[str]) -> Failure:
        own, error, spec = record.counts[member], record.errors[member], self._store[split].spec
        errors = sum(record.counts[one].errors for one in others)
        requests = sum(record.counts[one].requests for one in others)
        return Failure(
            Kind.UPSTREAM_FAILED,
            f"Its member `{member}` is withdrawn: it failed {own.errors} of {own.requests} requests, and the "
            f"others {errors} of {requests}. Its last error was {error['type']}: {error['message']}",
            severity="warning",
            stage="inference",
            model=split,
            where=spec.where("split") if spec else None,
            hint=f"It gets requests again once its files or its entry change, or the entry of {split} does.",
            details={"upstream": member, "withdrawn": True, "request_id": error["request_id"]},
        )
