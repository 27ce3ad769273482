"""A TorchServe deployment under `loadbay serve`. The statuses and bodies here are TorchServe's."""

import json
import re
import shutil
import stat
import subprocess
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
import requests
import torch
from typer.testing import CliRunner

from loadbay.cli import app
from loadbay.cli.ports import Ports
from tests.support.archives import eventually
from tests.support.deployments import OPEN, Deployment, deploy, write_mar

ECHO = """
    import os, time

    def handle(rows, context):
        if not rows:
            return None
        if context.get_request_header(0, "describe") == "True":
            return [{"labels": 3}]
        while os.path.exists(context.get_request_header(0, "X-Wait-While") or ""):
            open(context.get_request_header(0, "X-Wait-While") + ".seen", "w").close()
            time.sleep(0.01)
        return [
            {
                "name": context.model_name,
                "version": context.manifest["model"]["modelVersion"],
                "row": {name: repr(value) for name, value in row.items()},
                "headers": context.get_all_request_header(index),
                "id": context.get_request_id(index),
                "batch": len(rows),
                "secret": os.environ.get("MY_SECRET"),
            }
            for index, row in enumerate(rows)
        ]

    def other(rows, context):
        return rows and ["other" for _ in rows]
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("deployment") / "store"
    write_mar(store / "echo.mar", ECHO)
    write_mar(store / "echo2.mar", ECHO, name="echo", version="2.0")
    write_mar(store / "narrow.mar", ECHO, config="jobQueueSize: 1")
    write_mar(store / "hasty.mar", ECHO, config="clientTimeoutInMills: 200")
    write_mar(store / "broken.mar", "import no_such_package\ndef handle(rows, context): ...")
    write_mar(store / "escaping.mar", ECHO, files={"../../escaped.txt": "out"})
    return store


@pytest.fixture(scope="module")
def web(store):
    """A local site with an archive under /ok/ and under /other/. It notes each path that it is asked for."""
    root, asked = store.parent / "web", []
    for folder in ("ok", "other"):
        write_mar(root / folder / "fetched.mar", ECHO)

    class Files(SimpleHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if self.path != "/ok/moved.mar":
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", "/other/fetched.mar")
            return self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=root)) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}", asked
        site.shutdown()


@pytest.fixture(scope="module")
def server(store, web):
    properties = {
        "allowed_urls": f"{web[0]}/ok/.*",
        "cors_allowed_origin": "https://shop.example",
        "blacklist_env_vars": ".*SECRET",
        "models": json.dumps({"echo": {"1.0": {"batchSize": 2, "maxBatchDelay": 1}}}),
    }
    flags, env = [*OPEN, "--models", "echo.mar"], {"MY_SECRET": "hidden"}
    with deploy("loadbay", store, store.parent, *flags, properties=properties, env=env) as server:
        yield server


def said(reply):
    return reply.status_code, reply.json().get("status") or reply.json()["type"]


def test_a_startup_model_answers_with_the_settings_of_the_models_block(server):
    reply = server.infer("predictions/echo", json=[1])
    assert reply.json()["name"] == "echo"
    assert reply.json()["id"] == reply.headers["x-request-id"]
    assert reply.json()["secret"] is None
    assert reply.headers["access-control-allow-origin"] == "https://shop.example"
    [described] = server.manage("GET", "models/echo?customized=true").json()
    assert (described["batchSize"], described["loadedAtStartup"]) == (2, True)
    assert described["customizedMetadata"] == {"labels": 3}
    assert server.infer("ping", "GET").text == '{\n  "status": "Healthy"\n}\n'
    assert server.log().count("concern only the JVM") == 1


@pytest.mark.parametrize(
    ("route", "sent", "row"),
    [
        ("predictions/echo?a=1", {"json": {"x": 1}}, {"body": "{'x': 1}"}),
        ("predictions/echo/1.0", {"data": b"[1]"}, {"body": "bytearray(b'[1]')"}),
        ("echo/predict", {"data": "hi", "headers": {"Content-Type": "text/plain"}}, {"body": "'hi'"}),
        ("invocations?a=1", {"json": 2}, {"a": "bytearray(b'1')", "body": "2"}),
        ("models/echo/invoke", {"data": [("a", "1"), ("a", "2")]}, {"a": "bytearray(b'2')"}),
        ("v1/models/echo:predict", {"files": {"f": ("f", "[3]", "application/json")}}, {"f": "[3]"}),
        ("v2/models/echo/infer", {"json": {"model": "m"}}, {"body": "{'model': 'm'}"}),
    ],
)
def test_rows_are_built_as_torchserve_builds_them(server, route, sent, row):
    assert server.infer(route, **sent).json()["row"] == row


def test_a_clients_id_comes_back_and_is_in_the_access_log(server):
    reply = server.infer("predictions/echo", json=[1], headers={"X-Request-ID": "mine"})
    assert reply.raw.headers.getlist("x-request-id") == ["mine"]
    file = server.home / "logs/access.log"
    line = eventually(lambda: file.exists() and re.search(r'.*"mine".*', file.read_text()), 10)
    assert (
        json.loads(line[0]).items()
        >= {"path": "/predictions/echo", "model": "echo-1.0", "status": 200}.items()
    )


def test_a_handler_sees_the_rest_of_the_url(server):
    headers = server.infer("explanations/echo/1.0/a/b", data="x").json()["headers"]
    assert (headers["url_path"], headers["explain"]) == ("a/b", "True")


def test_a_version_is_registered_scaled_made_the_default_and_unregistered(server):
    manage = server.manage
    assert manage("POST", "models?url=echo.mar&model_name=m").ok
    zero = manage("POST", "models", json={"url": "echo2.mar", "model_name": "m", "initial_workers": 0})
    assert "registered with 0 initial workers" in zero.json()["status"]
    assert said(server.infer("predictions/m/2.0")) == (503, "ServiceUnavailableException")
    assert said(manage("POST", "models?url=echo.mar&model_name=m")) == (409, "ConflictStatusException")
    for count in (2, 1):
        scaled = manage("PUT", f"models/m/2.0?min_worker={count}&synchronous=true")
        assert said(scaled) == (200, f"Workers scaled to {count} for model: m, version: 2.0")
        workers = manage("GET", "models/m/2.0").json()[0]["workers"]
        assert [psutil.pid_exists(one["pid"]) and one["status"] for one in workers] == ["READY"] * count
    assert server.infer("predictions/m").json()["version"] == "1.0"
    assert manage("PUT", "models/m/2.0/set-default").ok
    assert server.infer("predictions/m").json()["version"] == "2.0"
    assert said(manage("DELETE", "models/m")) == (403, "InvalidModelVersionException")
    assert manage("DELETE", "models/m/1.0").ok
    assert said(server.infer("predictions/m/1.0")) == (404, "ModelVersionNotFoundException")
    assert manage("PUT", "models/m?min_worker=0&synchronous=true").ok
    assert said(manage("PUT", "models/m")) == (202, "Processing worker updates...")
    assert server.infer("predictions/m").json()["version"] == "2.0"
    assert said(manage("DELETE", "models/m")) == (200, 'Model "m" unregistered')
    assert said(manage("GET", "models/m")) == (404, "ModelNotFoundException")


def test_changes_to_other_versions_lose_no_request(server):
    def ask_until_done():
        statuses = set()
        while not done.wait(0.01):
            statuses.add(server.infer("predictions/echo/1.0").status_code)
        return statuses

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        traffic = pool.submit(ask_until_done)
        try:
            for _ in range(2):
                assert server.manage("POST", "models?url=echo2.mar").ok
                assert server.manage("PUT", "models/echo/1.0?min_worker=2&synchronous=true").ok
                assert server.manage("PUT", "models/echo/1.0?min_worker=1").ok
                assert server.manage("POST", "models?url=narrow.mar&model_name=brief&synchronous=false").ok
                assert server.manage("DELETE", "models/echo/2.0").ok
                assert server.manage("DELETE", "models/brief").ok
        finally:
            done.set()
    assert traffic.result() == {200}


def test_a_registration_may_name_a_handler_and_a_batch(server):
    assert server.manage("POST", "models?url=echo.mar&model_name=o&handler=handler:other").ok
    assert server.infer("predictions/o").text == "other"
    assert server.manage("POST", "models?url=echo.mar&model_name=b&batch_size=3&max_batch_delay=20000").ok
    with ThreadPoolExecutor(3) as pool:
        assert [one.json()["batch"] for one in pool.map(server.infer, ["predictions/b"] * 3)] == [3] * 3


def test_a_failed_registration_names_its_cause_and_leaves_nothing(server):
    reply = server.manage("POST", "models?url=broken.mar")
    assert said(reply) == (500, "InternalServerException")
    assert "no_such_package" in reply.json()["failures"][0]["message"]
    assert server.manage("GET", "models/broken").status_code == 404


def test_no_load_is_in_time_for_a_startup_timeout_of_0(server, store):
    write_mar(store / "late.mar", ECHO)
    reply = server.manage("POST", "models?url=late.mar&initial_workers=1&startup_timeout=0")
    assert (reply.status_code, reply.json()["failures"][0]["kind"]) == (500, "timeout")
    assert server.manage("GET", "models/late").status_code == 404


def running(server, pool, name, gate):
    """A request that runs until `gate` is removed."""
    gate.touch()
    future = pool.submit(server.infer, f"predictions/{name}", headers={"X-Wait-While": str(gate)})
    eventually(gate.with_suffix(".seen").exists, 30)
    return future


def test_a_full_queue_is_refused_and_unregistering_answers_what_was_taken(server, tmp_path):
    def queue():
        return server.manage("GET", "models/narrow").json()[0]["jobQueueStatus"]

    assert server.manage("POST", "models?url=narrow.mar").ok
    with ThreadPoolExecutor(3) as pool:
        try:
            taken = [running(server, pool, "narrow", tmp_path / "gate")]
            taken.append(pool.submit(server.infer, "predictions/narrow"))
            eventually(lambda: queue() == {"remainingCapacity": 0, "pendingRequests": 1}, 10)
            assert said(server.infer("predictions/narrow")) == (503, "ServiceUnavailableException")
            taken.append(pool.submit(server.manage, "DELETE", "models/narrow"))
            eventually(lambda: server.manage("GET", "models/narrow").status_code == 404, 10)
        finally:
            (tmp_path / "gate").unlink()
    assert [one.result().status_code for one in taken] == [200] * 3


def test_a_request_that_waits_past_the_client_timeout_never_runs(server, tmp_path):
    assert server.manage("POST", "models?url=hasty.mar").ok
    with ThreadPoolExecutor(1) as pool:
        try:
            first = running(server, pool, "hasty", tmp_path / "gate")
            assert server.infer("predictions/hasty", timeout=10).status_code == 504
        finally:
            (tmp_path / "gate").unlink()
    assert first.result().ok


def test_only_an_allowed_url_is_fetched(server, web, store):
    site, asked = web
    for path in ("other/fetched.mar", "ok/moved.mar", "ok/%2e%2e/other/fetched.mar"):
        reply = server.manage("POST", "models", json={"url": f"{site}/{path}"})
        assert said(reply) == (404, "ModelNotFoundException")
    assert asked == ["/ok/moved.mar"]
    register = partial(server.manage, "POST", "models?initial_workers=0")
    assert said(register(params={"url": f"{site}/ok/absent.mar"})) == (400, "DownloadArchiveException")
    assert register(params={"url": f"{site}/ok/fetched.mar"}).ok
    assert "already exists" in register(params={"url": f"{site}/ok/fetched.mar"}).json()["message"]
    assert server.manage("DELETE", "models/fetched").ok
    assert not [*store.glob("fetched*"), *store.glob(".*")]


def test_nothing_outside_the_store_is_read_or_written(server, store, tmp_path):
    zipfile.ZipFile(store / "echo.mar").extractall(tmp_path / "outside")
    for url in (tmp_path / "outside", f"file://{store.parent}/web/ok/fetched.mar", "../store/echo.mar"):
        assert server.manage("POST", "models", params={"url": str(url)}).status_code == 404
    reply = server.manage("POST", "models?url=escaping.mar")
    assert said(reply) == (400, "InvalidModelException")
    assert "leads out of the archive" in reply.json()["failures"][0]["message"]
    from_a_page = server.manage("DELETE", "models/echo", headers={"Origin": "https://other.example"})
    assert from_a_page.status_code == 403


def test_a_folder_in_the_store_is_served_and_left_as_it_was(server, store):
    zipfile.ZipFile(store / "echo.mar").extractall(store / "folder" / "inner")
    manifest = (store / "folder/inner/MAR-INF/MANIFEST.json").read_text()
    assert server.manage("POST", "models?url=folder&model_name=f&handler=handler:other").ok
    assert server.infer("predictions/f").text == "other"
    assert server.manage("DELETE", "models/f").ok
    assert (store / "folder/inner/MAR-INF/MANIFEST.json").read_text() == manifest


def test_an_archive_that_loadbay_packed_keeps_its_routes(server, store, tmp_path):
    (tmp_path / "zoo").mkdir()
    torch.jit.script(torch.nn.ReLU()).save(tmp_path / "zoo/relu.pt")
    (tmp_path / "zoo/model-config.yaml").write_text("models: {relu: {path: relu.pt}}")
    packed = CliRunner().invoke(app, ["pack", str(tmp_path / "zoo"), "--export-path", str(store)])
    assert packed.exit_code == 0, packed.output
    assert server.manage("POST", "models?url=zoo.mar").ok
    assert server.infer("predictions/zoo/1.0/relu", json=[[-1, 2]]).json() == [[0, 2]]
    assert server.infer("predictions/zoo/1.0/_status", "GET").json()["state"] == "ready"
    [worker] = server.manage("GET", "models/zoo").json()[0]["workers"]
    assert server.manage("DELETE", "models/zoo").ok
    assert not psutil.pid_exists(worker["pid"])


def test_the_apis_describe_themselves(server):
    assert "/ping" in server.infer("api-description", "GET").json()["paths"]
    assert "/models" in server.manage("OPTIONS", "").json()["paths"]
    assert list(server.infer("predictions/echo", "OPTIONS").json()["paths"]) == ["/predictions/echo"]
    assert said(server.infer("", "GET")) == (405, "MethodNotAllowedException")
    assert said(server.infer("models", "GET")) == (404, "ResourceNotFoundException")


def test_a_second_start_is_refused(server):
    assert server.run("--start", "--model-store", server.store) == 1
    assert "already running" in server.log()


def test_models_survive_a_restart(store, tmp_path):
    with deploy("loadbay", store, tmp_path, properties={"default_workers_per_model": 0}) as server:
        for query in ("url=echo.mar", "url=echo2.mar&batch_size=7"):
            assert server.manage("POST", f"models?{query}").ok
        assert server.manage("PUT", "models/echo/2.0/set-default").ok
        before = server.manage("GET", "models/echo").json()
        started = server.process.children(recursive=True)
        assert server.run("--stop") == 0
        assert not psutil.wait_procs(started, 10)[1]
        server.start(from_snapshot=True)
        assert server.manage("GET", "models/echo").json() == before
        assert len(server.manage("GET", "models/echo/all").json()) == 2


def test_by_default_keys_are_needed_and_nothing_can_be_registered(store, tmp_path):
    def bearer(api):
        return {"headers": {"Authorization": f"Bearer {server.key(api)}"}}

    with deploy("loadbay", store, tmp_path, "--ncs") as server:
        assert stat.S_IMODE((server.home / "key_file.json").stat().st_mode) == 0o600
        assert len(server.key("inference")) >= 32
        for wrong in ({}, bearer("management"), bearer("API")):
            assert said(server.infer("ping", **wrong)) == (400, "InvalidKeyException")
        assert server.manage("GET", "models", **bearer("inference")).status_code == 400
        assert server.manage("POST", "models?url=echo.mar", **bearer("management")).status_code == 405
        old = bearer("inference")
        assert server.manage("GET", "token?type=inference", **bearer("management")).status_code == 400
        assert server.infer("ping", **old).ok
        assert server.manage("GET", "token?type=inference", **bearer("API")).ok
        assert [server.infer("ping", **key).status_code for key in (old, bearer("inference"))] == [400, 200]
    assert not (server.home / "key_file.json").exists()
    assert not (server.home / "logs/config").exists()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_two_apis_share_a_tls_port(store, tmp_path):
    pem, address = tmp_path / "server.pem", f"https://127.0.0.1:{Ports().available().inference}"
    command = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", tmp_path / "key.pem", "-out", pem], check=True)
    properties = {
        **dict.fromkeys(["inference_address", "management_address"], address),
        "metrics_address": f"unix:{tmp_path.parent}/m.sock",
        "certificate_file": pem,
        "private_key_file": tmp_path / "key.pem",
    }
    with deploy("loadbay", store, tmp_path, properties=properties):
        assert requests.get(f"{address}/ping", verify=pem, timeout=30).ok
        assert requests.get(f"{address}/models", verify=pem, timeout=30).json() == {"models": []}


def test_stop_never_signals_a_pid_that_no_server_holds(store, tmp_path):
    deployment = Deployment("loadbay", store, tmp_path)
    with subprocess.Popen(["sleep", "60"]) as bystander:
        try:
            assert deployment.run("--stop") == 0
            [pid_file] = Path(deployment.env["TMPDIR"]).glob("loadbay-*/server/server.pid")
            pid_file.write_text(f"{bystander.pid}\n")
            assert deployment.run("--stop") == 0
            assert bystander.poll() is None
        finally:
            bystander.kill()
            deployment.close()
