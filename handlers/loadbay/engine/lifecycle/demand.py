"""Follows each model's load: changes its number of replicas, and unloads it after its `idle_timeout`."""

import logging
import time
from collections.abc import Callable, Mapping

from loadbay.config import ModelSpec
from loadbay.engine.lifecycle.manager import ModelManager
from loadbay.engine.lifecycle.scaling import Scaling

log = logging.getLogger("loadbay")


class Demand:
    def __init__(
        self,
        manager: ModelManager,
        depths: Callable[[], Mapping[str, int]],
        waiting: Callable[[], Mapping[str, int]],
        wake: Callable[[str], None],
    ) -> None:
        """`waiting` counts the requests that have waited long. `wake` gives a model's to its new replicas."""
        self._manager, self._store = manager, manager.store
        self._depths, self._count_waiting, self._wake = depths, waiting, wake
        self._scalings: dict[str, Scaling] = {}
        self._loaded: tuple[int, list[ModelSpec]] = (-1, [])

    def scale(self) -> None:
        now, specs = time.monotonic(), self._specs()
        waiters = self._count_waiting() if specs else {}
        ranges = {spec.name: spec.replica_range for spec in specs if spec.replica_range}
        for name in self._scalings.keys() - ranges.keys():
            self._manager.forget_size(name)
        self._scalings = {name: self._scalings.get(name) or Scaling(now) for name in ranges}
        depths = self._depths() if ranges else {}
        for name, limits in ranges.items():
            count, waiting = self._manager.size_of(name), waiters.get(name, 0)
            wanted = self._scalings[name].wanted(now, limits, count, depths.get(name, 0), waiting)
            if wanted > count:
                wanted = self._manager.most_that_fit(name, count, wanted)
            if wanted != count:
                log.info("loadbay: %s goes from %d to %d replicas", name, count, wanted)
                self._manager.resize(name, wanted)
            if waiting:
                self._wake(name)
            elif not depths.get(name):
                self._store.annotate(name, growth_warning=None)

    def unload_idle(self) -> None:
        for spec in self._specs():
            slot = self._store[spec.name]
            revision = slot.revision
            # After a refused replacement, the good version lives only in memory.
            if not (spec.idle_timeout and revision) or revision.leases or slot.failures:
                continue
            if time.monotonic() - revision.used_at >= spec.idle_timeout and spec.name not in self._depths():
                self._store.evict([revision])
                if revision.is_retired:
                    log.info("loadbay: %s is unloaded after %g s idle", spec.name, spec.idle_timeout)

    def _specs(self) -> list[ModelSpec]:
        """Those of the serving models that it has to watch. Most of a thousand models need no look."""
        changes = self._store.changes
        if self._loaded[0] != changes:
            specs = (slot.spec for slot in self._store.values() if slot.spec and slot.is_serving)
            self._loaded = (
                changes,
                [one for one in specs if one.replica_range or one.idle_timeout or one.shadow],
            )
        return self._loaded[1]
