"""The texts in a request."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from loadbay.model import BadRequest, Request
from loadbay.models.tasks.bodies import UNTYPED, require_body
from loadbay.models.tasks.fields import fields_beside, is_read_by_class, known_fields, one_of
from loadbay.models.tasks.task import Task

MAX_TEXTS = 256
MAX_CHARACTERS = 1_000_000

NAMES = ("text", "inputs")
_FORMS = 'In JSON, send a string or a list of strings, bare or as {"text": ...}.'


@dataclass(frozen=True)
class Text:
    text: str
    text_pair: str | None = None
    prompt_name: str | None = None


def read_texts(task: Task, request: Request, extras: Collection[str] = ()) -> Text | list[Text]:
    """`extras` names the fields of `Text`, beside `text`, that the task honours."""
    lenient = is_read_by_class(task, request)
    return texts_in(content_of(request, [*NAMES, *extras], lenient), extras, lenient)


def texts_in(data: Any, extras: Collection[str], lenient: bool) -> Text | list[Text]:
    found = _texts(data, extras, lenient)
    texts = found if isinstance(found, list) else [found]
    check_texts([one.text for one in texts], [one.text_pair for one in texts if one.text_pair is not None])
    return found


def split_options(
    data: Any, inputs: Collection[str], names: Collection[str], lenient: bool
) -> tuple[Any, dict[str, Any]]:
    """The data without its options, and the options. They may be in `parameters`, as may `prompt_name`."""
    if not isinstance(data, Mapping):
        return data, {}
    if data.keys().isdisjoint(inputs):
        return data, {}  # The task says what it needs.
    known_fields(data, [*inputs, *names, "parameters"], lenient=lenient)
    rest = dict(data)
    parameters = rest.pop("parameters", None)
    if isinstance(parameters, Mapping):
        known_fields(parameters, [*names, "prompt_name"], lenient=lenient)
        for name in parameters.keys() & {*names, "prompt_name"}:
            if rest.setdefault(name, parameters[name]) != parameters[name]:
                raise BadRequest(f"`{name}` has one value in `parameters`, and another beside it.")
    elif parameters is not None and not lenient:
        raise BadRequest("`parameters` should be an object.")
    options = {name: rest.pop(name) for name in names if name in rest}
    return rest, options


def check_texts(texts: Sequence[str], beside: Sequence[str] = (), *, may_be_blank: bool = False) -> None:
    """`beside` holds the other halves of pairs, which may never be blank."""
    check_count(len(texts))
    if not all(text.strip() for text in (beside if may_be_blank else [*texts, *beside])):
        raise BadRequest("A text is empty.")
    texts = [*texts, *beside]
    if sum(map(len, texts)) > MAX_CHARACTERS:
        raise BadRequest(f"A request holds at most {MAX_CHARACTERS:,} characters.")
    try:
        "".join(texts).encode()
    except UnicodeError:
        raise BadRequest("A text holds half of a surrogate pair, which is not Unicode.") from None


def check_count(count: int) -> None:
    if not 0 < count <= MAX_TEXTS:
        raise BadRequest(f"A request holds from 1 to {MAX_TEXTS} texts, not {count}.")


def text_or_json(request: Request) -> Any:
    """The body as its content type says. Without one, JSON is told by its form."""
    media_type = request.headers.media_type
    if media_type.endswith(("/json", "+json")):
        return request.json()
    if media_type not in UNTYPED and not media_type.startswith("text/"):
        raise BadRequest(
            f"This model takes text, not {media_type[:80]}. Send text/plain or application/json."
        )
    require_body(request)
    if media_type in UNTYPED:
        with suppress(BadRequest):
            data = request.json()
            if _holds_texts(data):
                return data
    return request.text


def _holds_texts(data: Any) -> bool:
    if isinstance(data, list):
        return all(_is_row(one) if isinstance(one, list) else _holds_texts(one) for one in data)
    return isinstance(data, str) or (isinstance(data, Mapping) and not data.keys().isdisjoint(NAMES))


def _is_row(data: Any) -> bool:
    """A pair, or one text, as text-embeddings-inference lists them."""
    return isinstance(data, list) and len(data) in (1, 2) and all(isinstance(one, str) for one in data)


def content_of(request: Request, names: Collection[str], lenient: bool, options: Collection[str] = ()) -> Any:
    """The parsed body. A form becomes a dict of its fields, as if it were a JSON object."""
    body = None if "text" in request.files else text_or_json(request)
    beside = request.files if body is None or not request.files else fields_beside(request, request.body)
    fields = known_fields(beside, [*names, *options], lenient=lenient)
    texts = {name: Request(value).text for name, value in fields.items()}
    for name in fields.keys() & options:
        with suppress(BadRequest):  # A word needs no quotes.
            texts[name] = Request(fields[name]).json()
    if body is None or not texts:
        return texts or body
    return {**texts, "text": body}


def _texts(data: Any, extras: Collection[str], lenient: bool, depth: int = 0) -> Text | list[Text]:
    """A text or an object, a list of those, or an object that holds such a list."""
    if isinstance(data, str):
        return Text(data)
    if isinstance(data, list) and depth < 3:
        check_count(len(data))
        takes_pairs = "text_pair" in extras
        found = [
            Text(*one) if takes_pairs and _is_row(one) else _texts(one, extras, lenient, depth + 1)
            for one in data
        ]
        texts = [one for one in found if isinstance(one, Text)]
        if len(texts) == len(data):
            return texts
    if not isinstance(data, Mapping) or depth > 2 or data.keys().isdisjoint(NAMES):
        raise BadRequest(_FORMS)
    fields = known_fields(data, [*NAMES, *extras], lenient=lenient)
    inner = _texts(one_of(fields, *NAMES), extras, lenient, depth + 1)
    for name in fields.keys() - NAMES:
        inner = _with(inner, name, fields[name])
    return inner


def _with(texts: Text | list[Text], name: str, value: Any) -> Any:
    """Give one value to every text, or each its own."""
    if isinstance(texts, list):
        values = value if isinstance(value, list) else [value] * len(texts)
        if len(values) != len(texts):
            raise BadRequest(f"There are {len(texts)} texts, but `{name}` has {len(values)}.")
        return [_with(one, name, value) for one, value in zip(texts, values, strict=True)]
    if not isinstance(value, str) or getattr(texts, name) is not None:
        raise BadRequest(f"Each text takes one string as its `{name}`.")
    return replace(texts, **{name: value})
