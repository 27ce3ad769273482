import io
import struct
from random import Random
from types import SimpleNamespace

import pytest
from ts.protocol import otf_message_handler
from ts.service import Service

from loadbay.frontends.torchserve.wire import read_batch

END = struct.pack("!i", -1)


def sized(*values):
    encoded = [value.encode() if isinstance(value, str) else value for value in values]
    return b"".join(struct.pack("!i", len(value)) + value for value in encoded)


def random_batch(random):
    def words(most):
        return random.sample(
            ["", "body", "data", "model", "Host", "naïve", "猫" * 40], random.randint(0, most)
        )

    def request(number):
        headers = [sized(name, "".join(words(2))) for name in words(4)]
        fields = [sized(name, "".join(words(1)), random.randbytes(random.randrange(99))) for name in words(3)]
        return b"".join([sized(f"id{number}"), *headers, END, *fields, END])

    return b"".join(map(request, range(random.randint(0, 4)))) + END


def read(message):
    return read_batch(io.BufferedReader(io.BytesIO(message), 16))


def test_batches_are_read_as_torchserve_reads_them():
    for seed in range(200):
        message = random_batch(Random(seed))
        theirs = otf_message_handler._retrieve_inference_msg(SimpleNamespace(recv=io.BytesIO(message).read))
        properties, rows, request_ids = Service.retrieve_data_for_inference(theirs)
        ours = read(message)
        assert (ours.rows, ours.request_ids) == (rows, request_ids), seed
        assert list(map(vars, ours.properties)) == list(map(vars, properties)), seed


def test_worker_exits_wherever_the_frontend_breaks_off():
    message = sized("id", "Host", "猫") + END + sized("body", "text/plain", b"hello") + END + END
    assert read(message).rows == [{"body": b"hello"}]
    for size in range(len(message)):
        with pytest.raises(SystemExit):
            read(message[:size])


def test_fields_that_share_a_name_are_all_kept():
    fields = [sized(name, "", value) for name, value in [("data", "1"), ("model", "a")] * 2 + [("data", "3")]]
    rows = read(b"".join([sized("id"), END, *fields, END, END])).rows
    assert rows == [{"data#1": b"1", "data#2": b"1", "data": b"3", "model": b"a"}]
