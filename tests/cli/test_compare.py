import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from loadbay.cli import app
from loadbay.cli.body_differences import Tolerance, differences
from loadbay.cli.recorded_requests import read_requests

ONE = '{"model": "fraud", "json": [1, 2]}\n'


class Answering(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.seen.append((self.command, self.path, self.headers["Content-Type"], body))
        self.server.keys.append(self.headers["Authorization"])
        status, answer = self.server.answer
        if status:
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(answer.encode())

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def answering():
    with HTTPServer(("127.0.0.1", 0), Answering) as server:
        server.seen, server.keys, server.answer = [], [], (200, "{}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def old():
    with answering() as server:
        yield server


@pytest.fixture
def new():
    with answering() as server:
        yield server


@pytest.fixture
def compare(old, new, tmp_path):
    def run(source=ONE, *options):
        if isinstance(source, str):
            (tmp_path / "requests.jsonl").write_text(source)
            source = tmp_path / "requests.jsonl"
        urls = [f"http://127.0.0.1:{old.server_port}/", f"127.0.0.1:{new.server_port}"]
        return CliRunner().invoke(app, ["compare", *urls, str(source), *options])

    return run


@pytest.mark.parametrize(
    ("before", "after", "options", "said"),
    [
        ('{"a": 0.5, "b": [1, NaN]}', '{"b":[1.0,NaN],"a":0.500001}', [], None),
        ("[0.5]", "[0.51]", [], "body[0]: 0.5 -> 0.51"),
        ("[0.5]", "[0.51]", ["--rtol", "0.1"], None),
        ("[0.0]", "[0.01]", ["--atol", "0.1"], None),
        ("[1000000]", "[1000001]", [], "1000000 -> 1000001"),
        ("[true]", "[1]", [], "true -> 1"),
        ("[NaN]", "[1.0]", [], "NaN -> 1.0"),
        ("[1, 2]", "[1]", [], "length of body: 2 -> 1"),
        ('{"a": null}', "{}", [], "body.a: null -> (absent)"),
        ('[{"id": 1}]', '[{"id": 2}]', ["--ignore", "id"], None),
        ("x" * 900 + "cat", "x" * 900 + "dog", [], "xdog"),
        ("cat", "\x1b[2J\n", [], "cat -> \\x1b[2J\\n"),
    ],
)
def test_bodies_are_compared_by_value(compare, old, new, before, after, options, said):
    old.answer, new.answer = (200, before), (200, after)
    result = compare(ONE, *options)
    assert result.exit_code == (1 if said else 0), result.output
    assert (said or "1 the same, 0 different") in result.output
    assert "old: median" in result.output and "new: median" in result.output


@pytest.mark.parametrize(("status", "said"), [(503, "503"), (302, "302"), (None, "no answer")])
def test_another_status_is_a_difference(compare, new, status, said):
    new.answer = (status, "{}")
    result = compare()
    assert (result.exit_code, len(new.seen)) == (1, 1)
    assert "requests.jsonl:1  POST /predictions/fraud" in result.output
    assert f"status: 200 -> {said}" in result.output


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ((404, "{}"), "refused every request"),
        ((None, ""), "1 different"),
        ((400, "Token Authorization failed"), "needs a key"),
    ],
)
def test_failing_alike_does_not_pass(compare, old, new, answer, said):
    old.answer = new.answer = answer
    result = compare()
    assert result.exit_code == 1 and said in result.output


def test_each_form_of_line_reaches_both_servers(compare, old, new, tmp_path):
    (tmp_path / "cat.JPG").write_bytes(b"\xff\xd8")
    lines = [
        {"model": "fraud/2.0", "body": "é"},
        {"url": "https://old.invalid/ping?a=b c", "headers": {"Authorization": "Bearer recorded"}},
        {"path": "/explanations/a", "method": "put", "file": "cat.JPG"},
        {"model": "a", "body": "a=1", "headers": {"content-type": "text/csv", "Content-Length": "99"}},
    ]
    assert compare("\n".join(map(json.dumps, lines))).exit_code == 0
    assert old.seen == new.seen
    assert old.seen == [
        ("POST", "/predictions/fraud/2.0", "text/plain", "é".encode()),
        ("GET", "/ping?a=b%20c", None, b""),
        ("PUT", "/explanations/a", "image/jpeg", b"\xff\xd8"),
        ("POST", "/predictions/a", "text/csv", b"a=1"),
    ]
    assert old.keys == [None] * 4


def test_a_folders_paths_name_the_model_or_the_route(compare, new, tmp_path):
    for name in ("a/1.json", "a/2.0/x", "a/.DS_Store", "a/Thumbs.db", "v1/models/a:predict/1.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("1")
    assert compare(tmp_path).exit_code == 0
    assert [seen[1:3] for seen in new.seen] == [
        ("/predictions/a", "application/json"),
        ("/predictions/a/2.0", "application/octet-stream"),
        ("/v1/models/a:predict", "text/plain"),
    ]


def test_each_server_gets_its_own_key_and_none_is_printed(compare, old, new, tmp_path):
    keys = tmp_path / "key_file.json"
    keys.write_text(json.dumps({"inference": {"key": "secret1"}, "management": {"key": "secret2"}}))
    old.answer, new.answer = (200, '{"secret1": 1}'), (200, json.dumps({"a": "x" * 153 + 'secret"3'}))
    result = compare(ONE + '{"path": "/models"}', "--old-key", str(keys), "--new-key", 'secret"3')
    assert (old.keys, new.keys) == (["Bearer secret1", "Bearer secret2"], ['Bearer secret"3'] * 2)
    assert "2 different" in result.output and "secr" not in result.output


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("{", "one request on each line"),
        ("[1]", "is an object"),
        ('{"model": "a", "bdy": "x"}', "Did you mean `body`?"),
        ('{"model": "a", "body": {}}', "Use `json`"),
        ('{"json": 1}', "Give one of"),
        ('{"model": "a", "json": 1, "body": ""}', "only one of"),
        ('{"model": "a", "file": "absent"}', "There is no file"),
        ('{"path": "ping"}', "begins with /"),
        ('{"path": "/token?type=inference"}', "not replayed"),
        ('{"model": "a", "headers": {"a": "b\\r\\nc: d"}}', "on one line"),
    ],
)
def test_a_bad_line_is_named_before_anything_is_sent(compare, old, line, said):
    result = compare(ONE + line)
    assert (result.exit_code, old.seen) == (1, [])
    assert "requests.jsonl:2: " in result.output and said in result.output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_requests(tmp_path, encoding):
    (tmp_path / "r").write_bytes('{"model": "a", "body": "é\u2028"}\r\n\r\n'.encode(encoding))
    assert [one.body for one in read_requests(tmp_path / "r")] == ["é\u2028".encode()]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


@given(VALUES)
def test_layout_is_no_difference_but_nesting_is(value):
    exact, plain = Tolerance(0, 0), json.dumps(value).encode()
    assert not differences(plain, json.dumps(value, indent=2, sort_keys=True).encode(), exact)
    assert differences(plain, json.dumps([value]).encode(), exact)
