"""An archive's workers and the calls that they hold. It bounds each model's queue, and outlives a worker."""

import asyncio
import re
import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import IO, Any

from loadbay.api.call import Call, Done, Part
from loadbay.api.openai.errors import openai_error
from loadbay.api.pending import event
from loadbay.api.responses import error_response
from loadbay.api.scope import may_use
from loadbay.api.stock_errors import WORKER_DIED, is_full_queue, queue_is_full
from loadbay.api.traffic import NO_MODEL, Traffic
from loadbay.failures import Failure, Kind, human_bytes
from loadbay.failures.request_errors import (
    ClientLeft,
    InferenceTimeout,
    ModelBusy,
    ModelCrashed,
    RequestError,
)
from loadbay.frontends.server import messages
from loadbay.frontends.server.custom_metrics import CustomMetrics
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.messages import Checked, Listing, Served
from loadbay.frontends.server.supervisor import Supervisor
from loadbay.frontends.server.ticket import Ticket
from loadbay.frontends.server.worker_process import WorkerProcess

_SWEEP_SECONDS = 0.1
_STALL_SECONDS = 1
# A call that has seen this many workers die before it ran may be what kills them.
_MOST_SENDS = 8
_KEPT_SLOTS = 1024
_PREFERENCE = {"ready": 0, "loading": 1, "idle": 2, "failed": 3}
_MODEL_IN_JSON = re.compile(rb'"model"\s*:\s*"([\w.-]{1,200})"')


class Pool:
    def __init__(self, served: Served, limits: Limits, log_file: IO[bytes]) -> None:
        self.served, self._limits = served, limits
        self.supervisor = Supervisor(served, limits.response_bytes, log_file, self._on_message, self._on_end)
        self.checked: Checked | None = None
        self.refusal: messages.Refused | None = None
        self.custom_metrics = CustomMetrics()
        self.listing = Listing({}, None)
        """The last that any worker has sent."""
        self.traffic = Traffic()
        self.traffic.depths = lambda: +self._depths
        self._tickets: dict[str, Ticket] = {}
        self._depths, self._bytes = Counter[str](), Counter[str]()
        self._free_slots = deque(range(messages.SLOTS))
        """The longest free comes first, since a worker may yet mark the cancelled call that had one."""
        self._edits, self._workers_changed = 0, asyncio.Event()
        client_timeout = self.supervisor.document.top_level("clientTimeoutInMills", 0) / 1000
        self._patience = client_timeout if client_timeout > 0 else self.supervisor.deployment.response_timeout

    @property
    def ready_workers(self) -> list[WorkerProcess]:
        return [worker for worker in self.supervisor.workers.values() if worker.listing]

    async def start(self) -> None:
        self._sweeper = asyncio.create_task(self._sweep())
        await self.supervisor.resize(self.supervisor.deployment.workers.count)

    async def stop(self) -> None:
        """The calls that are left fail."""
        self._sweeper.cancel()
        for ticket in list(self._tickets.values()):
            self._fail(ticket, InferenceTimeout("The server has stopped."))
        await self.supervisor.resize(0)

    async def apply_edits(self) -> None:
        """Returns once each ready worker has read its config as it is now, and `listing` shows that.

        Loads and resizes have begun by then. A worker that is still starting reads it before its first call.
        """
        self._edits = number = self._edits + 1
        for worker in self.ready_workers:
            worker.send(messages.ApplyEdits(number))
        while any(worker.edits_applied < number for worker in self.ready_workers):
            self._workers_changed.clear()
            await self._workers_changed.wait()

    def submit(
        self,
        call: Call,
        *,
        max_waiting: int | None = None,
        client_timeout: float | None = None,
        asked_as: tuple[str, str | None] | None = None,
    ) -> Ticket:
        """`max_waiting` is TorchServe's `jobQueueSize`, and `client_timeout` the seconds that it may wait.

        `asked_as` is the name and version that the client gave, which TorchServe's 503 repeats.
        """
        model = self._queue_for(call)
        ticket = Ticket(call, model, self, client_timeout or self._patience)
        ticket.asked_as = asked_as
        if refusal := self._refusal(ticket, max_waiting):
            done = _failed(ticket, refusal)
            if self.served.stock_errors:
                done = Done(call.id, queue_is_full(*asked_as or (model,)), model)
            self._answer(ticket, done)
            return ticket
        self._tickets[call.id], ticket.slot = ticket, self._free_slots.popleft()
        self._depths[ticket.model] += 1
        self._bytes[ticket.model] += ticket.size
        self._send(ticket)
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        if ticket.call.id in self._tickets:
            self._fail(ticket, ClientLeft("The client has left."))

    def named_model(self, call: Call) -> str | None:
        """For the queues alone. The engine reads the whole request, and has the last word."""
        return next(self._named_models(call), None)

    def _named_models(self, call: Call) -> Iterator[str]:
        """The strongest first."""
        models = self.listing.models
        if (routed := call.route.partition("/")[0]) in models:
            yield routed
        yield from (name for name in call.names if name in models)
        in_json = _MODEL_IN_JSON.search(call.body)
        if in_json and in_json[1].decode() in models:
            yield in_json[1].decode()

    def _queue_for(self, call: Call) -> str:
        """Never that of a model which the call's key may not use, whatever its body says."""
        for name in self._named_models(call):
            if may_use(call, name):
                return name
        models = self.listing.models
        default = next(iter(models)) if len(models) == 1 else self.listing.default
        return default if default and may_use(call, default) else NO_MODEL

    def _refusal(self, ticket: Ticket, max_waiting: int | None) -> ModelBusy | None:
        name, limits = ticket.model, self._limits
        listed, depth = self.listing.models.get(name), self._depths[name]
        subject = name if listed else "The server"
        if listed and self.served.stock_errors:
            max_waiting = max_waiting or listed.max_queue
        if max_waiting:
            if depth >= max_waiting and self._waiting_for(name) >= max_waiting:
                return ModelBusy(f"{subject} already has {max_waiting} requests waiting.")
        elif listed and listed.max_queue:
            if depth >= listed.max_queue:
                return ModelBusy(f"{name} already has the {listed.max_queue} requests of its `max_queue`.")
        elif depth >= limits.queue_requests:
            return ModelBusy(
                f"{subject} already has {depth} requests. A model's `max_queue` sets this limit."
            )
        if depth and self._bytes[name] + ticket.size > limits.queue_bytes:
            return ModelBusy(f"{subject} already has requests of {human_bytes(self._bytes[name])}.")
        # The last slots are for models that have no request yet, so that the others cannot starve them.
        if len(self._free_slots) <= (_KEPT_SLOTS if depth else 0):
            return ModelBusy(f"The server already has {len(self._tickets)} requests.")
        return None

    def _waiting_for(self, name: str) -> int:
        """A call that a free replica is about to take does not count."""
        running = sum(ticket.has_run for ticket in self._tickets.values() if ticket.model == name)
        listed = self.listing.models.get(name)
        return self._depths[name] - max(running, listed.replicas if listed else 0)

    def _send(self, ticket: Ticket) -> None:
        """To the least busy worker that has its model. Without any worker, it waits."""

        def cost(worker: WorkerProcess) -> tuple[int, int]:
            listed = worker.listing.models.get(ticket.model) if worker.listing else None
            return _PREFERENCE[listed.state if listed else "failed"], worker.calls

        if not (workers := self.ready_workers):
            return
        ticket.worker = worker = workers[0] if len(workers) == 1 else min(workers, key=cost)
        self._note_load(worker, ticket.model)
        ticket.sends += 1
        worker.calls += 1
        worker.running[ticket.slot] = 0
        worker.send(messages.Run(ticket.slot, ticket.call))

    def _note_load(self, worker: WorkerProcess, model: str) -> None:
        """The worker says so a moment later, when a burst would have loaded the model in every worker."""
        listing = worker.listing
        if listing and model in listing.models and listing.models[model].state == "idle":
            loading = listing.models[model]._replace(state="loading")
            worker.listing = listing._replace(models={**listing.models, model: loading})

    def _send_waiting(self) -> None:
        for ticket in [ticket for ticket in self._tickets.values() if not ticket.worker]:
            self._send(ticket)

    def _on_message(self, worker: WorkerProcess, message: Any) -> None:
        if isinstance(message, Done):
            if ticket := self._tickets.get(message.id):
                if ticket.asked_as and is_full_queue(message.answer):  # Only the engine counts sequences.
                    message = message._replace(answer=queue_is_full(*ticket.asked_as))
                self._end(ticket, message)
        elif isinstance(message, Part):
            if ticket := self._tickets.get(message.id):
                ticket.put(message)
        elif isinstance(message, messages.Applied):
            worker.edits_applied = max(worker.edits_applied, message.number)
            self._workers_changed.set()
        elif isinstance(message, Listing) and not worker.listing and worker.edits_applied < self._edits:
            worker.send(messages.ApplyEdits(self._edits))
        elif isinstance(message, Listing):
            is_new, self.listing = not worker.listing, message
            worker.listing = message if worker.is_alive and not worker.is_retiring else None
            if is_new:
                self._send_waiting()
        elif isinstance(message, messages.Retiring):
            worker.listing, worker.is_retiring = None, True
        elif isinstance(message, Checked):
            self.checked = message
        elif isinstance(message, messages.Refused):
            self.refusal = message
        elif isinstance(message, CustomMetrics):
            self.custom_metrics.update(message)

    def _on_end(self, worker: WorkerProcess, how: str) -> None:
        self._workers_changed.set()
        for ticket in [ticket for ticket in self._tickets.values() if ticket.worker is worker]:
            listed = self.listing.models.get(ticket.model)
            if not ticket.has_run and ticket.sends < _MOST_SENDS:
                ticket.worker = None
            elif self.served.stock_errors and listed and listed.is_handler:
                self._end(ticket, Done(ticket.call.id, WORKER_DIED, ticket.model))
            else:
                self._fail(ticket, _crash(ticket.model, how))
        self._send_waiting()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self.traffic.keep_history(time.time())
            now = time.monotonic()
            for ticket in list(self._tickets.values()):
                if now - ticket.arrived > ticket.patience and not ticket.has_run:
                    self._fail(ticket, InferenceTimeout(f"It waited {ticket.patience:g} s, and did not run."))
                elif self._holds_others_up(ticket, now):
                    self._fail(ticket, ClientLeft("The client stopped reading while others waited."))

    def _holds_others_up(self, ticket: Ticket, now: float) -> bool:
        """A class that streams answers no one else, and would soon have to wait for this client."""
        is_far_behind = ticket.unsent_bytes > self._limits.response_bytes / 2
        return is_far_behind and now - ticket.read_at > _STALL_SECONDS and self._depths[ticket.model] > 1

    def _fail(self, ticket: Ticket, error: RequestError) -> None:
        if ticket.worker:
            ticket.worker.cancel(ticket.call.id)
        self._end(ticket, _failed(ticket, error))

    def _end(self, ticket: Ticket, done: Done) -> None:
        del self._tickets[ticket.call.id]
        self._depths[ticket.model] -= 1
        self._bytes[ticket.model] -= ticket.size
        self._free_slots.append(ticket.slot)
        if ticket.worker:
            if ticket.on_answered and ticket.has_run and not done.answer.is_error:
                ticket.on_answered(ticket.arrived, ticket.worker.running[ticket.slot])
            ticket.worker.calls -= 1
            ticket.worker = None
        self._answer(ticket, done)

    def _answer(self, ticket: Ticket, done: Done) -> None:
        if done.model is not None:
            self.traffic.count(done.model, done.answer.status, time.monotonic() - ticket.arrived)
        ticket.put(done)


def _failed(ticket: Ticket, error: RequestError) -> Done:
    answer = error_response(error)
    if not ticket.call.route.startswith("v1/"):
        return Done(ticket.call.id, answer, ticket.model)
    answer = openai_error(answer)
    return Done(ticket.call.id, answer, ticket.model, event(answer.body))


def _crash(model: str, how: str) -> ModelCrashed:
    failure = Failure(
        Kind.CRASHED,
        f"The worker {how} while it ran this request.",
        stage="inference",
        model=None if model == NO_MODEL else model,
        hint="Another model may be the cause. The next worker names it in the report, and isolates it.",
        retryable=True,
    )
    return ModelCrashed(failure.message, [failure])
