"""Replicas that follow the load, and models that are unloaded when idle."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from loadbay.config.schema import ReplicaRange
from loadbay.engine.lifecycle import scaling
from tests.support.archives import entry_of, eventually
from tests.support.repositories import factor, messages

HELD = """
    class Held(Model):
        def inference(self, inputs):
            open(os.path.join(self.options["room"], str(os.getpid())), "w").close()
            while not os.path.exists(os.path.join(self.options["room"], "..", "go")):
                time.sleep(0.01)
            return inputs
"""


def follow(clients_at, seconds):
    """The number of replicas at each look, where each client always has one request out."""
    follower, counts = scaling.Scaling(0), [1]
    for look in range(seconds * 10):
        clients, count = clients_at(look / 10), counts[-1]
        counts.append(
            follower.wanted(look / 10, ReplicaRange(max=8), count, clients, max(0, clients - count))
        )
    return counts


def changes(counts):
    return sum(one != other for one, other in pairwise(counts))


def test_a_burst_takes_every_replica_at_once_and_then_gives_them_back():
    counts = follow(lambda now: 20 if now < 5 else 0, 25)
    assert (counts[2], counts[-1], changes(counts)) == (8, 1, 2)


def test_neither_a_steady_load_nor_regular_bursts_nor_one_pause_make_it_flap():
    assert follow(lambda _: 3, 600)[2:] == [3] * 5999
    assert changes(follow(lambda now: 20 if now % 30 < 2 else 0, 3000)) <= 5
    assert changes(follow(lambda now: 20 if now == 1 else 0, 5)) == 0


@pytest.fixture
def burst(archive, repository, tmp_path):
    """Starts a model with these keys, and gives it four requests that it holds until the end."""
    (room := tmp_path / "room").mkdir()
    repository.classes(HELD)

    def start(**keys):
        repository.models(m={"class": "mine:Held", "options": {"room": str(room)}, **keys})
        return archive.client()

    def send(client):
        answers = [pool.submit(factor, client, "m")]
        eventually(lambda: list(room.iterdir()))
        return answers + [pool.submit(factor, client, "m") for _ in range(3)]

    with ThreadPoolExecutor(4) as pool:
        yield start, send
        (tmp_path / "go").touch()


def test_waiting_requests_reach_new_replicas_which_go_again(burst, tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "CALM_SECONDS", 0.5)
    start, send = burst
    client = start(replicas={"min": 1, "max": 2})
    before = entry_of(client, "m")
    assert (before["replicas"], before["replica_range"]) == (1, [1, 2])
    answers = send(client)
    eventually(lambda: len(list((tmp_path / "room").iterdir())) == 2, 30)
    (tmp_path / "go").touch()
    assert [answer.result() for answer in answers] == [1] * 4
    eventually(lambda: entry_of(client, "m")["replica_pids"] == before["replica_pids"], 30)


def test_it_grows_only_as_far_as_memory_allows(burst, monkeypatch):
    from loadbay.engine.lifecycle import resizing

    start, send = burst
    client = start(replicas={"max": 3})
    monkeypatch.setattr(resizing, "PROCESS_BYTES", 1 << 50)
    send(client)
    eventually(lambda: "no room for more than 1" in messages(client, "m"), 30)
    assert (entry_of(client, "m")["state"], entry_of(client, "m")["replicas"]) == ("ready", 1)


def test_an_idle_model_is_unloaded_unless_a_pipeline_holds_it(archive, repository):
    repository.classes(
        "class Via(Model):\n    def inference(self, inputs): return self.uses['held'].inference(inputs)"
    )
    timed = {name: repository.times(2, idle_timeout=0.2) for name in ("held", "eager")}
    lazy = repository.times(3, load="lazy", idle_timeout=0.2)
    repository.models(**timed, lazy=lazy, via={"class": "mine:Via", "uses": "held"})
    client = archive.client()
    assert factor(client, "lazy") == 3
    eventually(lambda: [entry_of(client, name)["state"] for name in ("lazy", "eager")] == ["idle"] * 2, 20)
    assert entry_of(client, "held")["state"] == "ready"
    assert client.get("_ready").status_code == 200
    assert (factor(client, "lazy"), factor(client, "eager")) == (3, 2)
