"""Sends one seeded, random sequence of calls to TorchServe and to `loadbay serve --start`."""

import json
from collections import Counter
from random import Random

import pytest

from tests.support.deployments import deploy, write_mar

HANDLER = """
def handle(rows, context):
    if not rows:
        return None
    if rows[0].get("body") == "raise":
        raise ValueError("asked to")
    return [
        {
            "model": [context.model_name, context.manifest["model"]["modelVersion"]],
            "batch_size": context.system_properties["batch_size"],
            "explain": context.get_request_header(index, "explain"),
            # On the older routes TorchServe leaves it out, and loadbay gives "": see docs/migrating.md.
            "url_path": context.get_request_header(index, "url_path") or "",
            "row": {key: repr(value) for key, value in row.items()},
        }
        for index, row in enumerate(rows)
    ]
"""
ARCHIVES = ["a-1.mar", "a-2.mar", "a-3.mar", "b.mar"]
BODIES = [
    {"json": {"x": [1, 2.5, "é"]}},
    {"data": b"\xff\x00"},
    {"data": b"text", "headers": {"Content-Type": "text/plain"}},
    {"data": b"raise", "headers": {"Content-Type": "text/plain"}},
    {"data": b"{broken", "headers": {"Content-Type": "application/json"}},
    {"data": {"one": "1", "two": "a b"}},
    {"files": {"data": ("a.json", b"[1]", "application/json")}, "data": {"field": "x"}},
]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    for number in "123":
        write_mar(folder / f"a-{number}.mar", HANDLER, name="a", version=f"{number}.0")
    write_mar(folder / "b.mar", HANDLER, config="batchSize: 2\nmaxBatchDelay: 3\nresponseTimeout: 77\n")
    return folder


class Calls:
    """Draws calls from what TorchServe has registered. It starts few workers, since each takes seconds."""

    def __init__(self, seed, stock, worker_starts):
        self.random, self.stock, self.starts_left = Random(seed), stock, worker_starts

    def draw(self):
        kinds = {
            self.listing: 2,
            self.describe: 4,
            self.register: 4,
            self.scale: 3,
            self.set_default: 2,
            self.unregister: 2,
            self.predict: 10,
        }
        while True:
            [kind] = self.random.choices(list(kinds), list(kinds.values()))
            if call := kind():
                return call

    def listing(self):
        return "manage", "GET", "models", self._some(limit=[1, 2, -1, "x"], next_page_token=[0, 1, 9, -1])

    def describe(self):
        return "manage", "GET", f"models/{self._model('all')}", {}

    def register(self):
        options = self._some(
            model_name=["a", "b", "c"],
            batch_size=[1, 3, "x"],
            max_batch_delay=[1, 4],
            response_timeout=[50],
            synchronous=["true", "false"],
        )
        options["params"]["url"] = self.random.choice([*ARCHIVES * 3, "absent.mar", "../a-1.mar", "", None])
        return "manage", "POST", "models", options

    def scale(self):
        model, least = self._model(), self.random.choice([0, 1, 1, 1, 2])
        most, running = self.random.choice([None, None, least + 1, least - 1]), self._workers(model)
        if running is not None and (most is None or most >= least):
            starts = max(0, least - running)
            if starts > self.starts_left or (least < running and not self.starts_left):
                return None
            self.starts_left -= starts
        params = {"min_worker": least, "max_worker": most, "synchronous": "true"}
        return "manage", "PUT", f"models/{model}", {"params": params}

    def set_default(self):
        name, version = self.random.choice("aabc"), self.random.choice(["1.0", "2.0", "3.0"])
        return "manage", "PUT", f"models/{name}/{version}/set-default", {}

    def unregister(self):
        model = self._model()
        if self._workers(model) and not self.starts_left:  # Nothing could answer afterwards.
            return None
        return "manage", "DELETE", f"models/{model}", {}

    def predict(self):
        model = self._model()
        running = self._workers(model)
        # Without a worker, TorchServe holds the request for ever.
        if running == 0 or (running is None and self.random.random() < 0.8):
            return None
        routes = [f"predictions/{model}", f"explanations/{model}"]
        if "/" in model:
            routes += [f"predictions/{model}/v1/rest"]
        else:
            routes += [
                f"invocations?model_name={model}",
                f"models/{model}/invoke",
                f"v1/models/{model}:predict",
            ]
        return "infer", "POST", self.random.choice(routes), self.random.choice(BODIES)

    def _model(self, *more_versions):
        version = self.random.choice([None, None, "1.0", "2.0", "3.0", *more_versions])
        return "/".join(filter(None, [self.random.choice("aabc"), version]))

    def _some(self, **choices):
        chosen = {key: self.random.choice(values) for key, values in choices.items()}
        return {"params": {key: value for key, value in chosen.items() if self.random.random() < 0.4}}

    def _workers(self, model):
        described = self.stock.manage("GET", f"models/{model}")
        return len(described.json()[0]["workers"]) if described.ok else None


def comparable(response):
    """Less what belongs to one process, and the order of versions, which in TorchServe is that of a hash."""
    try:
        body = json.loads(response.content)
    except ValueError:
        return response.status_code, response.content
    if isinstance(body, list):
        versions = [{**one, "workers": [sorted(worker) for worker in one["workers"]]} for one in body]
        body = sorted(versions, key=lambda one: one["modelVersion"])
    return response.status_code, body


@pytest.mark.parametrize(
    ("seed", "count", "worker_starts"),
    [(1, 300, 3), *(pytest.param(seed, 1000, 12, marks=pytest.mark.long) for seed in (2, 3))],
)
def test_both_servers_give_the_same_statuses_and_bodies(seed, count, worker_starts, store, tmp_path):
    properties = {"default_workers_per_model": None}
    differences, seen = [], Counter()
    with (
        deploy("torchserve", store, tmp_path, properties=properties) as stock,
        deploy("loadbay", store, tmp_path, properties=properties) as ours,
    ):
        calls = Calls(seed, stock, worker_starts)
        for number in range(count):
            api, method, route, options = calls.draw()
            old, new = (
                comparable(getattr(server, api)(method=method, route=route, timeout=60, **options))
                for server in (stock, ours)
            )
            seen[api, method, old[0]] += 1
            if old != new:
                differences.append(f"{number}: {method} {route} {options}\n  {old}\n  {new}")
    assert not differences, "\n".join(differences[:20])
    assert seen["infer", "POST", 200] >= 20, seen
    assert all(seen["manage", method, 200] for method in ("GET", "POST", "PUT", "DELETE")), seen
