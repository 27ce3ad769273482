import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest
from typer.testing import CliRunner

from loadbay.cli import app
from loadbay.cli.ports import Ports
from loadbay.failures import Failure, Kind
from tests.support.own_server import serve_own


def report(state, *failures):
    return {
        "state": state,
        "failures": [],
        "workers": [{"pid": 7, "state": state, "models": {"a": state}}],
        "models": {"a": {"state": state, "required": True, "failures": [one.to_dict() for one in failures]}},
    }


@pytest.fixture
def status():
    """Runs the command against a server that gives these (code, body) answers in turn."""
    queue = []

    class Answers(BaseHTTPRequestHandler):
        def do_GET(self):
            code, body = queue.pop(0) if self.path == "/predictions/zoo/1.0/_status" else (404, {})
            self.send_response(code)
            if code == 302:
                self.send_header("Location", self.path)
            self.end_headers()
            self.wfile.write(
                json.dumps(body).replace("SENT", self.headers["Authorization"] or "none").encode()
            )

        def log_message(self, *_):
            pass

    def run(answers, *options, url="http://{}/predictions/zoo/1.0"):
        queue.extend(answers)
        return CliRunner().invoke(app, ["status", url.format(f"127.0.0.1:{server.server_port}"), *options])

    with HTTPServer(("127.0.0.1", 0), Answers) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield run
        server.shutdown()


@pytest.mark.parametrize(("state", "code"), [("ready", 0), ("loading", 1), ("failed", 1)])
def test_the_exit_status_is_readiness(status, state, code):
    result = status([(200, report(state))], "--json")
    assert (result.exit_code, json.loads(result.stdout)) == (code, report(state))


@pytest.mark.parametrize("url", ["{}/predictions/zoo/1.0/", "http://{}/predictions/zoo/1.0/_status"])
def test_the_url_may_be_typed_in_other_ways(status, url):
    assert status([(200, report("ready"))], url=url).exit_code == 0


def test_a_url_without_a_version_is_bad_usage(status):
    assert status([], url="http://{}/predictions/zoo").exit_code == 2


def test_a_bare_url_of_torchserve_ends_the_wait_and_asks_for_the_archive(status):
    assert "add /predictions/ARCHIVE/VERSION" in status([], "--wait", url="http://{}").output


@pytest.mark.parametrize("key", [None, "s3cret"])
def test_the_own_server_is_asked_by_any_url_or_none_with_its_one_key(archive, tmp_path, monkeypatch, key):
    def run(*arguments):
        return CliRunner().invoke(app, ["status", "--wait", "--json", *arguments])

    archive.scaler("double.pt")
    monkeypatch.delenv("LOADBAY_KEY", raising=False)
    with serve_own(archive.folder, tmp_path, key=key) as server:
        ports = Ports(urlsplit(server.inference).port, urlsplit(server.management).port)
        monkeypatch.setattr(Ports, "starting_at", lambda _: ports)
        for url in ([], [server.base], [server.inference], [f"localhost:{ports.inference}/_status"]):
            result = run(*url, *(["--key", key] if key else []))
            assert (result.exit_code, json.loads(result.stdout)["models"]["double"]["state"]) == (0, "ready")
            if key:
                assert "needs a key. Give it with --key" in run(*url).output
                assert "refused the key." in run(*url, "--key", "wrong").output


def test_wait_outlasts_a_server_that_is_starting_and_loading(status):
    assert status([(404, {}), (200, report("loading")), (200, report("ready"))], "--wait").exit_code == 0


def test_a_refused_token_ends_the_wait_and_points_to_local(status):
    result = status([(400, {"message": "Token Authorization failed."})], "--wait")
    assert result.exit_code == 1
    assert "--local" in result.output


def test_another_handlers_answer_is_not_taken_for_a_report(status):
    assert "did not answer with a loadbay report" in status([(200, [0.5])]).output


def test_users_text_is_neither_markup_nor_control_codes(status):
    failure = Failure(Kind.UNKNOWN, "[/red] :smile: \x1b[2J")
    assert r"[/red] :smile: \x1b[2J" in status([(200, report("failed", failure))]).output


def key_file(tmp_path, expires="2999-01-01T00:00:00.123456789Z", encoding="utf-8"):
    keys = {"inference": {"key": "-s3cret_", "expiration time": expires}}
    (path := tmp_path / "key_file.json").write_text(json.dumps(keys), encoding=encoding)
    return str(path)


@pytest.mark.parametrize("typed", ["-s3cret_", " -s3cret_\r\n", "bearer -s3cret_", "utf-8", "utf-8-sig"])
def test_the_key_is_sent_however_it_was_saved_and_an_echo_of_it_is_hidden(status, tmp_path, typed):
    given = key_file(tmp_path, encoding=typed) if typed.startswith("utf") else typed
    assert 'answered 500: "Bearer ***"' in status([(500, "SENT")], "--key", given).output


def test_the_key_does_not_follow_a_redirect(status):
    assert 'answered 500: "none"' in status([(302, {}), (500, "SENT")], "--key", "s3cret").output


def test_an_expired_key_is_told_from_a_wrong_one(status, tmp_path):
    refusal = [(400, {"message": "Token Authorization failed."})]
    assert "which is wrong." in status(refusal, "--key", key_file(tmp_path)).output
    expired = status(refusal, "--key", key_file(tmp_path, "2020-02-03T04:05:06Z")).output
    assert "expired at 2020-02-03 04:05:06 UTC" in expired


@pytest.mark.parametrize("content", ["s3cret", '["s3cret"]', '{"inference": "s3cret"}', '{"API": {}}'])
def test_another_file_is_named_and_not_quoted(status, tmp_path, content):
    (path := tmp_path / "keys").write_text(content)
    printed = status([], "--key", str(path)).output
    assert ("is not TorchServe's key_file.json" in printed, "s3cret" in printed) == (True, False)


@pytest.mark.parametrize("typed", ["s3cret two", "s3cret\nHost: x", "s3creté"])
def test_what_cannot_be_a_key_is_neither_sent_nor_printed(status, typed):
    printed = status([], "--key", typed).output
    assert ("character that no key has" in printed, "s3cret" in printed) == (True, False)


def test_the_table_of_many_models_is_cut_and_begins_with_the_failed_ones(status):
    many = report("idle") | {"state": "degraded"}
    many["models"] = {f"m{n}": many["models"]["a"] for n in range(1500)}
    many["models"]["last"] = report("failed")["models"]["a"]
    lines = status([(200, many)]).output.strip().splitlines()
    assert lines[2].split() == ["last", "failed"]
    assert (len(lines), lines[-1]) == (103, "and 1,401 more, which `loadbay status --json` lists")
