"""The named fields of a request, from a JSON object or a form. Each is read or refused."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from loadbay.failures import listed
from loadbay.model import BadRequest, Request
from loadbay.models.tasks.bodies import BODY_FIELDS
from loadbay.models.tasks.task import Task

BOOKKEEPING = frozenset(
    {
        *("id", "uuid", "request_id", "trace_id", "span_id", "correlation_id", "session_id"),
        *("user", "user_id", "client_id", "timestamp", "meta", "metadata"),
        *("model", "model_name", "options"),
    }
)
"""The only fields that a task may leave unread, in any case and with any separators, as in `requestId`."""

_PLAIN_NAMES = {name.replace("_", "") for name in BOOKKEEPING}
# Hugging Face's hosted API takes these in `options`. Anything else there is meant to change the answer.
_HOSTING_OPTIONS = {"wait_for_model", "use_cache", "use_gpu"}


def is_read_by_class(task: Task, request: Request) -> bool:
    """Whether a user's code may have read fields that the task does not. Ask before parsing the body."""
    return task.has_own_preprocess or "_data" in vars(request)  # where `Request.json` keeps its result


def known_fields(data: Mapping[Any, Any], names: Collection[str], *, lenient: bool = False) -> dict[str, Any]:
    """The fields with these names, unless they are null. Any other is refused, whatever its value."""
    for name, value in data.items():
        if not (lenient or name in names or _is_bookkeeping(name, value)):
            reads = f" It reads {listed(names, 20)}." if names else ""
            raise BadRequest(f"This model would ignore `{str(name)[:80]}`.{reads}")
    return {name: data[name] for name in names if data.get(name) is not None}


def _is_bookkeeping(name: Any, value: Any) -> bool:
    plain = re.sub(r"[_-]", "", str(name)[:80]).lower()
    if plain == "options" and value is not None:
        return isinstance(value, Mapping) and value.keys() <= _HOSTING_OPTIONS
    return plain in _PLAIN_NAMES


def one_of(fields: Mapping[str, Any], *names: str) -> Any:
    """The value of the one field that has any of these names, or None."""
    given = [name for name in names if fields.get(name)] or [name for name in names if name in fields][:1]
    if any(fields[name] != fields[given[0]] for name in given):
        raise BadRequest(f"Send either `{given[0]}` or `{given[1]}`, not both.")
    return fields[given[0]] if given else None


def fields_beside(request: Request, used: bytes) -> dict[str, bytes]:
    """A form's fields, less the one that holds `used`."""
    source = next((name for name in (*BODY_FIELDS, *request.files) if request.files.get(name) == used), None)
    return {name: value for name, value in request.files.items() if name != source}
