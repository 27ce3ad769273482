import json

import pytest

from tests.support.archives import WARMUP, failure_of

ONE = [[1, 1]]


@pytest.fixture
def pair(archive):
    archive.scaler("double.pt", 2)
    archive.scaler("nested/triple.pt", 3)
    return archive


def test_without_a_config_each_file_is_a_tensor_model_named_by_its_stem(pair):
    client = pair.client()
    assert [client.post(name, json=ONE).json() for name in ("double", "triple")] == [[[2, 2]], [[3, 3]]]


@pytest.mark.parametrize(
    "naming",
    [
        {"json": ONE, "headers": {"x-MODEL": "triple"}},
        {"json": ONE, "headers": {"X-Amzn-SageMaker-Custom-Attributes": "trace=1,model=triple"}},
        {"data": {"model": "triple"}, "files": {"data": ("x.json", "[[1, 1]]", "application/json")}},
    ],
)
def test_model_may_be_named_outside_the_url(pair, naming):
    assert pair.client().post("", **naming).json() == [[3, 3]]


def test_unnamed_model_is_the_default_or_the_only_one_or_else_a_400(pair):
    reply = pair.client().post("", json=ONE)
    assert (reply.status_code, reply.json()["type"]) == (400, "BadRequest")
    assert "double, triple" in reply.json()["message"]
    pair.config("loadbay: {default: triple}")
    assert pair.client().post("", json=ONE).json() == [[3, 3]]
    pair.config("models: {only: {path: double.pt}}")
    assert pair.client().post("", json=ONE).json() == [[2, 2]]


@pytest.mark.parametrize("route", ["tripel", "_ready/tripel"])
def test_unknown_model_is_a_404_with_the_nearest_name(pair, route):
    reply = pair.client().post(route, json=ONE)
    assert (reply.status_code, reply.json()["type"]) == (404, "ModelNotFound")
    assert "Did you mean `triple`?" in reply.json()["message"]


def test_readiness_waits_for_required_models_only(pair):
    config = "models: {a: {path: double.pt}, b: {path: gone.pt, required: %s}}"
    pair.config(config % "false")
    client = pair.client()
    assert [client.get(route).status_code for route in ("_ready", "_ready/a", "_ready/b")] == [200, 200, 503]
    pair.config(config % "true")
    assert failure_of(pair.client().get("_ready"))["model"] == "b"


def test_lazy_model_is_idle_and_counts_as_ready_until_its_first_request(pair):
    pair.config("models: {a: {path: double.pt, load: lazy}}")
    client = pair.client()
    assert client.get("_status").json()["models"]["a"]["state"] == "idle"
    assert client.get("_ready").status_code == 200
    assert client.post("a", json=ONE).json() == [[2, 2]]
    assert client.get("_status").json()["models"]["a"]["state"] == "ready"


def test_report_says_which_models_are_unverified(pair):
    pair.config(f"models: {{a: {{path: double.pt}}, b: {{path: double.pt, warmup: {WARMUP}}}}}")
    report = pair.client().get("_status").json()
    assert [entry["warmup"] for entry in report["models"].values()] == ["unverified", "passed"]
    assert report["models"]["a"].items() >= {"backend": "torchscript", "device": "cpu", "bytes": 16}.items()
    assert report["workers"][0]["models"] == {"a": "ready", "b": "ready"}


def test_a_json_body_may_name_its_model(pair):
    pair.config("loadbay: {default: double}")
    client, named = pair.client(), {"model": "triple", "x": ONE}
    assert client.post("", json=named).json() == [[3, 3]]
    headers = {"Content-Type": "application/json; charset=utf-16le"}
    assert client.post("", json.dumps(named).encode("utf-16le"), headers=headers).json() == [[3, 3]]
    assert client.post("", b'{"\\u006dodel": "triple", "x": [[1, 1]]}').json() == [[3, 3]]
    assert client.post("double", json=named).json() == [[2, 2]]
    assert client.post("", json={"model": "tripel", "x": ONE}).status_code == 404


def test_a_default_class_gets_a_json_model_that_names_no_model(pair):
    (pair.folder / "cars.py").write_text(
        "from loadbay import Model\n\nclass Echo(Model):\n"
        "    def preprocess(self, request):\n        return request.json()\n"
    )
    pair.config(
        "loadbay: {default: cars}\nmodels: {cars: {class: 'cars:Echo'}, triple: {path: nested/triple.pt}}"
    )
    client = pair.client()
    assert client.post("", json={"model": "Focus"}).json() == {"model": "Focus"}
    assert client.post("", json={"model": "triple", "x": ONE}).json() == [[3, 3]]
