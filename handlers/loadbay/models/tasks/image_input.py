"""A request's image, upright and in 8 bits."""

import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile

from loadbay.model import BadRequest, Request
from loadbay.models.tasks.bodies import from_base64, require_body, starts_like_json
from loadbay.models.tasks.fields import fields_beside, known_fields, one_of

MAX_PIXELS = 64_000_000
MAX_ASPECT_RATIO = 100

Image.init()
# Pillow knows more, but EPS runs Ghostscript, and an icon is decoded before its size is known.
_WANTED = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "JPEG2000", "PPM")
_FORMATS = [name for name in _WANTED if name in Image.OPEN]
# Each of Pillow's decoders has its own way to report a damaged file.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, LookupError, TypeError, RuntimeError, struct.error)
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
# Its decoder takes several times the memory of the others.
_JPEG2000_COST = 4
_JPEG2000_END = b"\xff\xd9"
_FIELDS = ("image", "data", "inputs", "b64")
_NOT_AN_IMAGE = f"The body is not an image, raw or in base64. The formats are {', '.join(_FORMATS)}."
_TOO_LARGE = (
    f"The limits are {MAX_PIXELS:,} pixels, before and after resizing (a quarter of that for JPEG 2000), "
    f"and {MAX_ASPECT_RATIO}:1."
)


class _WholeFile(BytesIO):
    """Any library may set Pillow's `LOAD_TRUNCATED_IMAGES`, which makes it paint in what a file lacks."""

    is_decoding = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.is_decoding and size and not data:
            raise OSError("the file is cut short")
        return data


def read_image(request: Request, shortest_edge: int, *, lenient: bool = False) -> tuple[Image.Image, Any]:
    """The request's one image, not yet decoded, and its `parameters`.

    Unless `lenient`, a request with any other field is refused.
    """
    body = request.files.get("image") or require_body(request)
    beside = known_fields(fields_beside(request, body), ["parameters"], lenient=lenient)
    parameters = Request(beside["parameters"]).json() if beside.get("parameters") else None
    with _refusing_damage(), suppress(UnidentifiedImageError):
        return _opened(body, shortest_edge), parameters
    sent = Request(body) if request.files else request
    if sent.headers.media_type.startswith("text/") and sent.charset != "utf-8":
        body = sent.text.encode(errors="replace")
    if starts_like_json(body) or sent.headers.media_type == "application/json":
        encoded, parameters = _in_json(sent.json(), parameters, lenient)
        body = encoded.encode(errors="replace")
    return open_image(from_base64(body, _NOT_AN_IMAGE), shortest_edge), parameters


def open_image(content: bytes, shortest_edge: int) -> Image.Image:
    """Read the header, and refuse an image that is too large as it is or with that shortest edge."""
    with _refusing_damage():
        return _opened(content, shortest_edge)


def decoding_cost(image: Image.Image) -> int:
    """How many pixels the image counts as against `MAX_PIXELS`."""
    return image.width * image.height * (_JPEG2000_COST if image.format == "JPEG2000" else 1)


def is_animation(image: Image.Image) -> bool:
    """Call this before `decode_image`, which keeps only the first frame."""
    with _refusing_damage():
        return image.format in _ANIMATED and bool(getattr(image, "is_animated", False))


def decode_image(image: Image.Image, mode: str) -> Image.Image:
    with _refusing_damage():
        _refuse_further_pages(image)
        file = getattr(image, "fp", None)
        if isinstance(file, _WholeFile):
            file.is_decoding = image.format != "JPEG2000"  # whose decoder reads past the end of any file
        image.load()
        if isinstance(file, _WholeFile):
            file.is_decoding = False
        ImageOps.exif_transpose(image, in_place=True)
        image.info.pop("transparency", None)
        image = _in_8_bits(image)
        return image if image.mode == mode else image.convert(mode)


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise BadRequest(f"The image is too large. {_TOO_LARGE}") from None
    except UnidentifiedImageError:
        raise BadRequest(_NOT_AN_IMAGE) from None
    except _DAMAGE as error:
        raise BadRequest(f"The image cannot be decoded: {str(error)[:200]}.") from None


def _opened(content: bytes, shortest_edge: int) -> Image.Image:
    image = Image.open(_WholeFile(content), formats=_FORMATS)
    short, long = sorted(image.size)
    resized = shortest_edge**2 * long / short
    if max(decoding_cost(image), resized) > MAX_PIXELS or long > MAX_ASPECT_RATIO * short:
        raise BadRequest(f"The image is {image.width} by {image.height} pixels. {_TOO_LARGE}")
    if image.format == "PNG":  # Decoding does not look at the checksums.
        Image.open(BytesIO(content), formats=["PNG"]).verify()
    if image.format == "JPEG2000" and _JPEG2000_END not in content:
        raise OSError("the file is cut short")
    return image


def _in_json(data: Any, parameters: Any, lenient: bool) -> tuple[str, Any]:
    while isinstance(data, Mapping) and not data.keys().isdisjoint(_FIELDS):
        field = next(name for name in _FIELDS if name in data)
        fields = known_fields(data, [field, "parameters"], lenient=lenient)
        parameters = one_of({"other parameters": parameters, **fields}, "parameters", "other parameters")
        data = data[field]
    if not isinstance(data, str):
        raise BadRequest('In JSON, send one image as {"image": "BASE64"}.')
    return data, parameters


def _refuse_further_pages(image: Image.Image) -> None:
    """A smaller second image is a thumbnail. In other formats, further frames are an animation."""
    if isinstance(image, TiffImageFile) and image.is_animated:
        pixels = image.width * image.height
        image.seek(1)
        if image.width * image.height > pixels / 2:
            raise BadRequest("The TIFF has several pages. Send each in a request of its own.")
        image.seek(0)


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deeper greys to white."""
    if image.mode == "F" or (image.mode == "I" and isinstance(image, TiffImageFile)):
        raise BadRequest(
            "The image's pixels are floats, signed or of 32 bits, so nothing says which value is white. "
            "Save it with 8 or 16 unsigned bits."
        )
    if image.mode.startswith("I"):
        bits = image.tag_v2[BITSPERSAMPLE][0] if isinstance(image, TiffImageFile) else 16
        return Image.fromarray((np.asarray(image) >> (bits - 8)).astype(np.uint8))
    return image.convert("RGB") if image.mode == "LAB" else image
