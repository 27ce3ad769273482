"""Edits of a repository, on disk and in S3, under both frontends, with two workers."""

import math
import random
import shutil
from collections import defaultdict
from functools import partial

import pytest
import yaml

from tests.support.archives import Archive, entry_of, eventually
from tests.support.prometheus import PROMETHEUS, value
from tests.support.repositories import ONES, Repository, factor, messages, wait_for_factor
from tests.support.s3 import SECRET, s3_server
from tests.support.traffic import traffic

WIDE = 1024


def following(repository, folder):
    (archive := Archive(folder / "archive")).config(
        f"minWorkers: 2\nmaxWorkers: 2\nloadbay: {{repository: '{repository}'}}"
    )
    return archive.folder


def wait_for_both(server):
    server.wait(lambda report: len(report["workers"]) == 2)
    server.wait_until_loaded()


def answer(server, name):
    reply = server.post(name, json=ONES)
    assert reply.ok, reply.text
    return reply.headers["X-Model"], reply.headers["X-Model-Revision"], reply.json()[0][0]


@pytest.mark.long
def test_a_hundred_edits_a_fifth_of_them_broken_lose_no_request(frontend, tmp_path):
    repository, choose = Repository(tmp_path / "repository"), random.Random(0)
    factors, weights, revisions = {"a": 1, "b": 2}, {"a": 1}, {}

    def entries():
        return {name: repository.times(one) for name, one in factors.items()} | {"both": {"split": weights}}

    def has_converged(report):
        """Each worker serves the last good edit, and nothing else."""
        models = report["models"]
        if any(one["models"] != dict.fromkeys([*factors, "both"], "ready") for one in report["workers"]):
            return False
        if any("revisions" in one or one["failures"] for one in models.values()) or report["failures"]:
            return False
        answers = {name: answer(server, name) for name in factors}
        if models["both"]["split"] != weights or {name: one[2] for name, one in answers.items()} != factors:
            return False
        if any(models[name]["revision"] != one[1] for name, one in answers.items()):
            return False
        revisions.update({models[name]["revision"]: one for name, one in factors.items()})
        return True

    def is_reported(report):
        return report["failures"] or any(one["failures"] for one in report["models"].values())

    repository.truncated("cut.pt")
    repository.models(**entries())
    with frontend.serve(following(repository.folder, tmp_path), tmp_path, properties=PROMETHEUS) as server:
        wait_for_both(server)
        server.wait(has_converged)
        with traffic(partial(answer, server, "a"), partial(answer, server, "both")) as answers:
            for edit in range(100):
                if edit % 5 == 2:
                    faulty = entries() | {"a": choose.choice([{"path": "cut.pt"}, {"pth": "x"}])}
                    repository.config(choose.choice(["models: [", "", *[yaml.dump({"models": faulty})] * 2]))
                    server.wait(is_reported)
                    continue
                name = choose.choice("abcd")
                if name in factors and name != "a" and choose.random() < 0.5:
                    del factors[name]
                else:
                    factors[name] = choose.randint(1, 9)
                members = choose.sample(sorted(factors), choose.randint(1, len(factors)))
                weights = {member: choose.randint(1, 9) for member in members}
                repository.models(**entries())
                server.wait(has_converged)
        assert server.restarts() == 0
        by_member = defaultdict(int)
        for member, revision, answered in (*answers[0], *answers[1]):
            assert revisions[revision] == answered
            by_member[member] += 1
        assert by_member.keys() == set("abcd")
        eventually(lambda: (value(server, "requests_total", model="b", status="200") or 0) >= by_member["b"])


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS: see .ci/install-s3-server")
def test_a_release_from_s3_an_outage_in_mid_download_and_a_restart_during_it(frontend, tmp_path):
    local = Repository(tmp_path / "local")
    big = local.scaler("big.pt", 5, WIDE).read_bytes()

    def publish(**entries):
        for name in (entry["path"] for entry in entries.values()):
            if not s3.files.exists(f"models/shop/{name}"):
                s3.files.pipe(f"models/shop/{name}", (local.folder / name).read_bytes())
        s3.files.pipe("models/shop/model-config.yaml", yaml.dump({"models": entries}).encode())

    with s3_server(tmp_path) as s3:
        env = s3.env | {"LOADBAY_CACHE_DIR": str(tmp_path / "cache")}
        start = partial(frontend.serve, following("s3://models/shop", tmp_path), tmp_path, env=env)
        publish(a=local.times(2))
        with start() as server:
            wait_for_both(server)
            with traffic(partial(factor, server, "a")) as (answers,):
                publish(a=local.times(3))
                eventually(lambda: set(answers[-20:]) == {3})
                s3.relay.down_after = s3.relay.sent + len(big) // 2
                publish(a={"path": "big.pt"})
                eventually(lambda: "could not be read" in messages(server, "a"))
                eventually(lambda: "last good state" in messages(server))
            assert set(answers) <= {2, 3}
            assert not list((tmp_path / "cache").rglob("big.pt"))
        with start() as server:
            wait_for_both(server)
            wait_for_factor(server, "a", 3)
            assert server.get("_ready").status_code == 200
            before, s3.relay.down_after = s3.relay.sent, math.inf
            eventually(lambda: "revisions" not in (entry := entry_of(server, "a")) and entry["bytes"] > WIDE)
            assert server.post("a", json=[[1] * WIDE]).json()[0][0] == 5
            assert len(big) < s3.relay.sent - before < 1.5 * len(big)
            assert SECRET not in server.log() + server.get("_status").text
