"""Bodies, limits, keys and TLS, on real sockets."""

import hashlib
import io
import json
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from loadbay.cli import app
from loadbay.frontends.server.bodies import read_call
from loadbay.frontends.server.http_request import HttpRequest
from loadbay.model import BadRequest, Headers
from tests.support.archives import Archive
from tests.support.own_server import serve_own

KEY = "a-long-and-secret-key"
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
ECHO = """
    class Echo(Model):
        def preprocess(self, request):
            files = {name: value.decode() for name, value in request.files.items()}
            return {"body": request.body.decode(), "files": files, "headers": dict(request.headers)}
"""
# The frontend of the open server has little patience, so that its limits are quick to meet.
IMPATIENT = """
import sys
if "serve" in sys.orig_argv:
    import functools
    from loadbay.frontends.server import limits
    limits.Limits = functools.partial(limits.Limits, read_seconds=1)
"""


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    archive = Archive(tmp_path_factory.mktemp("http") / "zoo")
    archive.scaler("double.pt")
    archive.classes(ECHO)
    archive.config("models: {double: {path: double.pt}, echo: {class: 'mine:Echo'}}")
    return archive.folder


@pytest.fixture(scope="module")
def server(zoo):
    site = Archive(zoo.parent / "site").write("sitecustomize.py", IMPATIENT).parent
    env = {"PYTHONPATH": ":".join([str(site), *filter(None, sys.path)])}
    with serve_own(zoo, zoo.parent, "--max-size", "1", env=env) as server:
        yield server


@pytest.fixture(scope="module")
def guarded(zoo):
    """With keys and TLS."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    certificate, key, keys = (zoo.with_name(name) for name in ("cert.pem", "key.pem", "keys.yaml"))
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    keys.write_text(f"web: {{sha256: {hashlib.sha256(b'other').hexdigest()}}}")
    flags = ["--keys", keys, "--tls-cert", certificate, "--tls-key", key]
    with serve_own(zoo, zoo.parent, *flags, key=KEY) as server:
        server.ask = lambda url, method="GET", **more: requests.request(
            method, url, verify=certificate, **more
        )
        yield server


@contextmanager
def connection(server):
    with socket.create_connection(("127.0.0.1", urlsplit(server.inference).port), timeout=30) as connected:
        yield connected


def raw(server, sent):
    """The status and the error's type, from a server that then closes the connection."""
    with connection(server) as connected:
        connected.sendall(sent)
        head, _, body = connected.makefile("rb").read().partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)["type"]


def test_curls_default_type_is_passed_over_where_the_body_is_no_form(server):
    assert server.post("double", data="[[1, 2]]", headers=FORM).json() == [[2, 4]]
    np.save(npy := io.BytesIO(), np.float32([[1, 2]]))
    reply = server.post("double", data=npy.getvalue(), headers=FORM)
    assert np.load(io.BytesIO(reply.content)).tolist() == [[2, 4]]
    for text in ("1 + 1 = 2 & 50% more", "plain", '{"a": "b=c"}'):
        assert server.post("echo", data=text, headers=FORM).json()["body"] == text
    assert server.post("echo", data="data=a+b%21", headers=FORM).json()["body"] == "a b!"


def test_a_form_keeps_every_field(server):
    files = [("data", ("a.txt", "1")), ("data", ("b.txt", "2")), ("more", (None, "é"))]
    assert server.post("echo", files=files).json()["files"] == {"data#1": "1", "data": "2", "more": "é"}


@given(
    st.dictionaries(st.text("abcé _", min_size=1, max_size=5), st.binary(max_size=50), min_size=1), st.data()
)
def test_a_multipart_form_is_read_whole_or_refused(fields, data):
    prepared = requests.Request("POST", "http://host", files=fields).prepare()
    headers = dict(prepared.headers)

    def read(body):
        return read_call(HttpRequest("POST", [], b"", headers, Headers(headers), body), 1024).fields

    assert {name: one.content for name, one in read(prepared.body).items()} == fields
    with pytest.raises(BadRequest):
        read(prepared.body[: data.draw(st.integers(0, len(prepared.body) - 5))])


def test_a_form_of_too_many_fields_is_refused(server):
    for sent in (
        {"data": {f"a{n}": "1" for n in range(1025)}},
        {"files": {f"a{n}": "1" for n in range(1025)}},
    ):
        assert "1,024 fields" in server.post("echo", **sent).json()["message"]


def test_an_oversize_body_gets_413_with_or_without_its_length(server):
    for body in (bytes(2 << 20), (bytes(1 << 16) for _ in range(32))):
        reply = server.post("echo", data=body)
        assert (reply.status_code, reply.json()["type"]) == (413, "RequestTooLarge")


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (b"", (408, "RequestTimeout")),
        (b"POST /predictions/echo HTTP/1.1\r\nHost: a", (408, "RequestTimeout")),
        (b"POST /predictions/echo HTTP/1.1\r\nContent-Length: 9\r\n\r\nabc", (408, "RequestTimeout")),
        (b"GET /ping HTTP/1.1\r\nA: " + b"a" * 70_000, (431, "HeadersTooLarge")),
        (b"GET /ping HTTP/1.1\r\nA: " + b"a" * 70_000 + b"\r\n\r\n", (431, "HeadersTooLarge")),
        (b"not http\r\n\r\n", (400, "BadRequest")),
    ],
    ids=["idle", "slow head", "slow body", "endless head", "long head", "not HTTP"],
)
def test_a_slow_or_malformed_request_gets_a_clear_status(server, sent, expected):
    assert raw(server, sent) == expected


def test_pipelined_requests_are_answered_in_order(server):
    def request(text, more=b""):
        return b"POST /predictions/echo HTTP/1.1\r\n%bContent-Length: 3\r\n\r\n%b" % (more, text)

    with connection(server) as connected:
        connected.sendall(request(b"one") + request(b"two", b"Connection: close\r\n"))
        answers = connected.makefile("rb").read()
    assert 0 < answers.index(b'"body":"one"') < answers.index(b'"body":"two"')


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/predictions/echo", {"Origin": "https://example.com"}, 403),
        ("/predictions/echo", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
        ("/_status", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "script"}, 403),
        ("/_status", {"User-Agent": "Mozilla/5.0", "Host": "example.com:8080"}, 403),
        ("/_status", {"Host": "behind-a-proxy"}, 200),
        ("/_ui", {"User-Agent": "Mozilla/5.0", "Sec-Fetch-Site": "none"}, 200),
        ("/_ui", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
    ],
)
def test_without_a_key_a_web_page_cannot_call(server, path, headers, status):
    assert requests.get(server.inference + path, headers=headers).status_code == status


def test_every_port_needs_a_key_and_probes_do_not(guarded):
    for url in (f"{guarded.base}/_status", f"{guarded.management}/models", f"{guarded.metrics}/metrics"):
        keys = ["", "Bearer wrong", f"Bearer {KEY}", "bearer other"]
        assert [guarded.ask(url, headers={"Authorization": key}).status_code for key in keys] == [
            401,
            401,
            200,
            200,
        ]
    for url in (f"{guarded.inference}/ping", f"{guarded.inference}/_ready", f"{guarded.base}/_ready/double"):
        assert guarded.ask(url).status_code == 200
    assert "double" not in guarded.ask(f"{guarded.inference}/_ready/absent").text
    assert guarded.ask(f"{guarded.inference}/predictions/echo/1.0/_ready").status_code in (401, 404)


def test_a_browsers_password_opens_the_page_alone(guarded):
    assert guarded.ask(f"{guarded.base}/_ui").headers["WWW-Authenticate"].startswith("Basic")
    assert guarded.ask(f"{guarded.base}/_ui", auth=("", KEY)).status_code == 200
    assert guarded.ask(f"{guarded.base}/echo", "POST", auth=("", KEY)).status_code == 401


def test_neither_a_model_nor_the_log_sees_a_key(guarded):
    reply = guarded.ask(f"{guarded.base}/echo", "POST", data="x", headers={"Authorization": "Bearer other"})
    assert reply.json()["headers"]["authorization"] == "Client web"
    [worker] = guarded.ask(f"{guarded.base}/_status", auth=("", KEY)).json()["workers"]
    with open(f"/proc/{worker['pid']}/environ") as variables:  # noqa: PTH123
        assert KEY not in variables.read() + guarded.log() + guarded.output()


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--host", "0.0.0.0"], "needs a key"),
        (["--tls-cert", __file__], "both --tls-cert and --tls-key"),
        (["--tls-cert", __file__, "--tls-key", __file__], "not a PEM certificate"),
        (["--frontend", "torchserve", "--no-key"], "only --port"),
    ],
)
def test_an_unsafe_or_incomplete_command_starts_nothing(zoo, flags, says):
    result = CliRunner().invoke(app, ["serve", str(zoo), "--port", "0", *flags], env={"LOADBAY_KEY": ""})
    assert (result.exit_code, says in " ".join(result.output.split())) == (1, True), result.output


def test_the_management_api_lists_and_describes_the_archive_and_its_models(guarded):
    def get(route):
        return guarded.ask(f"{guarded.management}/{route}", headers={"Authorization": f"Bearer {KEY}"})

    archive, *models = get("models").json()["models"]
    assert {
        "modelName": "double",
        "modelUrl": archive["modelName"],
        "archive": archive["modelName"],
    } in models
    assert (
        "double"
        in get(f"models/{archive['modelName']}?customized=true").json()[0]["customizedMetadata"]["models"]
    )
    assert get("models/double?customized=true").json()[0]["customizedMetadata"]["state"] == "ready"
    assert get("models/absent").json()["type"] == "ModelNotFoundException"
