"""What reaches an existing handler, and which version of an archive answers."""

import json
import shutil

import pytest

from loadbay.api.router import Router
from loadbay.frontends.torchserve.rows import read_row
from tests.files.downloads.test_downloads import certificate, site  # noqa: F401
from tests.support.archives import Archive, entry_of, eventually

ECHO = """
def handle(rows, context):
    return rows and [
        {
            "version": context.manifest["model"]["modelVersion"],
            "path": context.get_request_header(index, "url_path"),
            "fields": {name: bytes(value).decode() for name, value in row.items()},
        }
        for index, row in enumerate(rows)
    ]
"""
CONFIG = """
loadbay: {default: fraud}
models:
  fraud: {path: one}
  next: {path: two.mar}
  rare: {path: three, load: lazy}
  spam: {path: spam, load: lazy}
  broken: {path: gone.mar, required: false}
  both: {split: {fraud: 1, next: 1}}
  double: {path: double.pt}
"""
ATTRIBUTE = "X-Amzn-SageMaker-Custom-Attributes"


def unpacked(archive, folder, name, version):
    described = {"modelName": name, "modelVersion": version, "handler": "echo.py"}
    archive.write(f"{folder}/MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": described}))
    archive.write(f"{folder}/echo.py", ECHO)
    return archive.folder / folder


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    archive = Archive(tmp_path_factory.mktemp("zoo"), [])
    unpacked(archive, "one", "fraud", "1.0")
    two = unpacked(archive, "two", "fraud", "2.0")
    shutil.move(shutil.make_archive(two, "zip", two), archive.folder / "two.mar")
    unpacked(archive, "three", "fraud", "beta")
    unpacked(archive, "spam", "spam", "4.0")
    archive.scaler("double.pt")
    archive.config(CONFIG)
    return archive


@pytest.fixture(scope="module")
def client(zoo):
    with zoo.client() as started:
        yield started


@pytest.mark.parametrize(
    ("route", "entry", "version", "path"),
    [
        ("fraud", "fraud", "1.0", ""),
        ("fraud/1.0", "fraud", "1.0", ""),
        ("fraud/1.0/top/2.0", "fraud", "1.0", "top/2.0"),
        ("fraud/2.0/top", "next", "2.0", "top"),
        ("fraud/beta", "rare", "beta", ""),
        ("both/1.0", "fraud", "1.0", ""),
        ("both/2.0", "next", "2.0", ""),
    ],
)
def test_a_name_is_followed_by_a_version_and_then_a_path(client, route, entry, version, path):
    reply = client.post(route, data=b"x")
    assert (reply.headers["X-Model"], reply.json()["version"], reply.json()["path"]) == (entry, version, path)


@pytest.mark.parametrize(
    "route",
    ["fraud/9.9", "fraud/1", "fraud/top", "fraud//1.0", "fraud/4.0", "spam/1.0", "both/9", "double/1.0"],
)
def test_a_version_that_is_not_served_is_404_and_loads_nothing(client, route):
    reply = client.post(route, data=b"x")
    assert (reply.status_code, reply.json()["type"]) == (404, "ModelNotFound")
    assert entry_of(client, "spam")["state"] == "idle"


def test_an_archive_that_cannot_be_read_gives_its_failure_for_any_version(client):
    assert client.post("broken/2.0", data=b"x").json()["type"] == "ModelLoadFailure"


def test_an_idle_archive_has_the_version_that_it_would_load(archive):
    unpacked(archive, "one", "fraud", "1.0")
    archive.config("models: {fraud: {path: one, load: lazy}}")
    client = archive.client()
    assert "Its versions are: 1.0." in client.post("fraud/2.0", data=b"x").json()["message"]
    unpacked(archive, "one", "fraud", "2.0")
    assert client.post("fraud/1.0", data=b"x").status_code == 404
    assert client.post("fraud/2.0", data=b"x").json()["version"] == "2.0"


def test_a_refused_replacement_leaves_the_version_that_serves(archive):
    unpacked(archive, "one", "fraud", "1.0")
    archive.config("models: {fraud: {path: one}}")
    client = archive.client()
    assert client.post("fraud/1.0", data=b"x").status_code == 200
    unpacked(archive, "two", "fraud", "2.0")
    archive.write("two/echo.py", f"{ECHO}\nraise ValueError('Not this one.')")
    shutil.move(archive.folder / "one", archive.folder / "old")
    shutil.move(archive.folder / "two", archive.folder / "one")
    eventually(lambda: "Not this one." in str(entry_of(client, "fraud")["failures"]))
    assert client.post("fraud/2.0", data=b"x").status_code == 404
    assert client.post("fraud/1.0", data=b"x").json()["version"] == "1.0"


def test_a_remote_archive_is_fetched_before_its_version_is_judged(archive, zoo, site):  # noqa: F811
    shutil.copy(zoo.folder / "two.mar", site.files.folder)
    archive.config(f"models: {{fraud: {{path: '{site.url}/two.mar', load: lazy}}}}")
    client = archive.client()
    assert client.post("fraud/9.9", data=b"x").json()["type"] == "ModelLoading"
    eventually(lambda: client.post("fraud/9.9", data=b"x").status_code == 404, seconds=20)
    assert client.post("fraud/2.0", data=b"x").json()["version"] == "2.0"


@pytest.mark.parametrize(
    ("route", "headers", "value", "entry"),
    [
        ("", {}, "large", "fraud"),
        ("", {}, "fraud", "fraud"),
        ("", {}, "next/large", "fraud"),
        ("", {}, " ", "fraud"),
        ("next", {}, "double", "next"),
        ("", {"X-Model": "next"}, "double", "next"),
        ("", {ATTRIBUTE: "model=next"}, "large", "next"),
        ("", {ATTRIBUTE: "model=next"}, "", "next"),
    ],
)
def test_a_model_field_that_chose_nothing_reaches_the_handler(client, route, headers, value, entry):
    fields = {"model": value, "model_name": "double", "data": "x"}
    reply = client.post(route, files=fields, headers=headers)
    assert (reply.headers["X-Model"], reply.json()["fields"]) == (entry, fields)


def test_a_model_field_that_chose_the_handler_is_taken(client):
    reply = client.post(files={"model": "next", "data": "x"})
    assert (reply.headers["X-Model"], reply.json()["fields"]) == ("next", {"data": "x"})


def test_an_unknown_name_is_404_where_no_handler_would_get_it(client):
    assert client.post(files={"model": "large"}, headers={ATTRIBUTE: "model=double"}).status_code == 404
    assert client.post(data=b"x", headers={"X-Model": "large"}).status_code == 404


def routed(client, envelope, row, properties):
    """The entry that a row goes to under this `service_envelope`, and the fields that its handler gets."""
    name, pending = Router(client._engine, envelope, "1.0").route(read_row(row, properties, "id")[0], str)
    return name, {one["name"]: one["value"] for one in pending.job.request.message.as_read()["parameters"]}


def test_a_grpc_field_is_treated_as_a_forms(client):
    row = {"model": b"\xff\x00", "data": b"x"}
    assert routed(client, None, row, {}) == ("fraud", row)
    assert routed(client, None, {**row, "model": b"next"}, {}) == ("next", {"data": b"x"})


@pytest.mark.parametrize(("named", "entry"), [("large", "fraud"), ("fraud", "fraud"), ("next", "next")])
def test_a_json_model_is_treated_as_a_forms(client, named, entry):
    body, kind = b'{"model":  "%b", "a": 1}' % named.encode(), {"content-type": "application/json"}
    name, fields = routed(client, None, {"body": body}, {**kind, "body": kind})
    assert (name, fields["body"]) == (entry, {"a": 1} if named == "next" else json.loads(body))


def instances(model=None):
    return {"instances": [1], "parameters": {"model": model} if model else {}}


def tensors(*model):
    named = [{"name": "model", "datatype": "BYTES", "shape": [1], "data": [one]} for one in model]
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}, *named]}


@pytest.mark.parametrize(
    ("envelope", "route", "sent", "entry", "seen"),
    [
        ("json", "", instances("large"), "fraud", instances("large")),
        ("json", "", instances("fraud"), "fraud", instances("fraud")),
        ("json", "", instances({"size": 3}), "fraud", instances({"size": 3})),
        ("json", "next", instances("fraud"), "next", instances("fraud")),
        ("json", "next", instances(3), "next", instances(3)),
        ("json", "", instances("next"), "next", instances()),
        ("kservev2", "", tensors("large"), "fraud", tensors("large")),
        ("kservev2", "next", tensors("fraud"), "next", tensors("fraud")),
        ("kservev2", "", tensors("next"), "next", tensors()),
        ("kservev2", "", tensors("fraud"), "fraud", tensors()),
    ],
)
def test_an_envelope_keeps_a_model_that_chose_nothing(client, envelope, route, sent, entry, seen):
    kind = {"content-type": "application/json"}
    properties = {**kind, "body": kind, "url_path": route}
    for body in (json.dumps(sent).encode(), json.loads(json.dumps(sent))):
        assert routed(client, envelope, {"body": body}, properties) == (entry, {"body": seen})
