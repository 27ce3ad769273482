"""`Model`, `Request` and `Response`: what users subclass, are handed, and may return."""

from __future__ import annotations

import ast
import codecs
import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from email.message import Message
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import orjson

from loadbay.json_size import has_too_many_containers, most_containers

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

_UTF_8 = "utf-8"
# Python has these codecs too. They are no charsets, and some take quadratic time.
_NOT_CHARSETS = {"idna", "punycode", "unicode-escape", "raw-unicode-escape", "undefined"}


class BadRequest(Exception):
    """Raise this to answer one request with 400 and the message."""


class Miscount(TypeError):
    """A class's `inference` did not give one output for each input."""


class Headers(Mapping[str, str]):
    """Header values by name, in any letter case."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = {name.lower(): value for name, value in values.items()}
        self.media_type = self._values.get("content-type", "").partition(";")[0].strip().lower()
        """`Content-Type` in lower case, without its parameters; empty when there is none."""

    def __getitem__(self, name: str) -> str:
        return self._values[name.lower()]

    def __contains__(self, name: Any) -> bool:
        return name.lower() in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name.lower(), default)  # Mapping's own raises and catches a KeyError.


class Request:
    """One request.

    `body` is bytes, text, or data to send as JSON. `files` holds a form's or a gRPC call's fields.
    """

    instances = 1
    """How many requests came in its envelope, itself included."""
    was_cut = False
    """Whether the task read only part of the input. The answer then has the header `X-Truncated`."""

    def __init__(
        self,
        body: Any = b"",
        headers: Mapping[str, str] | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        self._given = body
        self._is_data = not isinstance(body, (bytes, bytearray, str))
        if isinstance(body, bytes):
            self.body = body
        is_text_or_data = self._is_data or isinstance(body, str)
        if is_text_or_data:
            media_type = "application/json" if self._is_data else "text/plain"
            headers = {"content-type": media_type, **(headers or {})}
        self.headers = headers if isinstance(headers, Headers) else Headers(headers or {})
        self.files: Mapping[str, bytes] = files or {}
        content_type = self.headers.get("content-type", "")
        self.charset = _UTF_8 if is_text_or_data or files else _declared_charset(content_type)
        """The charset of `body`, in lower case. A form's fields are UTF-8."""

    @cached_property
    def body(self) -> bytes:
        """The body. For a form, it is the field `data` or `body`, or else the only field."""
        if self._is_data:
            return orjson.dumps(self._given, default=lambda value: value.tolist())
        return self._given.encode() if isinstance(self._given, str) else bytes(self._given)

    @cached_property
    def text(self) -> str:
        """The body as text: in the charset that its content type names, or else in UTF-8."""
        try:
            if codecs.lookup(self.charset).name not in _NOT_CHARSETS:
                return self.body.decode(self.charset).removeprefix("\N{BYTE ORDER MARK}")
        except UnicodeError as error:
            raise BadRequest(f"The body is not {self.charset.upper()[:80]} text: {error}.") from None
        except (LookupError, ValueError):
            pass
        raise BadRequest(f"The charset `{self.charset[:80]}` is not known. Send UTF-8.")

    def json(self) -> Any:
        """The body parsed as JSON."""
        return self._data

    @cached_property
    def _data(self) -> Any:
        if self._is_data:
            return self._given
        if self.charset != _UTF_8:
            return Request(self.text.encode(errors="surrogatepass")).json()
        if has_too_many_containers(self.body):
            raise BadRequest(
                f"JSON of this size may hold at most {most_containers(self.body):,} lists and objects. "
                "Nest it less, or send a tensor as .npy, safetensors or flat Open Inference Protocol data."
            )
        try:  # Only a body with a BOM, or a faulty one, needs to be decoded first.
            return orjson.loads(self.body)
        except orjson.JSONDecodeError:
            return self._parse_text()

    def _parse_text(self) -> Any:
        try:
            return orjson.loads(self.text)
        except orjson.JSONDecodeError as error:
            raise BadRequest(
                f"The body is not valid JSON: {error}." if self.body else "The body is empty."
            ) from None


def _declared_charset(content_type: str) -> str:
    if "charset" not in content_type.lower():
        return _UTF_8
    message = Message()
    message["content-type"] = content_type
    return message.get_content_charset() or _UTF_8


class Response:
    """A result with a status or headers of its own. `body` is anything else that `postprocess` may return."""

    def __init__(
        self,
        body: Any,
        status: int = 200,
        headers: Mapping[str, Any] | None = None,
        media_type: str | None = None,
    ) -> None:
        self.body, self.status, self.headers, self.media_type = body, status, dict(headers or {}), media_type


class Steps(Protocol):
    """The steps of a model's `task`, which stand in for those that its class leaves out."""

    def preprocess(self, request: Request) -> Any: ...
    def inference(self, module: Any, inputs: list[Any]) -> list[Any]: ...
    def postprocess(self, output: Any) -> Any: ...


class Model:
    """One served model. Override any of the four steps; the others follow the config's `task`."""

    module: Any = None
    """What `load` returned or assigned."""
    path: Path | None
    device: torch.device
    options: dict[Any, Any]
    uses: Mapping[str, Model]

    _loadbay_steps: Steps
    _loadbay_load: Callable[[], Any]
    _loadbay_batches_safely = False

    def load(self) -> Any:
        """Load the model. The result becomes `self.module`."""
        return self._loadbay_load()

    def preprocess(self, request: Request) -> Any:
        """Turn one request into one input."""
        return self._loadbay_steps.preprocess(request)

    def inference(self, inputs: list[Any]) -> list[Any]:
        """Turn a batch of inputs into one output each."""
        return inputs if self.module is None else self._loadbay_steps.inference(self.module, inputs)

    def postprocess(self, output: Any) -> Any:
        """Turn one output into JSON-able data, text, bytes or a `Response`. Yield to stream several."""
        return self._loadbay_steps.postprocess(output)

    def predict(self, requests: Iterable[Any]) -> list[Any]:
        """Run all three steps on a batch of requests, or of bodies to make requests from."""
        inputs = [self.preprocess(one if isinstance(one, Request) else Request(one)) for one in requests]
        return [
            self.postprocess(output) for group in safe_batches(self, inputs) for output in infer(self, group)
        ]


def infer(model: Model, inputs: list[Any]) -> list[Any]:
    """Call `inference`, and refuse a result whose outputs could reach the wrong requests."""
    result = model.inference(inputs)
    outputs = None if result is None or isinstance(result, str | bytes | Mapping) else list(result)
    if outputs is None or len(outputs) != len(inputs):
        model._loadbay_batches_safely = isinstance(result, list | Iterator)
        found = f"a {type(result).__name__}" if outputs is None else len(outputs)
        raise Miscount(
            f"`inference` must return one output for each of its {len(inputs)} inputs, not {found}."
        )
    if isinstance(result, list | Iterator):
        model._loadbay_batches_safely = True
    return outputs


def safe_batches(model: Model, items: list[T]) -> list[list[T]]:
    """The items as one batch, or one by one if nothing shows yet that `inference` returns a list.

    `(boxes, scores)`, or one request's rows, may be as long as a batch by chance. A single call reveals that.
    """
    if len(items) < 2 or model._loadbay_batches_safely or _returns_list(type(model).inference):
        return [items] if items else []
    model._loadbay_batches_safely = True
    return [[item] for item in items]


@lru_cache(256)
def _returns_list(method: Callable[..., Any]) -> bool:
    """Whether the method's source shows that it always returns a list."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
    except (OSError, TypeError, SyntaxError):
        return False
    results = (node.value for node in ast.walk(tree) if isinstance(node, ast.Return))
    lists = (result.left if isinstance(result, ast.BinOp) else result for result in results)
    return method is Model.inference or all(isinstance(one, ast.List | ast.ListComp) for one in lists)
