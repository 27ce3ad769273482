"""A server error as the report gives it."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timezone

import orjson

from loadbay.answer import Answer
from loadbay.api.job import Job
from loadbay.failures.request_errors import InferenceFailure, ModelCrashed
from loadbay.failures.wording import without_secrets

_MOST_CHARACTERS = 1000


def last_error(answer: Answer, jobs: Iterable[Job], request_id: str) -> dict[str, str]:
    type_, message = _read(answer)
    for job in jobs:  # In TorchServe's words, the answer is only "Prediction failed" or "Worker died."
        for kind in (InferenceFailure, ModelCrashed):
            if isinstance(job.outcome, kind):
                type_, message = kind.__name__, str(job.outcome)
    return {
        "type": type_[:100],
        "message": without_secrets(message[:_MOST_CHARACTERS].encode(errors="backslashreplace").decode()),
        "time": datetime.now(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "request_id": request_id,
    }


def _read(answer: Answer) -> tuple[str, str]:
    """A class may answer with a status and a body of its own."""
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        content = orjson.loads(answer.body)
        if "error" in content:  # OpenAI's shape, whose code is the type in snake case
            return content["error"]["code"].title().replace("_", ""), str(content["error"]["message"])
        return str(content["type"]), str(content["message"])
    return f"HTTP {answer.status}", answer.body[:_MOST_CHARACTERS].decode(errors="replace")
