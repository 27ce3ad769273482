from collections import Counter
from functools import partial
from itertools import count

import pytest

from tests.support.archives import eventually
from tests.support.deployments import OPEN, deploy, write_mar
from tests.support.traffic import traffic

HANDLER = """
def handle(rows, context):
    version = context.manifest["model"]["modelVersion"]
    return rows and [f"{context.model_name} {version} {row['body']}" for row in rows]
"""
STEADY = {"fraud": "fraud 1.0", "fraud/1.0": "fraud 1.0", "other": "other 1.0"}


@pytest.mark.parametrize("rounds", [10, pytest.param(200, marks=pytest.mark.long)])
def test_registering_scaling_and_unregistering_lose_no_other_request(rounds, tmp_path):
    store, numbers = tmp_path / "store", count()
    for name, version in [("fraud", "1.0"), ("fraud", "2.0"), ("other", "1.0"), ("guest", "1.0")]:
        write_mar(store / f"{name}-{version}.mar", HANDLER, name=name, version=version)

    with deploy("loadbay", store, tmp_path, *OPEN, "--models", "fraud-1.0.mar", "other-1.0.mar") as server:

        def ask(route, model):
            number = next(numbers)
            answer = server.infer(f"predictions/{route}", json=number)
            is_right = (answer.status_code, answer.text) == (200, f"{model} {number}")
            return "right" if is_right else f"{answer.status_code} {answer.text}"

        def change(method, route):
            answer = server.manage(method, route)
            assert answer.status_code == 200, f"{method} {route}: {answer.text}"

        with traffic(*(partial(ask, *pair) for pair in STEADY.items())) as results:
            eventually(lambda: all(results))
            for turn in range(rounds):
                name, version = ("guest", "1.0") if turn % 2 else ("fraud", "2.0")
                change("POST", f"models?url={name}-{version}.mar&initial_workers=1")
                change("PUT", f"models/{name}/{version}?min_worker=2&synchronous=true")
                assert ask(f"{name}/{version}", f"{name} {version}") == "right"
                change("DELETE", f"models/{name}/{version}")

    print(f"{sum(map(len, results))} requests")
    for outcomes in results:
        assert set(outcomes) == {"right"}, Counter(outcomes)
        assert len(outcomes) > rounds
