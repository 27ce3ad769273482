"""Releases under traffic, under both frontends."""

import random
import subprocess
from functools import partial

import pytest
import requests

from loadbay.cli.archiver import pack
from tests.support.archives import Archive, entry_of, eventually, zeroed
from tests.support.traffic import traffic

WIDTH = 512
ONES = [[1] * WIDTH]
CLASSES = """
    class Via(Model):
        def inference(self, inputs):
            return self.uses["a"].inference(inputs)

    class SlowStart(Model):
        def load(self):
            time.sleep(self.options["seconds"])
"""


@pytest.fixture(scope="module")
def served(frontend, tmp_path_factory):
    home = tmp_path_factory.mktemp("replacement")
    archive, models = Archive(home / "archive"), Archive(home / "models")
    archive.classes(CLASSES)
    archive.config(f"""
        models:
          a: {{path: {models.scaler("a.pt", 1, WIDTH)}, warmup: {{shape: [1, {WIDTH}]}}}}
          via: {{class: "mine:Via", uses: a}}
    """)
    with frontend.serve(archive.folder, home, properties={"enable_model_api": "true"}) as server:
        server.wait_until_loaded()
        yield server, models, home


def factors(server, name):
    reply = server.post(name, json=ONES)
    return frozenset(reply.json()[0]) if reply.ok else reply.text


@pytest.mark.long_under("torchserve")
@pytest.mark.parametrize("count", [10, pytest.param(50, marks=pytest.mark.long)])
def test_replacements_good_and_bad_lose_no_request_and_give_no_wrong_answer(served, count):
    server, models, _ = served
    models.scaler("new.pt", 1, WIDTH).replace(models.folder / "a.pt")
    eventually(lambda: factors(server, "a") == factors(server, "via") == {1})
    choose, good = random.Random(0), [1]
    with traffic(partial(factors, server, "a"), partial(factors, server, "via")) as answers:
        for version in range(2, count + 2):
            fault = choose.choice([None, None, None, "truncated", "zeroed", "shape"])
            new = models.scaler("new.pt", version, WIDTH + (fault == "shape"))
            damage = {"truncated": lambda content: content[:-200], "zeroed": zeroed}.get(fault, bytes)
            new.write_bytes(damage(new.read_bytes()))
            refusals = server.log().count("replacement was refused")
            subprocess.run([choose.choice(["mv", "cp"]), new, models.folder / "a.pt"], check=True, timeout=40)
            if fault:
                eventually(lambda seen=refusals: server.log().count("replacement was refused") > seen)
                assert entry_of(server, "a")["state"] == "ready"
            else:
                good.append(version)
                eventually(lambda version=version: answers[1][-1:] == [{version}])
    assert 0.3 * count <= len(good) - 1 < 0.8 * count
    for seen in answers:
        assert set(seen) <= {frozenset([version]) for version in good}
        assert (order := [min(one) for one in seen]) == sorted(order)
    assert server.restarts() == 0


@pytest.mark.only_under("torchserve")
def test_new_version_of_an_archive_takes_over_once_it_is_ready(served):
    server, _, home = served
    (archive := Archive(home / "versions")).classes(CLASSES)
    store = next(home.glob(".torchserve-*/store"))

    def register(version, seconds):
        archive.config(f"models: {{m: {{class: 'mine:SlowStart', options: {{seconds: {seconds}}}}}}}")
        pack(archive.folder, store, "app", version=version).rename(store / f"app-{version}.mar")
        url = f"{server.management}/models?url=app-{version}.mar&initial_workers=1&synchronous=true"
        requests.post(url, timeout=120).raise_for_status()
        base = f"{server.inference}/predictions/app/{version}"
        subprocess.run(["loadbay", "status", base, "--wait"], check=True, capture_output=True, timeout=120)

    def status():
        return requests.post(f"{server.inference}/predictions/app", json=[1], timeout=60).status_code

    register("1.0", 0)
    with traffic(status) as (statuses,):
        register("2.0", 7)
        requests.put(f"{server.management}/models/app/2.0/set-default", timeout=60).raise_for_status()
        count = len(statuses)
        eventually(lambda: len(statuses) > count + 20)
    assert set(statuses) == {200}
