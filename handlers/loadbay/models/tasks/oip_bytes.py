"""The Open Inference Protocol's tensors as bytes. Without torch or NumPy, so that a frontend can use it."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from loadbay.model import BadRequest

JSON_LENGTH = "Inference-Header-Content-Length"
BYTES = "BYTES"
STRUCT_CODES = {
    "BOOL": "?",
    **dict(zip(["INT8", "INT16", "INT32", "INT64"], "bhiq", strict=True)),
    **dict(zip(["UINT8", "UINT16", "UINT32", "UINT64"], "BHIQ", strict=True)),
    **dict(zip(["FP16", "FP32", "FP64"], "efd", strict=True)),
}
_LENGTH = struct.Struct("<I")


def json_length(headers: Mapping[str, str], body: bytes) -> int:
    """The size of the JSON that the body starts with."""
    if JSON_LENGTH not in headers:
        return len(body)
    given = headers[JSON_LENGTH].strip()
    if not (given.isdecimal() and len(given) < 20 and int(given) <= len(body)):
        raise BadRequest(f"{JSON_LENGTH} must be the size of the JSON that the body starts with.")
    return int(given)


def parameters_of(owner: Mapping[str, Any]) -> dict[str, Any]:
    given = owner.get("parameters")
    return given if isinstance(given, dict) else {}


def bytes_of_each(tensors: Iterable[Mapping[str, Any]], binary: memoryview) -> list[memoryview | None]:
    """Divides what follows the JSON among the tensors. None for one whose values are in the JSON."""
    parts: list[memoryview | None] = []
    start = 0
    for tensor in tensors:
        size = parameters_of(tensor).get("binary_data_size")
        if size is None:
            parts.append(None)
        elif type(size) is int and 0 <= size <= len(binary) - start:
            parts.append(binary[start : start + size])
            start += size
        else:
            raise BadRequest(f"The body does not hold the bytes of `{str(tensor.get('name'))[:80]}`.")
    if start < len(binary):
        raise BadRequest("The body has more bytes than the inputs' `binary_data_size` add up to.")
    return parts


def flattened(data: Any, depth: int) -> Any:
    """A tensor's `data`, which may be nested as deeply as its shape is long."""
    for _ in range(depth - 1):
        if not (isinstance(data, list) and all(isinstance(row, list) for row in data)):
            break
        data = [value for row in data for value in row]
    return data


def pack(datatype: str, values: Sequence[Any]) -> bytes:
    """Raises `ValueError` for a value that the type cannot hold. BF16 keeps the upper half of an FP32."""
    if datatype == BYTES:
        return b"".join(_LENGTH.pack(len(one)) + one for one in values)
    if datatype == "BF16":
        return memoryview(pack("FP32", values)).cast("H")[1::2].tobytes()
    try:
        return struct.pack(f"<{len(values)}{STRUCT_CODES[datatype]}", *values)
    except (struct.error, OverflowError) as error:
        raise ValueError(str(error)) from None


def unpack(datatype: str, data: bytes | memoryview) -> Sequence[Any]:
    if datatype == BYTES:
        return list(elements_in(data))
    if datatype == "BF16":
        wide = memoryview(bytearray(2 * len(data)))
        wide.cast("H")[1::2] = memoryview(data).cast("H")
        return unpack("FP32", wide)
    code = STRUCT_CODES[datatype]
    return struct.unpack(f"<{len(data) // struct.calcsize(code)}{code}", data)


def elements_in(data: bytes | memoryview) -> Iterator[bytes]:
    """Those of a `BYTES` tensor. Each follows its length."""
    end = 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise BadRequest(f"The elements of a `BYTES` tensor do not add up to its {len(data)} bytes.")
        yield bytes(data[start:end])
