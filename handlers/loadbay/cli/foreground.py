"""Follows a server that was started in the foreground, from its first model to Ctrl-C."""

import io
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from loadbay.api.report import is_loading
from loadbay.checks.explain import explain_log
from loadbay.cli.display import err, show_changes
from loadbay.cli.programs import NoAnswer, ToolError
from loadbay.cli.reports import fetch_report
from loadbay.cli.server import Server

_POLL_SECONDS = 0.2
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# TorchServe keeps running after either of these, and reports them only in its log.
_REFUSED = "Failed to load model: "
_RESTARTING = "Retry worker: "


def follow_loading(server: Server, *, restarts: int = 0) -> dict[str, Any]:
    """Print each model's changes of state, and return the report once nothing is loading."""
    shown: dict[str, str] = {}
    with err.status("Loading"):
        while True:
            server.raise_if_stopped()
            log = server.log()
            if _REFUSED in log or log.count(_RESTARTING) > restarts:
                raise ToolError(
                    f"{_causes(log)}TorchServe could not load {server.name}. See {server.log_file}"
                )
            with suppress(NoAnswer):
                report = fetch_report(server.base, timeout=2)
                show_changes(report, shown)
                if not is_loading(report):
                    return report
            time.sleep(_POLL_SECONDS)


def _causes(log: str) -> str:
    return "".join(f"{failure}\n" for failure in explain_log(io.StringIO(log)))


def serve_forever(server: Server) -> None:
    server.process.wait()
    server.raise_if_stopped()


@contextmanager
def until_interrupted() -> Iterator[None]:
    """Leave the block quietly on Ctrl-C, SIGTERM or a closed terminal, so that its servers are stopped."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        for each in before:  # A second signal must not cut the clean-up short.
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt

    # What `nohup` ignores stays ignored.
    handled = [each for each in _STOP_SIGNALS if signal.getsignal(each) != signal.SIG_IGN]
    before = {each: signal.signal(each, interrupt) for each in handled}
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
