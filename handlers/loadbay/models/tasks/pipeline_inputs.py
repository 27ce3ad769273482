"""A request's `inputs` as a pipeline takes them.

A pipeline opens a string as a path or a URL wherever it expects a file. So each form is built afresh here,
from decoded files and from the fields that are known to be text.
"""

from collections.abc import Callable, Mapping
from typing import Any

from PIL.Image import Image

from loadbay.failures import listed
from loadbay.model import BadRequest, Request
from loadbay.models.tasks.bodies import check_share, from_base64
from loadbay.models.tasks.fields import known_fields
from loadbay.models.tasks.fitting.run import images_in, refuse_over, with_each
from loadbay.models.tasks.image_input import MAX_PIXELS, decode_image, decoding_cost, is_animation, open_image
from loadbay.models.tasks.media_input import MAX_SAMPLES, MAX_SECONDS, Sound, read_sound, read_video
from loadbay.models.tasks.texts import MAX_TEXTS, check_texts

MAX_FILES = 8
MAX_CELLS = 10_000

_USUAL_EDGE = 384
_ANY_DETAIL = {"detail": "auto"}


def _file(value: Any) -> bytes:
    """A file that was sent raw, or in base64: bare or as a data URL."""
    if isinstance(value, bytes):
        return value
    refusal = "Send the file itself, raw or in base64. A path or a URL is never opened."
    if not isinstance(value, str):
        raise BadRequest(refusal)
    return from_base64(value.encode(errors="replace"), refusal)


def _image(value: Any) -> Image:
    return open_image(_file(value), _USUAL_EDGE)


def _sound(value: Any) -> Sound:
    """A sound in a chat. It gets an equal share of the request's limit on samples."""
    return read_sound(_file(value), MAX_SAMPLES // MAX_FILES)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise BadRequest(f"A text is a string, not a {type(value).__name__}.")
    check_texts([value])
    return value


def _texts(value: Any) -> str | list[str]:
    texts = _list(value, _text, MAX_TEXTS) if isinstance(value, list) else _text(value)
    check_texts(texts if isinstance(texts, list) else [texts])
    return texts


def _list(value: Any, read: Callable[[Any], Any], most: int = MAX_FILES) -> list[Any]:
    if not isinstance(value, list) or not 0 < len(value) <= most:
        raise BadRequest(f"A list in `inputs` holds from 1 to {most:,} items.")
    return list(map(read, value))


def _one_or_more(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: _list(value, read) if isinstance(value, list) else read(value)


def _object(value: Any, required: Mapping[str, Any], optional: Mapping[str, Any] | None = None) -> Any:
    """Each field goes through its own reader."""
    readers = {**required, **(optional or {})}
    if not isinstance(value, Mapping) or not required.keys() <= value.keys() <= readers.keys():
        also = f", and optionally {listed(optional)}" if optional else ""
        raise BadRequest(f"Send a JSON object with {listed(required)}{also}.")
    return {name: readers[name](one) for name, one in value.items()}


def _image_pair(value: Any) -> list[Image]:
    if not isinstance(value, list) or len(value) != 2:
        raise BadRequest("`inputs` is a list of two images.")
    return _list(value, _image)


def _word_box(value: Any) -> tuple[str, list[int]]:
    match value:
        case [str(word), [int(), int(), int(), int()] as box]:
            return word, box
    raise BadRequest('Each of `word_boxes` is such as ["word", [10, 10, 60, 30]].')


def _document(value: Any) -> Any:
    boxes = {"word_boxes": lambda boxes: _list(boxes, _word_box, MAX_CELLS)}
    document = _object(value, {"image": _image, "question": _text}, boxes)
    check_texts([document["question"] + "".join(word for word, _ in document.get("word_boxes", []))])
    return document


def _columns(value: Any) -> dict[str, list[str]]:
    columns = list(value.values()) if isinstance(value, Mapping) else []
    if not all(isinstance(one, list) for one in columns) or not 0 < sum(map(len, columns)) <= MAX_CELLS:
        raise BadRequest(f"A `table` maps names to columns, and has from 1 to {MAX_CELLS:,} cells.")
    check_texts([str(value)])
    return {name: list(map(str, column)) for name, column in value.items()}


def _asset(value: Any) -> Image:
    if isinstance(value, Mapping):
        value = known_fields(value, ["data_base64", "media_type", "mime_type", "type"]).get("data_base64")
    return _image(value)


def _assets(value: Any) -> dict[str, Image]:
    if not isinstance(value, Mapping):
        raise BadRequest("`assets` maps placeholders to images.")
    return dict(zip(value, _list(list(value.values()), _asset) if value else [], strict=True))


def _questions(value: Any) -> Any:
    valid = _object(value, dict.fromkeys(["state", "questions"], lambda one: one), {"assets": _assets})
    questions = valid["questions"]
    if not isinstance(questions, Mapping) or not 0 < len(questions) <= MAX_TEXTS:
        raise BadRequest(f"`questions` maps from 1 to {MAX_TEXTS} names to questions.")
    check_texts([str([valid["state"], questions])])
    return valid


def _part(value: Any) -> dict[str, Any]:
    match value:
        case {"type": "text", "text": text, **others} if not others:
            return {"type": "text", "text": _text(text)}
        case {"type": "image_url", "image_url": {"url": file, **more}, **others} if not others and more in (
            {},
            _ANY_DETAIL,
        ):
            return {"type": "image", "image": _image(file)}
        case {"type": "image" | "audio" as kind, **others} if list(others) in ([kind], ["url"]):
            return {"type": kind, kind: (_image if kind == "image" else _sound)(*others.values())}
    raise BadRequest('A part of a message is {"type": KIND, KIND: ...}, where KIND is text, image or audio.')


def _message(value: Any) -> Any:
    def content(parts: Any) -> list[Any]:
        return _list([{"type": "text", "text": parts}] if isinstance(parts, str) else parts, _part, MAX_TEXTS)

    return _object(value, {"role": _text, "content": content})


def _prompt(value: Any) -> str:
    """A text that may be empty, as it is for a captioning model."""
    return "" if value == "" else _text(value)


def _chat(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"images": _image(value), "text": ""}
    if not isinstance(value, list):
        return _object(value, {"images": _one_or_more(_image), "text": _prompt})
    contents = (one.get("content") for one in value if isinstance(one, Mapping))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    if sum(isinstance(part, Mapping) and part.get("type") != "text" for part in parts) > MAX_FILES:
        raise BadRequest(f"A chat holds at most {MAX_FILES} files.")
    messages = _list(value, _message, MAX_TEXTS)
    check_texts(["".join(one["role"] + part.get("text", "") for one in messages for part in one["content"])])
    return messages


_READERS: dict[str, Callable[[Any], Any]] = {
    "text": _texts,
    "image": _one_or_more(_image),
    "audio": lambda value: read_sound(_file(value)),
    "video": lambda value: read_video(_file(value)),
    "image pair": _image_pair,
    "document": _document,
    "table": lambda value: _object(value, {"table": _columns, "query": _text}),
    "questions": _questions,
    "chat": _chat,
}


def read_inputs(form: str, value: Any, request: Request) -> Any:
    """`form` is a `PipelineTask`'s `inputs`."""
    inputs = _READERS[form](value)
    images = images_in(inputs)  # Only their headers have been read.
    pixels = sum(map(decoding_cost, images))
    refuse_over(pixels, MAX_PIXELS, "pixels")
    check_share(request, pixels, MAX_PIXELS, "pixels")
    if isinstance(inputs, Sound):
        check_share(request, inputs.seconds, MAX_SECONDS, "seconds")
    request.was_cut = any(map(is_animation, images))
    return with_each(inputs, lambda one: decode_image(one, "RGB") if isinstance(one, Image) else one)
