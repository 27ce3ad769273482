"""The `handler` task: an existing handler reads its requests and writes its answers itself."""

from contextlib import suppress
from http import HTTPStatus
from itertools import groupby, islice
from typing import Any

import orjson

from loadbay.answer import Answer
from loadbay.model import BadRequest, Request
from loadbay.models.backends.handler.rows import Row
from loadbay.models.tasks.task import Task


class HandlerTask(Task):
    """A client gets the handler's answer as it is. A pipeline gets its content: data, text or bytes."""

    may_run_again = False  # A handler may have written to a ledger before it raised.

    def preprocess(self, request: Request) -> Request:
        return request

    def inference(self, module: Any, inputs: list[Any]) -> list[Any]:
        rows = (Row.of(one if isinstance(one, Request) else Request(one)) for one in inputs)
        answers: list[Answer] = []
        most = None if module.files.is_continuous else module.batch_size  # Its queue makes its batches.
        # BaseHandler describes, explains or predicts a whole batch, as its first row asks.
        kinds = groupby(rows, lambda row: (row.wants_description, row.wants_explanation))
        for (describes, _), alike in kinds:
            while batch := list(islice(alike, 1 if describes else most)):
                answers += module(batch)
        return [
            answer if isinstance(given, Row) else _content(answer)
            for given, answer in zip(inputs, answers, strict=True)
        ]


def _content(answer: Answer) -> Any:
    if answer.status >= HTTPStatus.BAD_REQUEST:
        kind = BadRequest if answer.status < HTTPStatus.INTERNAL_SERVER_ERROR else RuntimeError
        raise kind(f"The handler answered {answer.status}: {answer.body[:500].decode(errors='replace')}")
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(answer.body)
    with suppress(UnicodeError):
        return answer.body.decode()
    return answer.body
