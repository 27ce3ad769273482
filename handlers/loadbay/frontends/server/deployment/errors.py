"""The errors of a deployment's APIs, with TorchServe's statuses, types and messages."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import orjson

from loadbay.answer import Answer, error_answer
from loadbay.frontends.server.http import Refusal


class ApiError(Refusal):
    def __init__(
        self, status: int, type_: str, message: str, failures: Sequence[Mapping[str, Any]] = ()
    ) -> None:
        """`failures` are in their JSON form."""
        self.status, self.type, self.message, self.failures = status, type_, message, failures
        body = orjson.loads(error_answer(status, type_, message).body)
        super().__init__(indented({**body, "failures": failures} if failures else body, status))

    def __str__(self) -> str:
        return " ".join([self.message, *(failure["message"] for failure in self.failures)])


def indented(data: Any, status: int = 200) -> Answer:
    """As TorchServe lays its JSON out, since scripts search it for `"status": "Healthy"`."""
    return Answer(orjson.dumps(data, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE), status=status)


def error_in(answer: Answer) -> ApiError | None:
    """The server's own error, if the answer is one. A status that a handler set for its answer is not."""
    if answer.is_error:
        with suppress(ValueError, LookupError, TypeError):
            data = orjson.loads(answer.body)
            if data["code"] == answer.status:
                return ApiError(answer.status, str(data["type"]), str(data["message"]))
    return None


def bad_request(message: str) -> ApiError:
    return ApiError(400, "BadRequestException", message)


def no_model(name: str) -> ApiError:
    return ApiError(404, "ModelNotFoundException", f"Model not found: {name}")


def no_version(name: str, version: str | None) -> ApiError:
    message = f"Model version: {version} does not exist for model: {name}"
    return ApiError(404, "ModelVersionNotFoundException", message)


def no_resource() -> ApiError:
    message = "Requested resource is not found, please refer to API document."
    return ApiError(404, "ResourceNotFoundException", message)


def not_allowed() -> ApiError:
    message = "Requested method is not allowed, please refer to API document."
    return ApiError(405, "MethodNotAllowedException", message)
