"""For each model, the entry that the config asks for, and the one to fall back on if that fails."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from loadbay.checks import Findings
from loadbay.config import ModelSpec
from loadbay.config.schema import FOLLOWED_IN_PLACE
from loadbay.engine.lifecycle.store import Slot, as_refused_replacement
from loadbay.failures import Failure, by_model, errors


class Entries:
    def __init__(self, findings: Findings) -> None:
        self.wanted: dict[str, ModelSpec] = {}
        """What a load tries first. A model whose entry is faulty, and has always been, is not here."""
        self.good = {} if findings.blocking else findings.followed.last_good()
        """The latest entry that has loaded or, for a lazy model, that passed its check."""
        self._users: dict[str, set[str]] = defaultdict(set)

    def first_slots(self, findings: Findings) -> dict[str, Slot]:
        found, of_config = by_model(findings.failures), by_model(findings.config.failures)
        slots = {}
        for name, spec in findings.config.models.items():
            is_valid = not (findings.blocking or errors(of_config[name]))
            slots[name] = self.take(name, spec, [*found[name], *findings.blocking], is_valid=is_valid)
        return slots

    def take(self, name: str, spec: ModelSpec | None, failures: Sequence[Failure], *, is_valid: bool) -> Slot:
        """The slot that a model with this entry starts from. `failures` are what its checks have found."""
        wanted = spec if is_valid else self.good.get(name)
        if wanted:
            self.wanted[name] = wanted
        else:
            self.wanted.pop(name, None)
        fallback = self.fallback(name) if is_valid else wanted
        for needed in (one for each in (wanted, fallback) if each for one in each.needs):
            self._users[needed].add(name)
        faults, warnings = errors(failures), tuple(one for one in failures if one.severity == "warning")
        if not faults and spec and wanted:
            return Slot.first(spec, warnings)
        if not fallback:
            return Slot(spec, "failed", warnings=warnings, failures=tuple(faults))
        refusals = tuple(map(as_refused_replacement, faults))
        # Files may be put right, and a load then clears their faults. Only an edit clears an entry's own.
        if is_valid:
            return Slot.first(fallback, warnings, refusals)
        return Slot.first(fallback, warnings + refusals)

    def forget(self, name: str) -> None:
        self.wanted.pop(name, None)
        self.good.pop(name, None)

    def wants_process(self, name: str) -> bool:
        spec = self.wanted.get(name)
        return bool(spec and spec.wants_process)

    def fallback(self, name: str) -> ModelSpec | None:
        good, wanted = self.good.get(name), self.wanted.get(name)
        return good if good and wanted and not is_same_entry(good, wanted) else None

    def pipelines_on(self, name: str) -> Iterator[ModelSpec]:
        """The pipelines that use this model, directly or through splits."""
        names = [name]
        for one in names:
            for user in sorted(self._users.get(one, ())):
                if (spec := self.wanted.get(user)) and one in spec.needs and user not in names:
                    if spec.split:
                        names.append(user)
                    else:
                        yield spec

    def with_needs(self, names: Iterable[str]) -> list[str]:
        """These models and all that they need, directly or not, each before its users."""
        members: list[str] = []
        seen: set[str] = set()

        def visit(name: str) -> None:
            if (spec := self.wanted.get(name)) and name not in seen:
                seen.add(name)
                for needed in [*spec.uses, *(one for one, weight in (spec.split or {}).items() if weight)]:
                    visit(needed)
                if not spec.split:
                    members.append(name)

        for name in names:
            visit(name)
        return members


def is_same_entry(one: ModelSpec, other: ModelSpec) -> bool:
    """Whether one revision can serve both. They may differ in the keys that it follows in place."""
    one, other = one.source, other.source
    if one is other:
        return True
    is_alike = one.folder == other.folder and one.wants_process == other.wants_process
    ignored = dict.fromkeys(FOLLOWED_IN_PLACE)
    return is_alike and {**one.entry, **ignored} == {**other.entry, **ignored}
