"""Runs one model on a batch of requests. A bad request fails alone."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch

from loadbay.answer import Answer, CutText, as_response_says, encode_parts, marked_truncated
from loadbay.api.job import Outcome
from loadbay.engine.runtime.bursts import burst
from loadbay.engine.runtime.interruption import Interrupted
from loadbay.engine.runtime.placement import pinned
from loadbay.engine.runtime.reclaim import reclaim
from loadbay.engine.runtime.torch_defaults import NeedsOwnProcess
from loadbay.failures import Failure, Kind, LoadError, diagnose, summary, traceback_text
from loadbay.failures.request_errors import InferenceFailure, RequestError
from loadbay.host.telemetry.tags import current_requests
from loadbay.model import BadRequest, Model, Request, Response, infer, safe_batches
from loadbay.models.backends.handler.errors import refusal_answer
from loadbay.models.backends.handler.rows import Row
from loadbay.models.tasks import Task
from loadbay.models.tasks.warmup import has_default_step

log = logging.getLogger("loadbay")

Deliver = Callable[[int, Outcome], None]
"""Takes a request's index and its outcome, as soon as that is known."""
SendPart = Callable[[int, Answer], bool]
"""Takes a request's index and a part of its answer. False once its client has gone."""

_FAILED = object()
_STEPS = ("preprocess", "inference", "postprocess")


class Runnable(Protocol):
    @property
    def model(self) -> Model: ...
    @property
    def task(self) -> Task: ...


def run_batch(loaded: Runnable, requests: Sequence[Request], deliver: Deliver, send_part: SendPart) -> None:
    with torch.inference_mode(), pinned(loaded.task.device):
        batch = _Batch(loaded, requests, deliver, send_part)
        batch.run(list(range(len(requests))))
        batch.finish_streams()


def outcome_of(name: str, error: BaseException) -> BadRequest | RequestError:
    """What a request that raised this is told. It keeps no traceback, and so no tensor."""
    if isinstance(error, BadRequest | RequestError):
        error.__context__ = error.__cause__ = None
        return error.with_traceback(None)
    failures = _shortages(error) or (error.failures if isinstance(error, LoadError) else ())
    named = [replace(failure, model=name, stage="inference") for failure in failures]
    return InferenceFailure(f"{name}: {' '.join(one.message for one in named) or summary(error)}", named)


class _Batch:
    def __init__(
        self, loaded: Runnable, requests: Sequence[Request], deliver: Deliver, send_part: SendPart
    ) -> None:
        self._loaded, self._model, self._requests, self._deliver = loaded, loaded.model, requests, deliver
        self._copies: dict[int, Any] = {}
        """Copies of what a class's own `preprocess` has made, so that it runs once for each request."""
        self._to_run_alone: list[int] = []
        self._to_run_with_more_room: list[int] = []
        self._send_part = send_part
        self._tags = current_requests.get()
        """One for each request, or none in a model's own process."""
        self._streams: dict[int, Iterator[Answer]] = {}
        self._begun: set[int] = set()
        """The requests that have been sent a part, and so cannot be run again."""
        for index, request in enumerate(requests):
            if isinstance(request, Row):
                request.send_part = partial(self._send, index)

    def run(self, indices: list[int], may_retry: bool = True) -> None:
        """A batch that runs out of memory is halved, and a lone request gets one more try."""
        if not self._joined(indices):
            self._together(indices, may_retry)
        alone, self._to_run_alone = self._to_run_alone, []
        short, self._to_run_with_more_room = self._to_run_with_more_room, []
        if short:
            log.warning(
                "loadbay: %s ran out of memory on a batch of %d", self._loaded.task.spec.name, len(indices)
            )
            reclaim()
        halves = [short[: len(short) // 2], short[len(short) // 2 :]]
        for part in filter(None, [*([index] for index in alone), *halves]):
            self.run(part, may_retry=len(indices) > 1)

    def finish_streams(self) -> None:
        """The streams take turns, a part at a time."""
        while streams := self._streams:
            for index, parts in list(streams.items()):
                part = self._step([index], partial(next, parts, None), may_retry=False)
                if part is None or part is _FAILED or not self._send(index, part):
                    del streams[index]
                if part is None:
                    self._deliver(index, Answer(b"", "text/plain; charset=utf-8"))

    def _send(self, index: int, part: Answer) -> bool:
        self._begun.add(index)
        return self._send_part(index, part)

    def _joined(self, indices: list[int]) -> bool:
        """Run the requests as one input, and convert the output once. False if they cannot be joined."""
        task, model = self._loaded.task, self._model
        if (
            len(indices) < 2
            or model.module is None
            or not all(has_default_step(model, step) for step in _STEPS)
        ):
            return False
        joined = self._step(indices, partial(task.join, [self._requests[index] for index in indices]))
        if joined is None:
            return False
        if joined is not _FAILED:
            answers = self._step(indices, partial(task.answer_joined, model.module, joined))
            if answers is None:
                self._to_run_alone += indices
            elif answers is not _FAILED:
                with burst:
                    for index, answer in zip(indices, answers, strict=True):
                        self._deliver(index, answer)
        return True

    def _together(self, indices: list[int], may_retry: bool) -> None:
        """No tensor outlives this call, so that a further try has all the room there is."""
        made = {index: self._step([index], partial(self._input, index), may_retry) for index in indices}
        inputs = {index: value for index, value in made.items() if value is not _FAILED}
        for group in safe_batches(self._model, list(inputs)):
            if len(group) > 1 and not has_default_step(self._model, "preprocess"):
                with suppress(Exception):  # What cannot be copied is made again.
                    self._copies |= deepcopy({index: inputs[index] for index in group})
            outputs = self._step(
                group, partial(infer, self._model, [inputs[index] for index in group]), may_retry
            )
            for index, output in () if outputs is _FAILED else zip(group, outputs, strict=True):
                answer = self._step([index], partial(self._answer, index, output), may_retry)
                if isinstance(answer, Answer):
                    self._deliver(index, answer)
                elif answer is not _FAILED:
                    self._streams[index] = answer

    def _input(self, index: int) -> Any:
        """A failed `inference` may have changed its inputs in place, so they are not used again."""
        if index in self._copies:
            return self._copies.pop(index)
        return self._model.preprocess(self._requests[index])

    def _answer(self, index: int, output: Any) -> Answer | Iterator[Answer]:
        result = self._model.postprocess(output)
        response = result if isinstance(result, Response) else None
        body = response.body if response else result
        if isinstance(body, Iterator):
            return encode_parts(body, response or Response(body))
        answer = self._loaded.task.answer(body, self._requests[index])
        if isinstance(output, CutText):
            answer = marked_truncated(answer)
        return as_response_says(answer, response) if response else answer

    def _step(self, indices: list[int], step: Callable[[], Any], may_retry: bool = True) -> Any:
        """Gives the step's result, or `_FAILED` once its requests are answered or noted for another run."""
        if len(indices) < len(self._tags) == len(self._requests):
            outer = current_requests.set([self._tags[index] for index in indices])
            try:
                return self._attempt(indices, step, may_retry)
            finally:
                current_requests.reset(outer)
        return self._attempt(indices, step, may_retry)

    def _attempt(self, indices: list[int], step: Callable[[], Any], may_retry: bool) -> Any:
        try:
            return step()
        except (Interrupted, NeedsOwnProcess):
            raise
        except BaseException as error:  # SystemExit and KeyboardInterrupt too
            may_run_again = self._loaded.task.may_run_again
            again = [index for index in indices if may_run_again and index not in self._begun]
            if not _is_expected(error) and (may_retry or len(indices) > 1) and _shortages(error):
                self._to_run_with_more_room += again
            elif len(indices) > 1:
                self._to_run_alone += again
            else:
                again = []
            for index in set(indices).difference(again):
                self._fail(index, error)
        return _FAILED

    def _fail(self, index: int, error: BaseException) -> None:
        name = self._loaded.task.spec.name
        if not _is_expected(error):
            log.error("loadbay: %s failed on a request%s", name, traceback_text(error))
        self._deliver(index, refusal_answer(error) or outcome_of(name, error))


def _is_expected(error: BaseException) -> bool:
    return isinstance(error, BadRequest | RequestError) or refusal_answer(error) is not None


def _shortages(error: BaseException) -> list[Failure]:
    return [failure for failure in diagnose(error) if failure.kind in (Kind.DEVICE_MEMORY, Kind.HOST_MEMORY)]
