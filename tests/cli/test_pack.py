import re
from zipfile import ZipFile

import pytest
from typer.testing import CliRunner

import loadbay
from loadbay.cli import app
from loadbay.cli.staging import source_files


@pytest.fixture(autouse=True)
def source(archive, monkeypatch):
    archive.scaler("en/a.pt")
    archive.config("minWorkers: 1\nmaxWorkers: 1\nmodels: {a: {path: en/a.pt}}")
    monkeypatch.chdir(archive.folder)


def run(*arguments):
    return CliRunner().invoke(app, ["pack", ".", *arguments])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_the_source_is_packed_and_only_force_replaces_it(archive):
    for name in ("logs/ts.log", "env/pyvenv.cfg", ".env", "model_store/old.tar.gz"):
        archive.write(name, "x")
    assert [run().exit_code, run().exit_code, run("--force").exit_code] == [0, 1, 0]
    names = set(ZipFile("model_store/archive.mar").namelist())
    assert names == {"model-config.yaml", "en/a.pt", "multi_handler.py", "MAR-INF/MANIFEST.json"}
    assert loadbay.check("model_store/archive.mar").ok


@pytest.mark.parametrize(
    "flags",
    ["--export-path ..", "--export-path . --name en", "--export-path en", "--name .. --export-path en"],
)
def test_the_source_is_never_replaced(archive, flags):
    before = contents(archive.folder)
    assert run("--format", "no-archive", "--force", *flags.split()).exit_code != 0
    assert contents(archive.folder) == before


def test_unpacked_archive_inside_its_source_does_not_grow_when_packed_again(archive):
    flags = ("--format", "no-archive", "--export-path", ".", "--force")
    assert run(*flags).exit_code == 0
    first = contents(archive.folder).keys()
    assert run(*flags).exit_code == 0
    assert contents(archive.folder).keys() == first


@pytest.mark.parametrize(("path", "says"), [("../b.pt", "outside"), ("logs/b.pt", "would be left out")])
def test_file_that_would_not_be_in_the_archive_is_refused(archive, path, says):
    archive.scaler(path)
    archive.config(f"models: {{b: {{path: {path}}}}}")
    result = run()
    assert (result.exit_code, says in result.output) == (1, True)
    assert not (archive.folder / "model_store").exists()


@pytest.mark.parametrize(
    ("head", "status", "severity"),
    [("minWorkers: 900000\nmaxWorkers: 900000", 0, "warning"), ("loadbay: {memory_budget: 1}", 1, "error")],
)
def test_lack_of_memory_stops_it_only_if_every_host_would_lack_it(archive, head, status, severity):
    archive.config(f"{head}\nmodels: {{a: {{path: en/a.pt}}}}")
    result = run()
    assert result.exit_code == status
    assert set(re.findall(r"(\w+)  host_memory", result.output)) == {severity}


def test_config_under_another_name_is_not_packed_as_a_plain_file(archive):
    (archive.folder / "model-config.yaml").rename("model-config.yml")
    result = run()
    assert (result.exit_code, "Rename it" in result.output) == (1, True)


def test_torchserves_keys_are_left_out(archive):
    before = set(source_files(archive.folder))
    archive.write("config.properties", "private_key_file=tls/key.pem\ncertificate_file=tls/cert.pem")
    archive.write("conf/java.properties", "keystore=store.p12\nkeystore_pass=secret")
    for name in ("key_file.json", "sub/key_file.json", "tls/key.pem", "tls/cert.pem", "conf/store.p12"):
        archive.write(name, "x")
    added = set(source_files(archive.folder)) - before
    assert sorted(map(str, added)) == ["config.properties", "tls/cert.pem"]
