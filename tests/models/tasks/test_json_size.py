"""A body's JSON may not take many times its size in memory, whichever task or format reads it."""

import json
import tracemalloc

import orjson
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save

from loadbay import BadRequest, Request, json_size
from loadbay.answer import encode
from loadbay.models.tasks.formats import format_of, nested
from loadbay.models.tasks.image_input import read_image
from loadbay.models.tasks.texts import text_or_json

JSON = {"content-type": "application/json"}
DEEP = b"[" * 30 + b"0" + b"]" * 30


def rows(row, count):
    return b"[%b]" % b",".join([row] * count)


def read_tensors(request):
    return format_of(request).read(request, None)


def read_binary_protocol(request):
    return read_tensors(Request(request.body, {"Inference-Header-Content-Length": str(len(request.body))}))


@pytest.mark.parametrize(
    ("row", "count"),
    [(DEEP, 30_000), (b"[]", 1_000_000), (b"{}", 1_000_000)],
    ids=["deep", "lists", "objects"],
)
@pytest.mark.parametrize(
    ("around", "read"),
    [
        (b"%b", read_tensors),
        (b'{"inputs": [{"name": "x", "shape": [1], "datatype": "FP32", "data": %b}]}', read_tensors),
        (b'{"inputs": %b}', read_binary_protocol),
        (b'{"text": %b}', text_or_json),
        (b'{"image": %b}', lambda request: read_image(request, 8)),
        (b'{"a\\\\": "\\"", "messages": %b}', Request.json),
    ],
    ids=["tensor", "protocol", "binary-protocol", "text", "image", "class"],
)
def test_json_that_is_mostly_brackets_is_refused_before_it_is_parsed(around, read, row, count):
    request = Request(around % rows(row, count), JSON)
    tracemalloc.start()
    try:
        with pytest.raises(BadRequest, match="lists and objects"):
            read(request)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 * len(request.body)


def test_a_large_image_with_its_channels_last_is_still_read():
    assert read_tensors(Request(rows(rows(b"[0,0,0]", 800), 800), JSON)).shape == (800, 800, 3)


def test_brackets_in_strings_do_not_count():
    data = {"text": '\\"[{' * 10 + "[" * 1_000_000}
    assert Request(json.dumps(data), JSON).json() == data


TEXTS = st.text('[]{}"\\a', max_size=6)


@given(st.recursive(TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=8))
def test_exactly_the_lists_and_objects_are_counted(data):
    def count(value):
        inner = value.values() if isinstance(value, dict) else value
        return 0 if isinstance(value, str) else 1 + sum(map(count, inner))

    with pytest.MonkeyPatch.context() as patch:
        for most in (count(data) - 1, count(data)):
            patch.setattr(json_size, "most_containers", lambda _, most=most: most)
            assert json_size.has_too_many_containers(json.dumps(data).encode()) == (most < count(data))


def test_thousands_of_tensors_are_refused_in_every_format():
    names = [str(number) for number in range(20_000)]
    inputs = [{"name": name, "shape": [1], "datatype": "FP32", "data": [0]} for name in names]
    for request, words in [
        (Request(dict.fromkeys(names, 0)), "at most 4096 tensors"),
        (Request({"inputs": inputs}), "`inputs`: List should have at most 4096"),
        (
            Request({"inputs": inputs[:1], "outputs": [{"name": name} for name in names]}),
            "`outputs`: List should have at most 4096",
        ),
        (Request(save({name: torch.zeros(1) for name in names})), "over 1 MiB"),
    ]:
        with pytest.raises(BadRequest, match=words):
            read_tensors(request)


@pytest.mark.parametrize("shape", [(30_001, 1), (1, 1, 9_000, 2), (3, 7_001, 1, 1), (700, *[1] * 30)])
def test_an_answer_written_in_slices_is_the_same_json(shape):
    tensor = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    assert isinstance(sliced := nested.to_json(tensor), orjson.Fragment)
    assert encode(sliced) == encode(tensor.numpy())
