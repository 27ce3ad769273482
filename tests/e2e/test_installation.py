"""Hosts that cannot see this checkout: loadbay from a wheel, from a git URL, and from the archive alone."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from zipfile import ZipFile

import pytest
from typer.testing import CliRunner

from loadbay.cli import app
from tests.support.archives import Archive, failure_of
from tests.support.own_server import serve_own
from tests.support.torchserve import serve_archive

ROOT = Path(__file__).parents[2]
OURS = ("loadbay", "__editable__")
NOT_TORCHSERVES = ("orjson", "pydantic", "safetensors", "tokenizers", "rich", "typer")
OFFLINE = ("--no-index", "--no-build-isolation", "--no-cache-dir")


class Host:
    """A venv with links to our third-party packages, so that no torch is downloaded."""

    def __init__(self, folder, without=()):
        self.folder = folder
        venv.create(folder, symlinks=True)
        self.packages = next(folder.glob("lib/python*/site-packages"))
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if not entry.name.startswith((*OURS, *without, "__pycache__")):
                (self.packages / entry.name).symlink_to(entry)
        for name in ("torchserve", "torch-model-archiver"):
            script = Path(sysconfig.get_path("scripts"), name).read_text().partition("\n")[2]
            (folder / "bin" / name).write_text(f"#!{folder}/bin/python\n{script}")
            (folder / "bin" / name).chmod(0o755)
        self.env = {"PATH": f"{folder}/bin{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}

    def run(self, *command):
        return run(*command, cwd=self.folder, env=os.environ | self.env | {"TMPDIR": str(self.folder)})


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, as a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("setup.py", "pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    generated = shutil.ignore_patterns("__pycache__", "*.egg-info", ".*")
    shutil.copytree(ROOT / "handlers", folder / "handlers", ignore=generated)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for words in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Everything"]):
        run(*git, *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", *OFFLINE, ".", cwd=repository)
    return next(repository.glob("loadbay-*.whl"))


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    zoo = Archive(tmp_path_factory.mktemp("source") / "zoo")
    zoo.scaler("weights/double.pt")
    zoo.classes("""
        class Where(Model):
            def preprocess(self, request):
                return {name: __import__(name).__file__ for name in request.json()}
    """)
    zoo.config("models: {double: {path: weights/double.pt}, where: {class: 'mine:Where'}}")
    return zoo.folder


@pytest.fixture(scope="module")
def vendored(zoo):
    store = zoo.with_name("store")
    packed = CliRunner().invoke(app, ["pack", str(zoo), "--vendor", "--export-path", str(store)])
    assert packed.exit_code == 0, packed.output
    return store / "zoo.mar"


def origins(server, *modules):
    """Where the worker imports these from, once it has shown that it serves."""
    assert server.wait_until_loaded()["state"] == "ready", server.log()
    assert server.post("double", json=[[1, 2]]).json() == [[2, 4]]
    assert server.get("_status").json()["versions"]["loadbay"]
    return [Path(file) for file in server.post("where", json=modules).json().values()]


def assert_served_by_both_frontends(archive, host, scratch):
    for serve in (serve_archive, serve_own):
        with serve(archive, scratch, env=host.env) as server:
            assert origins(server, "loadbay") == [host.packages / "loadbay/__init__.py"]


def test_the_wheel_and_a_vendored_archive_hold_every_file_of_the_package(repository, wheel, vendored):
    files = set(run("git", "ls-files", cwd=repository / "handlers").splitlines())
    assert {"multi_handler.py", "loadbay/py.typed"} < files
    assert files - set(ZipFile(wheel).namelist()) == set()
    assert {name for name in files - set(ZipFile(vendored).namelist()) if "/cli/" not in name} == set()


def test_from_a_wheel_the_stock_archiver_makes_a_tar_gz_that_is_served(wheel, zoo, tmp_path):
    host = Host(tmp_path / "host")
    host.run("python", "-m", "pip", "install", *OFFLINE, wheel)
    handler = host.run("loadbay", "handler")
    assert Path(handler) == host.packages / "multi_handler.py"
    flags = ["--model-name", "zoo", "--version", "1.0", "--handler", handler, "--archive-format", "tgz"]
    flags += ["--config-file", zoo / "model-config.yaml", "--extra-files", zoo, "--export-path", tmp_path]
    host.run("torch-model-archiver", *flags)
    assert_served_by_both_frontends(tmp_path / "zoo.tar.gz", host, tmp_path)


@pytest.mark.long
def test_from_a_git_url_pack_makes_a_folder_that_is_served(repository, zoo, tmp_path):
    host = Host(tmp_path / "host")
    host.run("python", "-m", "pip", "install", *OFFLINE, f"loadbay @ git+file://localhost{repository}")
    host.run("loadbay", "pack", zoo, "--format", "no-archive", "--export-path", tmp_path / "store")
    assert_served_by_both_frontends(tmp_path / "store/zoo", host, tmp_path)


def test_a_vendored_mar_brings_loadbay_and_its_compiled_packages_but_no_torch(vendored, tmp_path):
    host = Host(tmp_path / "host", without=NOT_TORCHSERVES)
    look_up = [sys.executable, "-m", "pip", "index", "versions", "--retries=0", "--timeout=10", "orjson"]
    if subprocess.run(look_up, capture_output=True).returncode:
        pytest.skip("TorchServe's pip needs a package index")
    options = {"properties": {"install_py_dep_per_model": "true"}, "env": host.env | {"PIP_COMPILE": "false"}}
    with serve_archive(vendored, tmp_path, **options) as server:
        mine, *brought, torch = origins(server, "mine", "loadbay", "orjson", "pydantic_core", "torch")
        assert [file.parents[1] for file in brought] == [mine.parent] * 3
        assert torch.is_relative_to(host.packages)
        assert not list(mine.parent.glob("torch*"))


@pytest.mark.long
def test_a_host_that_installs_nothing_is_told_the_setting(vendored, tmp_path):
    with serve_archive(vendored, tmp_path, env=Host(tmp_path / "host", NOT_TORCHSERVES).env) as server:
        failure = failure_of(server.post("double", json=[[1, 2]]))
        assert failure["kind"] == "dependency_missing"
        assert "install_py_dep_per_model=true" in failure["hint"]
