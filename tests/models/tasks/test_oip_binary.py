import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from loadbay import BadRequest, Request
from loadbay.models.tasks.formats import format_of, oip


def request(data, datatype="FP32", shape=(2,), size=8, length=None):
    one = {"name": "x", "shape": shape, "datatype": datatype, "parameters": {"binary_data_size": size}}
    head = json.dumps({"inputs": [one], "parameters": {"binary_data_output": True}}).encode()
    return Request(head + data, {oip.JSON_LENGTH: str(len(head)) if length is None else length})


@given(st.sampled_from(sorted(oip._DTYPES)), st.lists(st.integers(1, 3), max_size=3), st.randoms())
def test_bytes_come_back_as_they_were_sent(datatype, shape, random):
    count = torch.empty(shape).numel() * torch.empty(0, dtype=oip._DTYPES[datatype]).element_size()
    data = bytes(random.randrange(2 if datatype == "BOOL" else 100) for _ in range(count))
    sent = request(data, datatype, shape, count)
    tensor = format_of(sent).read(sent, None)["x"]
    answer = oip.write(tensor, sent, "a")
    length = int(answer.headers[oip.JSON_LENGTH])
    output = json.loads(answer.body[:length])["outputs"][0]
    assert (output["shape"], output["datatype"], answer.body[length:]) == (shape, datatype, data)


@pytest.mark.parametrize("result", [torch.ones(2, 3)[:1, 1], torch.ones(0, 4), torch.ones(1).expand(3)])
def test_a_view_or_an_empty_result_is_sent(result):
    answer = oip.write(result, request(bytes(8)), "a")
    assert answer.body[int(answer.headers[oip.JSON_LENGTH]) :] == result.numpy().tobytes()


@pytest.mark.parametrize(
    ("sent", "says"),
    [
        (request(bytes(7)), "ends before"),
        (request(bytes(9)), "more bytes"),
        (request(bytes(8), size=-1), "not -1 bytes"),
        (request(bytes(8), shape=[2**61], size=2**63), "ends before"),
        (request(b"", size=None), "neither `data` nor"),
        (request(bytes(8), "BYTES"), "datatype BYTES"),
        (request(bytes(8), length="5"), "not valid JSON"),
        *((request(bytes(8), length=bad), "must be the size") for bad in ("", "-1", "x", "999", "9" * 5000)),
    ],
)
def test_sizes_that_disagree_are_a_bad_request(sent, says):
    with pytest.raises(BadRequest, match=says):
        oip.read(sent, None)
