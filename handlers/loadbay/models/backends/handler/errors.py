"""TorchServe's own way for a handler or a class to refuse a request."""

import sys

import orjson

from loadbay.answer import Answer, is_status


def refusal_answer(error: BaseException) -> Answer | None:
    """What TorchServe would tell the client, to the byte, if this is a `PredictionException`."""
    torchserve = sys.modules.get("ts.utils.util")  # Whoever raises one has imported it.
    if not torchserve or not isinstance(error, torchserve.PredictionException):
        return None
    status = int(error.error_code) if is_status(error.error_code) else 500
    message = str(error.message).encode(errors="backslashreplace").decode()
    return stock_answer(status, message)


def stock_answer(status: int, message: str, type_: str = "InternalServerException") -> Answer:
    content = {"code": status, "type": type_, "message": message}
    body = orjson.dumps(content, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)
    return Answer(body, status=status)
