"""A server's error is an error: never an absent file, a shorter listing or a reason to ask the hub."""

import json
from contextlib import ExitStack
from string import ascii_letters, punctuation
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadbay.checks.followed_config import FollowedConfig
from loadbay.config import CONFIG_NAME
from loadbay.config.urls import shown, without_password
from loadbay.failures import LoadError, summary
from loadbay.failures.wording import traceback_text
from loadbay.files.downloads.remote_file import download, files_at
from loadbay.files.huggingface.model_folder import find_folders
from loadbay.models.backends.settings.folders import named_folders
from loadbay.models.downloads import Downloads
from tests.support.archives import entry_of, eventually
from tests.support.configs import read_config
from tests.support.repositories import ONES
from tests.support.s3 import KEY, SECRET, s3_server
from tests.support.sites import Bucket, Web, page, site

MODEL = {"config.json": b"{}", "a b+c.bin": b"weights", "1_Pooling/config.json": b"[]"}
SIGNED = "sig=a%2Fb%2A%27%7e%3D::'secret&x=a+b"


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    for name, value in {
        "LOADBAY_CACHE_DIR": tmp_path / "cache",
        "no_proxy": "127.0.0.1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials",
        "AWS_CONFIG_FILE": tmp_path / "config",
    }.items():
        monkeypatch.setenv(name, str(value))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    write_keys(tmp_path, "first")


def write_keys(folder, key, secret=SECRET):
    (folder / "credentials").write_text(
        f"[default]\naws_access_key_id={key}\naws_secret_access_key={secret}\n"
    )


@pytest.fixture
def web():
    with site(Web) as server:
        server.repository = f"{server.url}/shop"
        yield server


@pytest.fixture
def bucket(monkeypatch):
    with site(Bucket) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        server.repository = "s3://models/shop"
        yield server


@pytest.fixture(params=["web", "bucket"])
def server(request):
    return request.getfixturevalue(request.param)


def put_model(server, folder="shop/acme/embed"):
    server.files |= {f"{folder}/{name}": content for name, content in MODEL.items()}


def entry(archive, server, **keys):
    server.files["shop/model-config.yaml"] = json.dumps({"models": {"m": keys}}).encode()
    archive.config(f"loadbay: {{repository: '{server.repository}'}}")
    return FollowedConfig(read_config(archive.folder, CONFIG_NAME, lambda _: {}), recall=False).config.specs[
        "m"
    ]


def loaded(spec, downloads=None):
    downloads = downloads or Downloads(1 << 20)
    with ExitStack() as held:
        downloads.note_loaded(copy := downloads.local_copy(spec, held))
    return copy


def failure_of(call, *arguments):
    with pytest.raises(LoadError) as raised:
        call(*arguments)
    return raised.value.failures[0]


def fallback(spec):
    with ExitStack() as held:
        return Downloads(1 << 20).last_good_copy(spec, held)


def contents(url, folder):
    for file in files_at(url, "."):
        download(file, folder / file.name, lambda _: None)
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("status", [503, 403, 404])
def test_a_folder_whose_listing_fails_does_not_move_to_the_hub(archive, server, monkeypatch, status):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: "/hub/config.json")
    put_model(server)
    spec = entry(archive, server, path="acme/embed", task="text-embedding")

    def listing_fails(request):
        is_listing = request.name.endswith("/") or "list-type" in request.query
        return status if is_listing else None

    server.fault = listing_fails
    assert failure_of(loaded, spec).retryable == (status == 503)
    assert fallback(spec) is None
    server.fault = lambda _: None
    copy = loaded(spec)
    assert (copy.file / "1_Pooling/config.json").exists()
    server.fault = listing_fails
    failure_of(loaded, spec)
    assert fallback(spec).file == copy.file


def test_a_folder_that_is_deleted_does_not_move_to_the_hub(archive, server):
    put_model(server)
    copy = loaded(spec := entry(archive, server, path="acme/embed", task="text-embedding"))
    server.files = {"shop/model-config.yaml": server.files["shop/model-config.yaml"]}
    assert failure_of(loaded, spec).kind == "artifact_missing"
    assert fallback(spec).file == copy.file


def test_a_name_is_the_hubs_only_where_the_repository_surely_lacks_its_owner(archive, server):
    put_model(server, "shop/acme/other")
    own = entry(archive, server, path="acme/embed", task="text-embedding")
    assert "acme/embed@main" in failure_of(loaded, own).hint
    public = entry(archive, server, path="public/embed", task="text-embedding")
    server.fault = lambda _: 404
    assert failure_of(loaded, public).kind == "artifact_missing"
    server.fault, downloads = lambda _: None, Downloads(1 << 20)
    assert loaded(public, downloads).path == "public/embed"
    assert not downloads.has_changed(public)
    server.fault = lambda _: 503
    assert failure_of(loaded, public).kind == "download_failed"
    assert fallback(public).path == "public/embed"


def test_an_adapters_base_model_is_the_repositorys_where_that_has_it(archive, web):
    put_model(web, "shop/acme/base")
    spec = entry(archive, web, path="adapter", task="text-generation")
    web.files["shop/adapter/adapter_config.json"] = b'{"base_model_name_or_path": "public/base"}'
    assert [file.name for file in loaded(spec).file.iterdir()] == ["adapter_config.json"]
    web.files["shop/adapter/adapter_config.json"] = b'{"base_model_name_or_path": "acme/base"}'
    assert (find_folders(loaded(spec)).model / "a b+c.bin").read_bytes() == b"weights"


def test_a_bucket_without_listbucket_needs_a_revision_for_a_hub_name(archive, bucket):
    bucket.absent = 403
    assert "@main" in failure_of(loaded, entry(archive, bucket, path="a/b", task="text-embedding")).hint
    assert loaded(entry(archive, bucket, path="a/b@main", task="text-embedding")).path == "a/b@main"


@pytest.mark.parametrize("answer", [503, 403, 404, page("<h1>Back soon</h1>")])
def test_a_subfolder_that_fails_is_not_dropped(archive, web, answer):
    put_model(web, "shop/package")
    web.files["shop/package/__init__.py"] = b""
    web.fault = lambda request: answer if request.name.endswith("1_Pooling/") else None
    for keys in ({"path": "package", "task": "text-embedding"}, {"class": "package:Mine"}):
        assert "1_Pooling" in failure_of(loaded, entry(archive, web, **keys)).message


def test_a_folder_that_is_too_deep_is_refused(web):
    web.files = {"m/config.json": b"{}", "m/" + "d/" * 8 + "deep.bin": b"x"}
    assert "folders deep" in failure_of(files_at, f"{web.url}/m", "m").message


@pytest.mark.parametrize("absent", [404, 403])
def test_an_optional_file_may_be_absent_but_not_refused(archive, server, absent):
    server.absent, server.files["shop/a.pt"] = absent, b"weights"
    spec = entry(archive, server, path="a.pt", task="image-classification")
    assert not (loaded(spec).folder / "index_to_name.json").exists()
    server.files["shop/index_to_name.json"] = b'["cat"]'
    assert (loaded(spec).folder / "index_to_name.json").exists()
    for status in {503, 403} - {absent}:
        server.fault = lambda request, status=status: status if "index_to_name" in request.name else None
        assert "index_to_name.json" in failure_of(loaded, spec).message
    server.fault = lambda request: None if request.name.endswith("a.pt") else 403
    assert failure_of(loaded, spec).kind == "permission_denied"


@pytest.mark.parametrize("absent", [404, 403])
def test_a_file_comes_with_the_settings_around_it(archive, bucket, absent):
    settings = {
        "modules.json": b'[{"path": "1_Pooling"}]',
        "1_Pooling/config.json": b"{}",
        "config.json": b"{}",
    }
    files = settings | {"onnx/model.onnx": b"x", "tokenizer.json": b"{}", "tokenizer_config.json": b"{}"}
    bucket.absent, bucket.files = absent, {f"shop/bge/{name}": content for name, content in files.items()}
    keys = {"path": "bge/onnx/model.onnx", "tokenizer": "bge/tokenizer.json", "task": "text-embedding"}
    copy = loaded(spec := entry(archive, bucket, **keys))
    assert [(folder / "1_Pooling/config.json").exists() for folder in named_folders(copy)] == [True, True]
    assert (copy.folder / copy.tokenizer).with_name("tokenizer_config.json").exists()
    bucket.fault = lambda request: 503 if request.name.endswith("modules.json") else None
    assert failure_of(loaded, spec).kind == "download_failed"


@pytest.mark.parametrize("link", ["{name}", "./{name}", "{folder}{name}", "{name}?token=t%2F&amp;n=1"])
@pytest.mark.parametrize("slash", ["", "/"])
def test_a_folder_is_listed_with_its_token_whatever_its_links(web, tmp_path, link, slash):
    put_model(web, "my model")
    web.files["my model/.git/HEAD"], web.link = b"hidden", link
    web.fault = lambda request: None if request.query.startswith("token=t%2F") else 403
    assert contents(f"{web.url}/my model{slash}?token=t%2F", tmp_path / "copy") == MODEL


@pytest.mark.parametrize("start", [f"a%2Ab.pt?{SIGNED}", "moved.pt"])
def test_a_signed_url_is_sent_byte_for_byte(web, tmp_path, start):
    web.files["a*b.pt"], signed = b"weights", f"/a%2Ab.pt?{SIGNED}"
    answers = {signed: None, "/moved.pt": (302, b"", {"Location": signed})}
    web.fault = lambda request: answers.get(request.path, 403)
    [file] = files_at(f"{web.url}/{start}", "a.pt")
    download(file, tmp_path / "a.pt", lambda _: None)
    assert (tmp_path / "a.pt").read_bytes() == b"weights"


@pytest.mark.parametrize("answer", [503, 403, 400, (302, b"", {"Location": f"/a.pt?{SIGNED}"})])
def test_a_message_has_no_secret_to_scrub(web, monkeypatch, answer):
    monkeypatch.setattr("loadbay.failures.failure.without_secrets", lambda text: text)
    web.fault = lambda _: answer
    failure = failure_of(files_at, web.url.replace("//", "//me:secret@") + f"/a.pt?{SIGNED}", "a.pt")
    assert failure.message.startswith(f"{web.url}/a.pt ") and "secret" not in str(failure)
    assert not isinstance(answer, int) or f"HTTP {answer}" in failure.cause


def test_a_signature_is_in_no_answer_report_page_or_log(archive, web, caplog):
    web.fault, url = lambda _: 503, f"{web.url}/a.pt?{SIGNED}"
    archive.config(json.dumps({"models": {"a": {"path": url}, "mistyped": {"path": [url]}}}))
    client = archive.client()
    eventually(lambda: entry_of(client, "a")["failures"])
    texts = [client.post("a", json=ONES).text, client.get("_status").text, client.get("_ui").text]
    assert "HTTP 503" in texts[1] and "secret" not in "".join(texts) + caplog.text


@given(st.text(ascii_letters + punctuation + " ", max_size=12), st.text(punctuation + " ", max_size=6))
def test_no_password_or_query_is_shown_however_it_is_written(password, query):
    url = f"https://me:x{password}SECRET@example.com:8443/m/a.pt?k={query}SECRET"
    assert shown(url) in ("https://example.com:8443/m/a.pt", "https://...")
    assert shown(f"https://example.com/a@1.pt?k={query}SECRET") == "https://example.com/a@1.pt"
    encoded = f"https://me:{quote(password, safe='')}@example.com/a.pt?v=1"
    assert without_password(encoded) == "https://me@example.com/a.pt?v=1"


@pytest.mark.parametrize(
    "text", ["503, url='https://me:secret@host/a.pt?{}'", "exceeded with url: /a.pt?{} (x)"]
)
def test_a_url_in_another_programs_error_loses_its_secrets(text):
    error = OSError(text.format(SIGNED))
    for written in (summary(error), traceback_text(error)):
        assert "a.pt" in written and "secret" not in written


def test_renewed_keys_are_read(bucket, tmp_path):
    bucket.files["a.pt"] = b"weights"
    bucket.fault = lambda request: None if "=renewed/" in request.headers["Authorization"] else 403
    assert failure_of(files_at, "s3://models/a.pt", "a.pt").kind == "permission_denied"
    write_keys(tmp_path, "renewed")
    assert files_at("s3://models/a.pt", "a.pt")[0].size == 7


@pytest.mark.long
def test_a_real_s3_server_lists_a_folder_once_the_keys_are_renewed(tmp_path, monkeypatch):
    with s3_server(tmp_path) as s3:
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.env["AWS_ENDPOINT_URL"])
        s3.files.pipe({f"models/m/{name}": content for name, content in MODEL.items()})
        s3.files.call_s3("put_object", Bucket="models", Key="m/2_Normalize/")
        assert failure_of(files_at, "s3://models/m", "m").kind == "permission_denied"
        write_keys(tmp_path, KEY)
        assert contents("s3://models/m", tmp_path / "copy") == MODEL
        assert failure_of(files_at, "s3://models/absent", "m").kind == "artifact_missing"
        s3.relay.down_after = 0
        assert failure_of(files_at, "s3://models/m", "m").kind == "download_failed"
