"""An HTTP request as a call, with its form taken apart."""

import re
from contextlib import suppress
from urllib.parse import parse_qsl

import orjson

from loadbay.api.call import FORM_ENCODED, Call, Field
from loadbay.api.repeated_fields import numbered
from loadbay.frontends.server.http_request import HttpRequest
from loadbay.model import BadRequest

_STARTS_AS_A_FORM = re.compile(rb"[\w.%+\[\]-]{1,200}=")
_PARSED_BYTES = 1 << 20
# The server sets these for a handler, as TorchServe does.
_SET_BY_THE_SERVER = {"url_path", "explain", "describe"}


def read_call(request: HttpRequest, most_fields: int, *, guesses_type: bool = True) -> Call:
    """Raises `BadRequest`. With `guesses_type`, a body that is declared a form but is none stays whole."""
    headers, body, media_type = request.sent_headers, request.body, request.headers.media_type
    if not _SET_BY_THE_SERVER.isdisjoint(request.headers):
        headers = {name: value for name, value in headers.items() if name.lower() not in _SET_BY_THE_SERVER}
    headers = {**headers, "explain": "False"}  # TorchServe gives handlers it with every prediction.
    call = Call(request.id, "", headers, body, may_stream=True)
    call.allowed_models, call.client = request.allowed_models, request.client
    if media_type == FORM_ENCODED and guesses_type and not _STARTS_AS_A_FORM.match(body):
        call.headers = {name: value for name, value in headers.items() if name.lower() != "content-type"}
        if _is_json(body):
            call.headers["Content-Type"] = "application/json"
    elif media_type == FORM_ENCODED:
        if not guesses_type and b"=" not in body.rpartition(b"&")[2]:
            body = body.rpartition(b"&")[0]  # TorchServe drops a last field that has no value.
        call.body, call.fields = b"", _by_name(_url_encoded(body, most_fields))
    elif media_type.startswith("multipart/"):
        call.body, call.fields = b"", _by_name(_multipart(request, most_fields))
    return call


def _by_name(fields: list[tuple[str, Field]]) -> dict[str, Field]:
    return dict(zip(numbered([name for name, _ in fields]), (one for _, one in fields), strict=True))


def _is_json(body: bytes) -> bool:
    if len(body) > _PARSED_BYTES:
        return body[:100].lstrip()[:1] + body[-100:].rstrip()[-1:] in (b"{}", b"[]")
    with suppress(orjson.JSONDecodeError):
        return isinstance(orjson.loads(body), dict | list)
    return False


def _url_encoded(body: bytes, most_fields: int) -> list[tuple[str, Field]]:
    try:  # Latin-1 gives every byte back as it was.
        pairs = parse_qsl(body.decode("latin-1"), True, encoding="latin-1", max_num_fields=most_fields)
    except ValueError:
        raise BadRequest(f"A form may have {most_fields:,} fields.") from None
    return [
        (name.encode("latin-1").decode(errors="replace"), Field(value.encode("latin-1")))
        for name, value in pairs
    ]


def _multipart(request: HttpRequest, most_fields: int) -> list[tuple[str, Field]]:
    from python_multipart.multipart import MultipartParser, parse_options_header

    parts: list[tuple[list[list[bytes]], list[bytes]]] = []
    """Each has the name and value of each header, and the pieces of its content."""
    ended: list[bool] = []

    def begin_part() -> None:
        if len(parts) == most_fields:
            raise BadRequest(f"A form may have {most_fields:,} fields.")
        parts.append(([], []))

    def add_to_header(side: int, data: bytes) -> None:
        parts[-1][0][-1][side] += data

    try:
        parser = MultipartParser(
            parse_options_header(request.headers["content-type"])[1][b"boundary"],
            {
                "on_part_begin": begin_part,
                "on_header_begin": lambda: parts[-1][0].append([b"", b""]),
                "on_header_field": lambda data, start, end: add_to_header(0, data[start:end].lower()),
                "on_header_value": lambda data, start, end: add_to_header(1, data[start:end]),
                "on_part_data": lambda data, start, end: parts[-1][1].append(data[start:end]),
                "on_end": lambda: ended.append(True),
            },
        )
        parser.write(request.body)
        fields = []
        for pairs, pieces in parts:
            headers = {name: value for name, value in pairs}  # noqa: C416 (mypy wants tuples)
            options = parse_options_header(headers[b"content-disposition"])[1]
            media_type = headers.get(b"content-type", b"application/octet-stream").decode("latin-1")
            # As under TorchServe, only a file has a type.
            field = Field(b"".join(pieces), media_type.partition(";")[0] if b"filename" in options else "")
            fields.append((options[b"name"].decode(errors="replace"), field))
    except (ValueError, KeyError):
        raise BadRequest("The body is not a valid multipart form.") from None
    if not ended:
        raise BadRequest("The multipart form ends before its last boundary.")
    return fields
