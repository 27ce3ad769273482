"""The calls that the engine has in hand, from their routing to what is learnt from their answers."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from loadbay.answer import Answer
from loadbay.api.call import REQUEST_ID, Call, Done, OnEvent
from loadbay.api.job import Job
from loadbay.api.pending import Routed
from loadbay.api.responses import inference_failure, within_limit
from loadbay.api.router import Router
from loadbay.api.traffic import NO_MODEL, Traffic
from loadbay.engine.exchange import Exchange, done_at_once
from loadbay.engine.lifecycle.store import ModelStore
from loadbay.engine.options import EngineOptions
from loadbay.engine.releases.last_error import last_error
from loadbay.engine.releases.results import STICKY_KEY, Draw, Results
from loadbay.engine.releases.shadows import Shadows
from loadbay.engine.scheduling.dispatcher import Dispatcher
from loadbay.failures import summary, traceback_text
from loadbay.failures.request_errors import ClientLeft, ModelBusy, RequestError
from loadbay.host.telemetry.tags import RequestTag, about

log = logging.getLogger("loadbay")

_LONG_WAIT_SECONDS = 0.1


class Calls:
    def __init__(
        self,
        router: Router,
        dispatcher: Dispatcher,
        store: ModelStore,
        results: Results,
        traffic: Traffic,
        options: EngineOptions,
    ) -> None:
        self._router, self._dispatcher, self._store = router, dispatcher, store
        self._results, self._traffic, self._options = results, traffic, options
        self._shadow_options = replace(options, on_run=lambda _: None)  # The frontend knows of no copies.
        self._shadows = Shadows(store, self._send_copy, lambda name: name in self._waiting)
        self._exchanges: dict[str, Exchange] = {}
        self._waiting: Counter[str] = Counter()
        self._idle = threading.Event()

    def accept(self, call: Call, on_event: OnEvent) -> str | None:
        arrived = time.monotonic()
        (model, routed), draw = self._route(call)
        jobs = () if isinstance(routed, Answer) else routed.jobs
        on_done = partial(self._end, call, draw, jobs, arrived, on_event)
        if isinstance(routed, Answer):
            on_done(done_at_once(call, model, within_limit(routed, self._options.max_response_bytes)))
        else:
            self._exchanges[call.id] = Exchange(call, model, routed, self._options, on_event, on_done)
        return model

    def run(self, call_ids: Iterable[str]) -> None:
        exchanges = list(filter(None, map(self._exchanges.get, call_ids)))
        for exchange in exchanges:
            exchange.is_started = True
        self._dispatcher.submit([job for exchange in exchanges for job in exchange.jobs])

    def acknowledge(self, call_id: str, size: int) -> None:
        if exchange := self._exchanges.get(call_id):
            exchange.acknowledge(size)

    def cancel(self, call_id: str, error: RequestError | None) -> None:
        exchange = self._exchanges.get(call_id)
        if not exchange:
            return
        error = error or ClientLeft("The client has left.")
        for job in exchange.jobs:
            if exchange.is_started:
                self._dispatcher.cancel(job, error)
            else:
                job.outcome = error
        exchange.job_has_ended()

    def count_waiting(self) -> Counter[str]:
        """For each loaded model, the jobs that have waited long for a replica. Shadows give way to them."""
        now, waiting = time.monotonic(), Counter[str]()
        for exchange in list(self._exchanges.values()):
            for job in exchange.jobs if exchange.is_started else ():
                slot = self._store[job.model]
                if slot.revision and job.outcome is None and not job.answered_by:
                    filling = (slot.facts.get("max_batch_delay") or 0) / 1000
                    if now - job.arrived > _LONG_WAIT_SECONDS + filling:
                        waiting[job.model] += 1
        self._waiting = waiting
        return waiting

    def model_changed(self, name: str) -> None:
        self._results.model_changed(name)
        self._shadows.model_changed(name)

    def report(self) -> None:
        self._results.report()
        self._shadows.report()

    def drain(self, seconds: float) -> None:
        """Wait for the clients' calls. No one waits for a shadow."""
        self._shadows.close()
        self._idle.clear()
        if self._exchanges:
            self._idle.wait(seconds)

    def _route(self, call: Call, shadow: str | None = None) -> tuple[Routed, Draw | None]:
        """With `shadow`, that model takes the place of the one that the call names."""
        draw = None

        def resolve(name: str) -> str:
            nonlocal draw
            draw = self._results.draw(shadow or name, call.request.headers.get(STICKY_KEY, "").strip())
            return draw.model

        try:
            return self._router.route(call, resolve), draw
        except Exception as error:
            with about(None, [RequestTag(call.request_id)]):
                log.error("loadbay: a request could not be routed%s", traceback_text(error))
            return (NO_MODEL, inference_failure(f"The request could not be routed: {summary(error)}")), None

    def _end(
        self,
        call: Call,
        draw: Draw | None,
        jobs: Sequence[Job],
        arrived: float,
        on_event: OnEvent,
        done: Done,
    ) -> None:
        if jobs and jobs[0].version:  # The URL has chosen its model, and not the draw.
            draw = None
        self._count(call, draw, jobs, arrived, done)
        exchange = self._exchanges.pop(done.id, None)
        on_event(done)
        if not self._exchanges and not self._idle.is_set():
            self._idle.set()
        if draw and exchange and not done.answer.is_error:
            was_streamed = exchange.is_streamed and jobs[0].has_parts
            self._shadows.follow(call, draw, None if was_streamed else done.answer)

    def _count(self, call: Call, draw: Draw | None, jobs: Sequence[Job], arrived: float, done: Done) -> None:
        if done.model is None:
            return
        answer = done.answer
        self._traffic.count(done.model, answer.status, time.monotonic() - arrived)
        if not jobs:
            return
        draw = draw or Draw(done.model)
        if not answer.is_error:
            self._results.count(draw, None)
        # TorchServe's word for a full queue is 503.
        elif answer.status >= 500 and not any(isinstance(job.outcome, ModelBusy) for job in jobs):
            self._results.count(draw, last_error(answer, jobs, call.request_id))

    def _send_copy(self, call: Call, shadow: str, on_event: OnEvent) -> bool:
        """The copy keeps the request's id, by which its log lines are found."""
        headers = {name: value for name, value in call.headers.items() if name.lower() != REQUEST_ID.lower()}
        headers[REQUEST_ID] = call.request_id
        copy = replace(call, id=f"{call.id}-shadow", headers=headers, may_stream=False, wants_tokens=False)
        arrived = time.monotonic()
        (model, routed), draw = self._route(copy, shadow)
        if not draw:
            return False
        if isinstance(routed, Answer):
            on_event(Done(copy.id, routed, model))
            return True
        jobs = routed.jobs

        def on_done(done: Done) -> None:
            self._count(copy, draw, jobs, arrived, done)
            on_event(done)

        Exchange(copy, model, routed, self._shadow_options, on_event, on_done)  # Its jobs hold it.
        self._dispatcher.submit(jobs)
        return True
