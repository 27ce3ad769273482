"""An engine behind a socket to the frontend."""

import logging
import mmap
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from loadbay.api.archive_versions import is_handler
from loadbay.api.call import Call, Done, Part
from loadbay.checks import Findings
from loadbay.checks.config_entries import read_config
from loadbay.config import CONFIG_NAME, Config
from loadbay.engine.engine import Engine, NotServing
from loadbay.engine.follower import start_following
from loadbay.engine.options import EngineOptions
from loadbay.engine.runtime.bursts import burst
from loadbay.engine.runtime.placement import assigned_device
from loadbay.frontends.server import messages
from loadbay.frontends.server.checks import OwnServer
from loadbay.frontends.server.custom_metrics import MetricLines
from loadbay.frontends.server.messages import Listed, Listing, Start, frame, take_frames
from loadbay.frontends.torchserve.deployment import derive_timeouts
from loadbay.host.processes.launcher import Launch
from loadbay.models.backends.handler.server import ServerSettings
from loadbay.models.ranks.rank_group import RankGroup

_LISTING_SECONDS = 0.2
_OPENING_SECONDS = 5
# A writable socket has room for twice this, so a model's thread never waits for the frontend.
_DIRECT_BYTES, _BYTES_AROUND_A_BODY = 32 << 10, 512
_READ_BYTES, _LONG_READ_SECONDS = 1 << 20, 0.005
_DRAIN_SECONDS, _CLOSE_SECONDS = 5, 2

_listed = lru_cache(1024)(Listed)
"""Equal entries are one object, which a listing of thousands then pickles once."""


class Worker:
    def __init__(
        self, start: Start, findings: Findings, connection: socket.socket, running: int, launch: Launch
    ) -> None:
        self._start, self._connection = start, connection
        self._running = memoryview(mmap.mmap(running, messages.RUNNING_BYTES)).cast("d")
        self._slots: dict[str, int] = {}
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        self._answers: list[Done] = []
        """Those that need not keep their place in the outbox."""
        self._writable = select.poll()
        self._writable.register(connection, select.POLLOUT)
        self._is_retiring = False
        self._streams: set[str] = set()
        self._writing = threading.Lock()
        self._listed: object = None
        self._metric_lines = MetricLines(start.served.metric_rules)
        for handler in logging.getLogger().handlers:
            handler.addFilter(self._metric_lines)
        served = start.served
        ServerSettings.current = ServerSettings(served.properties, served.metrics_config, served.envelope)
        options = _options(start, findings.config, connection, launch, self._retire, self._mark_running)
        self._engine = Engine(findings, options)

    def serve(self) -> NoReturn:
        engine = self._engine
        engine.status.keep_up()
        # Requests that have outlived one worker wait for the next one's models as they would for lazy ones.
        patience = engine.options.timeouts.load
        engine.hold_requests_for_loads(
            patience if self._start.is_restart else min(patience, _OPENING_SECONDS)
        )
        try:
            engine.start()
        except NotServing as error:
            self._connection.sendall(frame([messages.Refused(error.reason, error.failures)]))
            os._exit(1)
        threading.Thread(target=self._write, name="loadbay-answers", daemon=True).start()
        chunk, received = memoryview(bytearray(_READ_BYTES)), bytearray()
        # All that has arrived is taken at once, so that a call whose `Cancel` is right behind it never runs.
        while size := self._receive(chunk):
            received += chunk[:size]
            if arrived := take_frames(received):
                self._take(arrived)
        self._exit(0, drain_seconds=0)

    def _receive(self, chunk: memoryview) -> int:
        began = time.monotonic()
        try:
            size = self._connection.recv_into(chunk)
            # A model may have held the GIL since those bytes came, and more may have come meanwhile.
            if 0 < size < len(chunk) and time.monotonic() - began > _LONG_READ_SECONDS:
                with suppress(BlockingIOError):
                    size += self._connection.recv_into(chunk[size:], 0, socket.MSG_DONTWAIT)
            return size
        except OSError:
            return 0

    def _take(self, received: list[Any]) -> None:
        calls: list[Call] = []
        cancelled = []
        for message in received:
            match message:
                case messages.Run(slot, call):
                    self._slots[call.id] = slot
                    calls.append(call)
                case messages.Cancel(call_id):
                    cancelled.append(call_id)
                case messages.Acknowledge(call_id, size):
                    self._engine.acknowledge(call_id, size)
                case messages.ApplyEdits(number):
                    threading.Thread(target=self._apply_edits, args=[number], daemon=True).start()
        for call in calls:
            self._engine.accept(call, self._on_event)
        for call_id in cancelled:
            self._engine.cancel(call_id)
        self._engine.run([call.id for call in calls])

    def _apply_edits(self, number: int) -> None:
        try:
            self._engine.apply_edits()
        finally:
            self._outbox.put(messages.Applied(number))

    def _mark_running(self, call_id: str) -> None:
        if (slot := self._slots.get(call_id)) is not None:
            self._running[slot] = time.monotonic()

    def _on_event(self, event: Part | Done) -> None:
        if isinstance(event, Part):
            self._streams.add(event.id)
            self._outbox.put(event)
            return
        self._slots.pop(event.id, None)
        if event.id in self._streams or self._is_retiring:
            self._streams.discard(event.id)
            self._outbox.put(event)
            return
        self._answers.append(event)
        burst.at_end(self._send_answers)

    def _send_answers(self) -> None:
        """From this thread if that cannot block, since waking the writing thread costs as much as a batch."""
        if not self._writing.locked():
            with self._writing, suppress(OSError):
                size = sum(len(one.answer.body) + _BYTES_AROUND_A_BODY for one in self._answers)
                if size <= _DIRECT_BYTES and self._writable.poll(0):
                    self._send([])
                    return
        self._outbox.put(None)

    def _send(self, ready: list[Any]) -> None:
        """The caller holds `_writing`. A timeout may interrupt it, so an answer stays until it has gone."""
        answers = self._answers[:]
        if whole := [one for one in ready if one is not None] + answers:
            self._connection.sendall(frame(whole))
        del self._answers[: len(answers)]

    def _write(self) -> None:
        """Whatever is ready goes in one frame."""
        list_at = 0.0
        with suppress(OSError):  # The frontend has gone, and the main thread is about to notice.
            while True:
                ready: list[Any] = []
                if time.monotonic() >= list_at:
                    ready += [*self._new_listing(), *self._metric_lines.take()]
                    list_at = time.monotonic() + _LISTING_SECONDS
                if not ready:
                    with suppress(Empty):
                        ready.append(self._outbox.get(timeout=_LISTING_SECONDS))
                while not self._outbox.empty():
                    ready.append(self._outbox.get())
                if any(isinstance(one, messages.Applied) for one in ready):
                    self._listed = None
                    ready += self._new_listing()
                with self._writing:
                    self._send(ready)

    def _new_listing(self) -> list[Listing]:
        engine, before = self._engine, self._listed
        self._listed = (engine.status.changes, engine.settings.default)
        if self._listed == before:
            return []
        models = {
            name: _listed(
                slot.state,
                slot.spec.max_queue if slot.spec else None,
                is_handler(slot),
                slot.revision.replicas.wanted if slot.revision else 0,
            )
            for name, slot in engine.models.items()
        }
        return [Listing(models, engine.settings.default, engine.settings.ui)]

    def _retire(self) -> None:
        self._is_retiring = True  # The frontend must know of it before a client can try again.
        self._outbox.put(messages.Retiring())
        threading.Thread(target=self._exit, args=[1, _DRAIN_SECONDS], name="loadbay-exit").start()

    def _exit(self, status: int, drain_seconds: float) -> NoReturn:
        """A load that hangs must not keep the process."""
        closing = threading.Thread(target=self._engine.close, args=[drain_seconds], daemon=True)
        closing.start()
        closing.join(drain_seconds + _CLOSE_SECONDS)
        self._engine.abandon()
        os._exit(status)


def follow(start: Start, connection: socket.socket, launch: Launch) -> None:
    """What a rank other than 0 does, until the frontend closes its socket."""
    name = start.served.config_name or CONFIG_NAME
    config = read_config(start.served.folder, name, lambda _: {}, OwnServer().deployment)
    start_following(config, _options(start, config, connection, launch))
    connection.recv(1)


def _options(
    start: Start,
    config: Config,
    connection: socket.socket,
    launch: Launch,
    on_fatal: Callable[[], None] = lambda: None,
    on_run: Callable[[str], None] = lambda _: None,
) -> EngineOptions:
    served = start.served
    return EngineOptions(
        name=served.name,
        version=served.version,
        device=assigned_device(start.gpu),
        ranks=RankGroup(start.group, start.rank, start.ranks) if start.ranks > 1 else RankGroup(),
        workers=start.workers,
        server=start.server,
        batch_size=config.deployment.batch_size,
        timeouts=derive_timeouts({}, config.document, served.name, served.version),
        max_response_bytes=start.max_response_bytes,
        envelope=served.envelope,
        stock_errors=served.stock_errors,
        expects_handlers=served.stock_errors,
        is_restart=start.is_restart,
        owns_process=True,
        connection=connection.fileno(),
        launch=launch,
        on_fatal=on_fatal,
        on_run=on_run,
    )
