"""Follows the config and its repository: adds, replaces and removes models while the others serve."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from loadbay.checks import Findings, check_model
from loadbay.checks.findings import check_entries
from loadbay.checks.followed_config import FollowedConfig
from loadbay.config import Config, ModelSpec
from loadbay.engine.lifecycle.entries import Entries
from loadbay.engine.lifecycle.manager import ModelManager
from loadbay.engine.lifecycle.splits import can_take_over, member_failures, state_of
from loadbay.engine.lifecycle.store import ModelStore
from loadbay.failures import Failure, Kind, by_model, errors, listed
from loadbay.files.watching.config_file import ConfigFile
from loadbay.files.watching.polling import Poller
from loadbay.host.telemetry.failure_log import log_failures

log = logging.getLogger("loadbay")


class Edits:
    def __init__(
        self,
        findings: Findings,
        manager: ModelManager,
        store: ModelStore,
        entries: Entries,
        poller: Poller,
        busy: Callable[[], Collection[str]],
        on_removed: Callable[[str], None],
        on_failures: Callable[[list[Failure]], None],
    ) -> None:
        """`busy` gives the models that have requests. `on_failures` is told the config's own failures."""
        self._followed: FollowedConfig = findings.followed
        self._manager, self._store, self._entries, self._poller = manager, store, entries, poller
        self._busy, self._on_removed, self._on_failures = busy, on_removed, on_failures
        self._frontend, self._written = findings.frontend, _as_written(findings.config)
        self._failures = findings.editable
        self._new_splits: dict[str, ModelSpec] = {}
        """Edited splits that wait for their members to load. Their old entries answer meanwhile."""
        self._removed: set[str] = set()
        """No longer in the config, but not yet closed."""
        self._remembered_at: int | None = None
        self._lock = threading.Lock()

    def start(self) -> None:
        """Each file has a thread, since a remote one may not answer."""
        for file in self._followed.files:
            self._poller.every(file.poll_seconds, "config", partial(self._look_at, file))

    def close(self) -> None:
        """Call it once the poller has stopped."""
        with self._lock:
            self._remember()

    def apply_now(self) -> None:
        """Read the archive's own config, without waiting to see that it has stopped changing."""
        self._followed.files[0].read()
        self._follow(has_changed=True)  # The poller may have read it, and not have applied it yet.

    def _look_at(self, file: ConfigFile) -> None:
        self._follow(has_changed=file.poll())

    def _follow(self, *, has_changed: bool) -> None:
        with self._lock:
            if self._poller.stopped.is_set():
                return
            self._close_drained()
            if has_changed:
                self._followed.update()
                self._apply(self._followed.config)
            self._start_splits()
            self._stop_routing_to_removed()
            self._remember()

    def _apply(self, config: Config) -> None:
        before, self._written = self._written, _as_written(config)
        changed = {
            name: spec for name, spec in config.models.items() if self._written[name] != before.get(name)
        }
        gone = before.keys() - self._written.keys()
        self._removed = (self._removed | gone) - self._written.keys()
        for name, moved in config.specs.items():
            wanted = self._entries.wanted.get(name)
            if wanted and name not in changed and wanted.entry == moved.entry:
                wanted.follow_lines(moved)
        if changed or gone:
            log.info("loadbay: the config has changed for %s", listed([*changed, *sorted(gone)]))
        found = by_model([*config.failures, *check_entries(replace(config, models=changed), self._frontend)])
        slots = {}
        for name, spec in changed.items():
            old = self._store.get(name)
            if name in self._store and old and old.spec and old.can_answer:
                self._entries.good[name] = old.spec.source
            is_valid = not errors(found[name])
            is_checked_now = spec and is_valid and spec.load == "lazy"  # Any other is checked as it loads.
            failures = [*found[name], *(check_model(spec) if spec and is_checked_now else ())]
            slots[name] = self._entries.take(name, spec, failures, is_valid=is_valid)
            self._new_splits.pop(name, None)
            if (wanted := self._entries.wanted.get(name)) and wanted.split:
                self._new_splits[name] = wanted
        self._store.put(slots)
        self._manager.follow(slots)
        failures = self._followed.failures()
        if failures != self._failures:
            log_failures([one for one in failures if one not in self._failures])
            self._on_failures(failures)
            self._failures = failures

    def _start_splits(self) -> None:
        for name, spec in list(self._new_splits.items()):
            split, slot = spec.split or {}, self._store[name]
            is_due = can_take_over(split, self._store) or not slot.can_answer
            if is_due and self._manager.activate_split(spec):
                del self._new_splits[name]
            elif state_of(split, self._store) == "failed" and not slot.failures:
                self._store.fail(name, member_failures(spec))

    def _stop_routing_to_removed(self) -> None:
        """A model stays while a split or a pipeline that still serves has need of it."""
        routed = [name for name in self._removed if name in self._store]
        if not routed:
            return
        users = defaultdict(list)
        for user, slot in self._store.items():
            if slot.spec and slot.state != "failed":
                for name in slot.spec.needs:
                    users[name].append(user)
        for name in routed:
            if not users[name]:
                self._store.unlist(name)
            elif not self._removed.issuperset(users[name]):
                message = f"It is no longer in the config, but stays while {listed(users[name])} needs it."
                warning = Failure(Kind.CONFIG_INVALID, message, severity="warning", model=name)
                self._store.annotate(name, warnings=(warning,))

    def _close_drained(self) -> None:
        if unlisted := [name for name in self._removed if name not in self._store]:
            for name in set(unlisted).difference(self._busy()):
                self._removed.remove(name)
                self._new_splits.pop(name, None)
                self._manager.forget(name)
                self._on_removed(name)

    def _remember(self) -> None:
        changes = self._store.changes
        if self._followed.has_memory and self._remembered_at != changes:
            self._remembered_at, good = changes, self._entries.good
            working = {
                name: slot.spec if slot.can_answer else good.get(name) for name, slot in self._store.items()
            }
            self._followed.remember({name: spec.source for name, spec in working.items() if spec})


def _as_written(config: Config) -> dict[str, Any]:
    """For each model, a value that changes when its entry does, or what is wrong with that."""
    failures = by_model(config.failures)
    return {
        name: (spec and (spec.entry, spec.document.name), failures[name])
        for name, spec in config.models.items()
    }
