"""What the command line asks of a row: how long to measure, whom, and with which settings."""

import sys
from dataclasses import dataclass, field, replace
from itertools import product

from benchmarks.contenders import SERVERS, Contender, Settings
from benchmarks.workloads import Served


@dataclass(frozen=True)
class Entry:
    """A server with its settings. Entries with one `name` are variants, of which the best counts."""

    name: str
    settings: Settings
    variant: str = ""

    @property
    def label(self) -> str:
        return f"{self.name} {self.variant}".strip()

    def contender(self, models: list[Served], **changes) -> Contender:
        server = SERVERS.get(self.name) or SERVERS[self.name.partition("-")[0]]
        return server(models, replace(self.settings, **changes))


@dataclass(frozen=True)
class Plan:
    rounds: int
    seconds: float
    only: list[str] = field(default_factory=list)
    evictions: int = 500
    overrides: dict[str, dict[str, list]] = field(default_factory=dict)

    def entries(self, defaults: dict[str, Settings]) -> list[Entry]:
        """An entry for each chosen contender and each combination of its `--set` values."""
        entries = []
        for name, settings in defaults.items():
            server = name.partition("-")[0]
            answers_to = {server, f"{name}-plain" if name == server else name}
            if self.only and not answers_to & set(self.only):
                continue
            choices = self.overrides.get(server, {}) | self.overrides.get(name, {})
            for values in product(*choices.values()):
                changes = dict(zip(choices, values, strict=True))
                variant = " ".join(f"{key}={value}" for key, value in changes.items())
                entries.append(Entry(name, replace(settings, **changes), variant))
        return entries

    def turns(self, entries: list[Entry]):
        """Every entry once a round, in an order that reverses, so that drift favours none."""
        for number in range(self.rounds):
            for entry in entries[:: -1 if number % 2 else 1]:
                print(f"  round {number + 1}: {entry.label}", file=sys.stderr)
                yield entry
