"""Running totals of the host memory that a worker's models hold, and whether one more fits."""

from collections import Counter
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import replace

from loadbay.checks.shortage import out_of_addresses, out_of_memory, over_budget
from loadbay.config import Config, ModelSpec
from loadbay.failures import Failure
from loadbay.host.cgroups import in_memory
from loadbay.host.memory import Room, free_addresses, free_memory
from loadbay.models.backends.base import Estimate


class Ledger:
    """Pages that two models map count once."""

    def __init__(self, held: Iterable[Estimate] = ()) -> None:
        self.weights = 0
        """What `memory_budget` counts."""
        self._users: Counter[tuple[int, int]] = Counter()
        self._mapped: Counter[int] = Counter()
        """Bytes, by the device that the file is on."""
        self._freed_private = self._freed_addresses = 0
        for size in held:
            self.add(size)

    def add(self, size: Estimate, sign: int = 1) -> None:
        if size.device != "cpu":
            return
        if pages := size.pages:
            self._users[pages] += sign
            if self._users[pages] != (1 if sign > 0 else 0):  # Another model maps the same pages.
                return
            if sign < 0:
                del self._users[pages]
            self._mapped[pages[0]] += sign * size.bytes
        self.weights += sign * size.weight_bytes

    def remove(self, size: Estimate) -> None:
        self.add(size, -1)

    def without(self, leaving: Iterable[Estimate]) -> "Ledger":
        """The totals as they will be once these models, which still hold their memory, have closed."""
        after = copy(self)
        after._users, after._mapped = self._users.copy(), self._mapped.copy()
        for size in leaving:
            after.remove(size)
            after._freed_private += size.process_bytes
            if size.device == "cpu":
                after._freed_addresses += size.bytes
                after._freed_private += 0 if size.shared else size.bytes * size.copies
        return after

    def shortages(
        self, spec: ModelSpec, wanted: Estimate, config: Config, reserved: int = 0
    ) -> Iterator[Failure]:
        """Why this model must not load now. Other loads are about to take `reserved` bytes."""
        budget, weights, needed = config.settings.memory_budget, self.weights, wanted.process_bytes
        if wanted.pages not in self._users:
            weights += wanted.weight_bytes
            needed += wanted.bytes * wanted.copies
        if budget and wanted.bytes and weights > budget:
            failure = over_budget(spec, wanted.weight_bytes, self.weights, config)
        elif (addresses := free_addresses()) and wanted.bytes > addresses.free + self._freed_addresses:
            failure = out_of_addresses(spec, wanted.bytes, addresses)
        elif needed and needed > self._room(wanted, reserved).free + self._freed_private:
            failure = out_of_memory(spec, needed, self._room(wanted, reserved), config.deployment.workers)
        else:
            return
        yield replace(failure, stage="load")

    def capacity(self) -> int:
        """The weights that a worker with no `memory_budget` could hold now, with those that it has."""
        return self.weights + self._room(Estimate(0, shared=False), 0).free

    def _room(self, wanted: Estimate, reserved: int) -> Room:
        """Mapped weights are page cache, which counts as free. So another worker's mapping costs this one
        nothing, and its own are taken off here. A file on a tmpfs already counts as used.
        """
        room = free_memory()
        cached = sum(size for device, size in list(self._mapped.items()) if not in_memory(device))
        paid = wanted.bytes if wanted.pages and in_memory(wanted.pages[0]) else 0
        return replace(room, free=max(0, room.free - cached - reserved) + paid)
