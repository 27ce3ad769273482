"""Responses, and the errors in TorchServe's envelope."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import orjson

from loadbay.answer import Answer, error_answer
from loadbay.failures import did_you_mean, listed
from loadbay.failures.request_errors import (
    InferenceFailure,
    ModelBusy,
    ModelLoadFailure,
    ModelLoading,
    RequestError,
)
from loadbay.host.telemetry.failure_log import log_failures

RETRY_AFTER = {"Retry-After": "2"}


def json_response(data: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Answer:
    return Answer(orjson.dumps(data), status=status, headers=headers or {})


def bad_request(message: str) -> Answer:
    return error_answer(400, "BadRequest", message)


def not_found(name: str, names: Collection[str]) -> Answer:
    message = f"There is no model `{name[:200]}`.{did_you_mean(name, names)} The models are: {listed(names)}."
    return error_answer(404, "ModelNotFound", message)


def no_route(route: str, routes: Collection[str]) -> Answer:
    return error_answer(
        404, "ModelNotFound", f"There is no route `{route[:200]}`. The routes are: {listed(routes)}."
    )


def inference_failure(message: str) -> Answer:
    return error_answer(500, "InferenceFailure", message)


def within_limit(answer: Answer, max_bytes: float) -> Answer:
    if len(answer.body) <= max_bytes:
        return answer
    return inference_failure(
        f"The response is {len(answer.body)} bytes, over the server's limit of {max_bytes}. "
        "Raise its max_response_size, or ask for less."
    )


def error_response(error: Exception) -> Answer:
    """For a `BadRequest` or a `RequestError`."""
    if not isinstance(error, RequestError):
        return bad_request(str(error))
    failures = [failure.to_dict() for failure in error.failures]
    if isinstance(error, ModelLoading):
        return still_loading([str(error)])
    if isinstance(error, ModelLoadFailure):
        return load_failure(failures)
    if isinstance(error, InferenceFailure):
        log_failures(error.failures)
    type_ = next(base.__name__ for base in type(error).__mro__ if RequestError in base.__bases__)
    headers = {"Retry-After": "1"} if isinstance(error, ModelBusy) else None
    return error_answer(
        error.status, type_, str(error), headers, **({"failures": failures} if failures else {})
    )


def still_loading(names: Sequence[str]) -> Answer:
    return error_answer(503, "ModelLoading", f"Still loading: {listed(names)}.", RETRY_AFTER, failures=[])


def load_failure(failures: Sequence[Mapping[str, Any]]) -> Answer:
    """503 with the failures, given in their JSON form. At least one is an error."""
    faults = [failure for failure in failures if failure["severity"] == "error"]
    message = ": ".join(filter(None, [faults[0]["model"], faults[0]["message"]]))
    headers = RETRY_AFTER if all(fault["retryable"] for fault in faults) else {}
    return error_answer(503, "ModelLoadFailure", message, headers, failures=failures)
