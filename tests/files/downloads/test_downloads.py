"""Remote files, from an HTTPS server that can refuse, cut or hold an answer."""

import hashlib
import ssl
import subprocess
import threading
from base64 import b64encode
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from loadbay import check
from loadbay.cli import app
from tests.support import handlers
from tests.support.archives import entry_of, eventually, failure_of
from tests.support.repositories import ONES, Repository, factor, messages, wait_for_factor


class Files(SimpleHTTPRequestHandler):
    def send_head(self):
        if self.server.password and self.headers["Authorization"] != self.server.password:
            return self.send_error(403)
        return super().send_head()

    def send_header(self, keyword, value):
        if keyword not in self.server.unsent_headers:
            super().send_header(keyword, value)

    def list_directory(self, path):
        return super().list_directory(path) if self.path != "/" else self.send_error(403)  # as nginx does

    def end_headers(self):
        if (file := self.server.files.folder / self.path[1:].partition("?")[0]).is_file():
            self.send_header("ETag", hashlib.sha256(file.read_bytes()).hexdigest())
        super().end_headers()

    def copyfile(self, source, output):
        self.server.downloads[self.path] += 1
        content = source.read()
        output.write(content[:100])
        self.server.may_go_on.wait()
        output.write(b"" if self.server.cuts else content[100:])

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    made = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test -keyout - -out -"
    command = ["openssl", *made.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    path.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
    from aiohttp import connector

    connector._SSL_CONTEXT_VERIFIED.load_verify_locations(path)  # It reads SSL_CERT_FILE only at its import.
    return path


@pytest.fixture
def site(tmp_path, certificate, monkeypatch):
    monkeypatch.setenv("LOADBAY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    files, tls = Repository(tmp_path / "site"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=files.folder)) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.files, server.url = files, f"https://127.0.0.1:{server.server_port}"
        server.password, server.cuts, server.downloads = None, False, Counter()
        server.unsent_headers = set()
        server.may_go_on = threading.Event()
        server.may_go_on.set()
        files.scaler("a.pt", 2)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.may_go_on.set()
        server.shutdown()


def serving(archive, url, more="", settings=""):
    archive.config(f"loadbay: {{{settings}}}\nmodels: {{a: {{path: '{url}', {more}}}}}")
    client = archive.client()
    eventually(lambda: entry_of(client, "a")["state"] != "loading")
    return client


def test_a_file_is_downloaded_once_and_again_when_it_changes(archive, site):
    clients = [serving(archive, f"{site.url}/a.pt") for _ in range(2)]
    assert [factor(client, "a") for client in clients] == [2, 2]
    assert site.downloads["/a.pt"] == 1
    site.files.replace("a.pt", 3)
    for client in clients:
        wait_for_factor(client, "a", 3)
    assert site.downloads["/a.pt"] == 2


def test_a_remote_repository_brings_its_classes_and_their_imports(archive, site):
    site.files.write("helper.py", "from inner.values import FACTOR")
    site.files.write("inner/values.py", "FACTOR = 7")
    source = "class Times(Model):\n  def inference(self, inputs):\n    return [[[FACTOR]] for _ in inputs]"
    site.files.classes(f"from helper import FACTOR\n{source}")
    site.files.models(a={"path": "a.pt"})
    archive.config(f"loadbay: {{repository: '{site.url}'}}")
    client = archive.client()
    wait_for_factor(client, "a", 2)
    site.files.models(a={"path": "a.pt"}, b={"class": "mine:Times"})
    wait_for_factor(client, "b", 7)
    site.files.replace("inner/values.py", b"FACTOR = 8")
    wait_for_factor(client, "b", 8)


def test_a_digest_is_verified_and_then_spares_the_server(archive, site):
    wrong = failure_of(serving(archive, f"{site.url}/a.pt", f"sha256: {'a' * 64}").post("a", json=ONES))
    assert wrong["kind"] == "artifact_corrupt"
    digest = f"sha256: {wrong['details']['found']}"
    assert factor(serving(archive, f"{site.url}/a.pt", digest), "a") == 2
    site.password = "unknown"
    assert factor(serving(archive, f"{site.url}/a.pt", digest), "a") == 2


def test_a_cut_download_is_named_leaves_nothing_and_is_tried_again(archive, site, tmp_path):
    site.cuts = True
    client = serving(archive, f"{site.url}/a.pt")
    failure = failure_of(client.post("a", json=ONES))
    assert (failure["kind"], failure["retryable"]) == ("download_failed", True)
    eventually(lambda: not list((tmp_path / "cache").rglob("a.pt")))
    site.cuts = False
    wait_for_factor(client, "a", 2)


def test_a_silent_download_is_named(archive, site, monkeypatch):
    monkeypatch.setattr("loadbay.files.downloads.file_systems.SILENT_SECONDS", 0.5)
    site.may_go_on.clear()
    assert failure_of(serving(archive, f"{site.url}/a.pt").post("a", json=ONES))["kind"] == "download_failed"


@pytest.mark.parametrize(
    ("path", "settings", "kind"),
    [
        ("{url}/absent.pt", "", "artifact_missing"),
        ("{url}/a.pt", "cache_size: 100", "disk_full"),
        ("nosuch://a.pt", "", "config_invalid"),
    ],
)
def test_a_download_that_cannot_succeed_is_named_and_not_retried(archive, site, path, settings, kind):
    failure = failure_of(serving(archive, path.format(url=site.url), settings=settings).post("a", json=ONES))
    assert (failure["kind"], failure["retryable"], site.downloads.total()) == (kind, False, 0)


def test_credentials_are_used_and_never_shown(archive, site, caplog):
    site.password = "Basic " + b64encode(b"me:right-secret").decode()
    url = site.url.replace("//", "//me:{}-secret@") + "/a.pt?token=query-secret"
    refused = serving(archive, url.format("wrong"))
    assert failure_of(refused.post("a", json=ONES))["kind"] == "permission_denied"
    shown = refused.get("_status").text + refused.get("_ui").text + str(check(archive.folder).to_dict())
    assert "secret" not in shown + caplog.text
    assert factor(serving(archive, url.format("right")), "a") == 2


def test_the_cache_drops_unused_downloads_and_never_those_in_use(archive, site, tmp_path):
    size = site.files.scaler("b.pt", 3).stat().st_size
    settings = f"cache_size: {size * 3 // 2}"
    with serving(archive, f"{site.url}/a.pt", settings=settings) as client:
        archive.config(f"loadbay: {{{settings}}}\nmodels: {{a: {{path: '{site.url}/b.pt'}}}}")
        eventually(lambda: "does not fit" in messages(client, "a"))
        assert factor(client, "a") == 2
    wait_for_factor(archive.client(), "a", 3)
    assert [file.name for file in (tmp_path / "cache").rglob("*.pt")] == ["b.pt"]


def test_check_finds_remote_files_and_with_load_downloads_them(archive, site):
    site.files.truncated("cut.pt")
    entries = ", ".join(f"{name}: {{path: '{site.url}/{name}.pt'}}" for name in ("absent", "cut"))
    archive.config(f"models: {{{entries}}}")

    def errors():
        return {one.model: one.kind for one in check(archive.folder).failures if one.severity == "error"}

    assert errors() == {"absent": "artifact_missing"}
    assert "artifact_corrupt" in CliRunner().invoke(app, ["check", str(archive.folder), "--load"]).output
    assert errors() == {"absent": "artifact_missing", "cut": "artifact_corrupt"}


def test_an_archive_is_packed_on_a_host_that_lacks_its_repository(archive, tmp_path):
    archive.config("loadbay: {repository: /no/such/folder}")
    result = CliRunner().invoke(app, ["pack", str(archive.folder), "--export-path", str(tmp_path / "store")])
    assert result.exit_code == 0, result.output


def test_a_file_that_is_uploaded_after_its_digest_is_loaded(archive, site):
    digest = hashlib.sha256(site.files.scaler("next.pt", 3).read_bytes()).hexdigest()
    client = serving(archive, f"{site.url}/a.pt", f"sha256: {digest}")
    assert factor(client, "a") == 503
    (site.files.folder / "next.pt").replace(site.files.folder / "a.pt")
    wait_for_factor(client, "a", 3)


def test_new_weights_beside_an_unchanged_onnx_graph_are_followed(archive, site, tmp_path):
    from tests.support.onnx_graphs import linear, save

    save(linear(2), site.files.folder / "m.onnx", "m.data")
    client = serving(archive, f"{site.url}/m.onnx")
    assert client.post("a", json=[[1] * 64]).json()[0][0] == 3
    save(linear(5), tmp_path / "next/m.onnx", "m.data")
    (tmp_path / "next/m.data").replace(site.files.folder / "m.data")
    eventually(lambda: client.post("a", json=[[1] * 64]).json()[0][0] == 6)


@pytest.mark.parametrize("place", ["repository", "path"])
def test_a_loose_handler_gets_the_labels_beside_it(archive, site, place):
    site.files.write("index_to_name.json", '["cat"]')
    source = handlers.function("open('index_to_name.json').read()")
    if place == "repository":
        site.files.write("own.py", source)
        site.files.models(a={"handler": "own.py"})
        archive.config(f"loadbay: {{repository: '{site.url}'}}")
    else:
        archive.write("own.py", source)
        archive.config(f"models: {{a: {{handler: own.py, path: '{site.url}/a.pt'}}}}")
    assert archive.client().post("a", json=ONES).text == '["cat"]'


@pytest.mark.parametrize("fault", ["gone", "refused", "damaged", "cut"])
def test_a_new_worker_falls_back_on_the_copy_that_last_loaded(archive, site, fault):
    serving(archive, f"{site.url}/a.pt").close()
    site.files.truncated("a.pt")
    site.password, site.cuts = "other" * (fault == "refused"), fault == "cut"
    if fault == "gone":
        (site.files.folder / "a.pt").unlink()
    client = archive.client()
    assert factor(client, "a") == 2
    eventually(lambda: "last good version still serves" in messages(client, "a"))


def test_a_copy_does_not_stand_for_a_url_with_another_query(archive, site):
    serving(archive, f"{site.url}/a.pt?version=1").close()
    site.cuts = True
    assert factor(serving(archive, f"{site.url}/a.pt?version=2"), "a") == 503


def test_a_file_without_a_version_or_a_size_is_downloaded_by_each_new_worker(archive, site, caplog):
    site.unsent_headers = {"ETag", "Last-Modified", "Content-Length"}
    assert factor(serving(archive, f"{site.url}/a.pt"), "a") == 2
    assert "Set `sha256`" in caplog.text
    site.files.replace("a.pt", 3)
    assert factor(archive.client(), "a") == 3


@pytest.mark.parametrize("url", ["me:se/cret@{}/a.pt", "me:se cret@{}/no.pt", "{}/no.pt?token=se cret"])
def test_a_secret_that_is_not_percent_encoded_is_not_shown(archive, site, caplog, url):
    client = serving(archive, "https://" + url.format(site.url.removeprefix("https://")))
    assert "cret" not in str(failure_of(client.post("a", json=ONES))) + caplog.text
