"""Watches for what stops the frontend's rounds under `continuousBatching`."""

import threading
import time

from loadbay.api.call import Call
from loadbay.engine.engine import Engine
from loadbay.failures import Failure, Kind
from loadbay.frontends.torchserve.mode_checks import siblings_warning
from loadbay.host.telemetry.failure_log import log_failures

_LOOK_SECONDS = 0.2
_SIBLING_SECONDS = 0.5  # for the others to notice this one, before it takes any request
_STALL = Failure(
    Kind.CONFIG_INVALID,
    "TorchServe's frontend repeats a `?customized=true` call, and passes on no other request.",
    stage="inference",
    hint="Restart TorchServe, or register the archive again. Under `continuousBatching`, ask BASE/_status.",
    details={"stalled": True},
)


class RoundWatch:
    def __init__(self, engine: Engine) -> None:
        self._config, self._status = engine.config, engine.status
        self.is_continuous: bool = engine.config.document.top_level("continuousBatching", False)
        self._has_siblings = self._has_stalled = False
        self._last_report_for: str | None = None

    @property
    def may_hold(self) -> bool:
        """An idle sibling blocks the frontend's next round, so no request may be held while there is one."""
        return self.is_continuous and not self._has_siblings

    def start(self) -> None:
        if not self.is_continuous:
            return
        self._look_for_siblings()
        threading.Thread(target=self._keep_looking, name="loadbay-siblings", daemon=True).start()
        if self._has_siblings:
            time.sleep(_SIBLING_SECONDS)

    def is_repeat(self, call: Call) -> bool:
        """The frontend never takes a `?customized=true` call off its queue. Only the state files can tell."""
        if not self.is_continuous or call.route != "_status":
            return False
        is_repeat, self._last_report_for = call.id == self._last_report_for, call.id
        if is_repeat and not self._has_stalled:
            self._has_stalled = True
            log_failures([_STALL])
            self._status.show("stall", [_STALL])
        return is_repeat

    def _keep_looking(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            self._look_for_siblings()

    def _look_for_siblings(self) -> None:
        found = self._status.files.has_siblings()
        has_siblings = self._config.deployment.workers.count > 1 if found is None else found
        if has_siblings != self._has_siblings:
            self._has_siblings = has_siblings
            self._status.show("siblings", [siblings_warning(self._config)] if has_siblings else [])
