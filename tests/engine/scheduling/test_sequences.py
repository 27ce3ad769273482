"""Existing handlers with `sequenceBatching` and `continuousBatching`."""

import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from loadbay.checks import inspect
from loadbay.frontends.server.checks import OwnServer
from loadbay.testing import Client
from tests.support.archives import eventually
from tests.support.stateful import ID, START, SUMS

SEQUENCES = {"sequenceBatching": True, "sequenceMaxIdleMSec": 600_000, "maxNumSequence": 50}
MODELS = {
    "sums": ({"replicas": 2}, SEQUENCES | {"batchSize": 4, "maxSequenceJobQueueSize": 5}),
    "single": ({}, SEQUENCES | {"maxNumSequence": 1}),
    "brief": ({}, SEQUENCES | {"maxNumSequence": 1, "sequenceMaxIdleMSec": 20}),
    "limited": ({}, SEQUENCES | {"maxNumSequence": 1, "sequenceTimeoutMSec": 20}),
    "both": ({}, SEQUENCES | {"continuousBatching": True, "maxSequenceJobQueueSize": 2}),
    "continuous": ({}, {"continuousBatching": True, "batchSize": 2}),
}


def write(folder, models, workers=1, **others):
    (folder / "sums.py").write_text(textwrap.dedent(SUMS))
    entries = {name: {"handler": "sums.py", "options": own, **keys} for name, (keys, own) in models.items()}
    config = {"minWorkers": workers, "maxWorkers": workers, "models": entries | others}
    (folder / "model-config.yaml").write_text(yaml.safe_dump(config))
    return folder


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("sequences"), MODELS, mixed={"split": {"sums": 1, "both": 1}})
    with Client(folder) as started:
        yield started


def request(model, key, order, **headers):
    return {"route": model, "data": str(order), "headers": {ID: key, **headers} if key else {}}


def test_each_sequence_stays_on_one_replica_and_in_order(client):
    keys = ["a", "b", "c", "d"]
    replies = client.batch([request("sums", key, number) for number in (1, 20, 300) for key in keys])
    for own in (replies[place::4] for place in range(4)):
        assert [reply.text for reply in own] == ["1;", "21;", "321;"]
        assert len({reply.headers["X-Pid"] for reply in own}) == 1
    assert len({reply.headers["X-Pid"] for reply in replies}) == 2
    assert {reply.headers["X-Rows"] for reply in replies} == {"2"}


def test_a_request_without_an_id_starts_a_sequence(client):
    key = client.post(**request("sums", "", 5)).headers[ID]
    assert key.startswith("ts-seq-")
    assert client.post("sums", "2", headers={ID.upper(): key}).text == "7;"


def test_a_lost_replicas_sequences_fail_and_the_others_go_on(client):
    pids = {key: client.post(**request("sums", key, 1)).headers["X-Pid"] for key in "pqrs"}
    beside = next(key for key in "qrs" if pids[key] == pids["p"])
    apart = next(key for key in "qrs" if pids[key] != pids["p"])
    crashed, behind = client.batch([request("sums", "p", "exit"), request("sums", "p", 1)])
    assert (crashed.json()["type"], behind.json()["type"]) == ("ModelCrashed", "SequenceLost")
    eventually(lambda: client.get("_status").json()["models"]["sums"]["replicas"] == 2)
    assert client.post(**request("sums", "new", 1)).text == "1;"
    assert [client.post(**request("sums", key, 1)).status_code for key in ("p", beside, beside)] == [409] * 3
    assert client.post(**request("sums", apart, 1)).text == "2;"
    assert client.post(**request("sums", beside, 4, **{START: "true"})).text == "4;"


def test_the_limits_hold_until_the_handler_ends_the_sequence(client, tmp_path):
    with ThreadPoolExecutor() as threads:
        held = threads.submit(client.post, **request("single", "a", tmp_path / "go"))
        eventually((tmp_path / "go.reached").exists)
        assert "maxNumSequence" in client.post(**request("single", "b", 1)).text
        racing = [threads.submit(client.post, **request("single", "a", 1)) for _ in range(2)]
        eventually(lambda: any(one.done() for one in racing))
        (tmp_path / "go").touch()
    assert sorted(one.result().status_code for one in [held, *racing]) == [200, 200, 429]
    assert client.post(**request("single", "a", "end")).text == "1;"
    assert client.post(**request("single", "b", 3)).text == "3;"


@pytest.mark.parametrize("model", ["brief", "limited"])
def test_a_sequence_that_has_expired_makes_room(client, model):
    assert client.post(**request(model, "a", 1)).text == "1;"
    time.sleep(0.03)
    assert client.post(**request(model, "b", 2)).text == "2;"


def test_a_request_is_sent_again_until_its_criterion_stops_it(client):
    replies = client.batch([request("continuous", "", order) for order in ("repeat 2", 7, 1)])
    assert [reply.text for reply in replies] == ["None;7;8;", "7;", "8;"]


def test_a_sequences_next_request_joins_its_stream(client):
    client.post(**request("both", "a", 1))
    replies = client.batch([request("both", "a", "repeat 2"), request("both", "a", 4)])
    assert [reply.text for reply in replies] == ["1;1;5;", "5;"]


def test_a_split_takes_no_sequence(client):
    reply = client.post(**request("mixed", "a", 1))
    assert (reply.status_code, "sequenceBatching" in reply.text) == (400, True)


@pytest.mark.parametrize(
    ("keys", "own", "workers", "words"),
    [
        ({}, SEQUENCES, 2, "2 workers would split"),
        ({"isolate": False}, SEQUENCES, 1, "a process of its own"),
        ({}, {"sequenceBatching": True}, 1, "sequenceMaxIdleMSec"),
    ],
)
def test_sequences_that_could_not_be_kept_are_refused(tmp_path, keys, own, workers, words):
    failures = inspect(write(tmp_path, {"sums": (keys, own)}, workers), OwnServer()).failures
    [message] = [one.message for one in failures if one.severity == "error"]
    assert "`sequenceBatching`" in message
    assert words in message
