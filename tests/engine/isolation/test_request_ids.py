"""A request's id is in its answer, and on each log line that it causes."""

import io
import re

import pytest

from loadbay.checks.explain.worker_streams import occurrences
from loadbay.testing import Client
from tests.support.archives import eventually
from tests.support.traced_zoo import write_zoo


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with Client(write_zoo(tmp_path_factory.mktemp("zoo"))) as client:
        yield client


def ask(model, word, request_id=None):
    return {"route": model, "data": word, "headers": {"X-Request-ID": request_id or word}}


@pytest.mark.parametrize(
    ("route", "word"), [("near", "a"), ("near", "fail"), ("near", "stream"), ("absent", "a"), ("_status", "")]
)
def test_every_answer_has_the_id(client, route, word):
    assert client.post(**ask(route, word, "mine")).headers["X-Request-ID"] == "mine"


@pytest.mark.parametrize("sent", ["a\nb", "é", "x" * 129, " "])
def test_an_unusable_id_is_replaced(client, sent):
    assert re.fullmatch(r"[\da-f-]{36}", client.post(**ask("near", "a", sent)).headers["X-Request-ID"])


def test_a_batch_names_a_few_requests_and_each_failure_names_its_own(client, caplog):
    words = [*"abcdefghij", "fail"]
    client.batch([ask("near", word) for word in words])
    assert "[near request=a,b,c,d,e,f,g,h +3]: running 11" in caplog.messages
    assert {f"[near request={word}]: read {word}" for word in words} <= set(caplog.messages)
    [failure] = [message for message in caplog.messages if "Traceback" in message]
    assert all(line.startswith("[near request=fail]: ") for line in failure.splitlines())


def test_a_process_that_is_called_in_quick_succession_has_each_line_under_its_own_request(client, caplog):
    wanted = set()
    for word in (f"w{number}" for number in range(30)):
        client.post(**ask("outer", word))
        client.post(**ask("old", word))
        wanted |= {f"[inner request={word}]: {verb} {word}" for verb in ("read", "printed", "native")}
        wanted.add(f"[old request={word}]: handled {word}")
    eventually(lambda: wanted <= set(caplog.messages), 5)
    assert any(message.startswith("[METRICS]Handled") for message in caplog.messages)
    assert not [message for message in caplog.messages if "]: [METRICS]" in message]


def test_the_peer_of_an_isolated_pipeline_logs_under_the_request(client, caplog):
    client.post(**ask("apart", "far"))
    assert "[near request=far]: read far" in caplog.messages


def test_a_timeouts_stack_has_the_id(client, caplog):
    assert client.post(**ask("slow", "hang")).status_code == 504
    assert re.search(r'^\[slow request=hang\]: +File ".*talkers.py"', caplog.text, re.M)


def test_an_id_stays_text_and_explain_ignores_a_requests_errors(client, caplog):
    sent = "x]: [METRICS] %s ${a},b"
    assert client.post(**ask("near", "fail", sent)).headers["X-Request-ID"] == sent
    assert "[near request=x%5D:%20%5BMETRICS%5D%20%25s%20%24%7Ba%7D%2Cb]: read fail" in caplog.messages
    assert not list(occurrences(io.StringIO("\n".join(caplog.messages))))
