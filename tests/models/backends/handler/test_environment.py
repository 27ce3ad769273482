import contextvars
import hashlib
import logging
import os
import socket
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import psutil
import pytest

from loadbay.failures import Kind, LoadError
from loadbay.host.telemetry.progress import on_progress
from loadbay.models.backends.handler import environment
from loadbay.models.backends.handler.environment import environment_for
from loadbay.models.backends.handler.pip_failures import install_failure
from loadbay.models.backends.handler.requirement_lines import Line, read_lines


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv("LOADBAY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "environments"


def archive(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "requirements.txt").write_text(f"--no-index\n-f .\n{text}\n")
    return folder / "requirements.txt"


def wheel(folder, name, version="1.0", needs=(), code=""):
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": code,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {one}\n" for one in needs),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as packed:
        for member, text in files.items():
            packed.writestr(zipfile.ZipInfo(member), text)
    return path.name


def project(folder, backend, needs=()):
    (folder / "source").mkdir()
    (folder / "source/backend.py").write_text(backend)
    (folder / "source/pyproject.toml").write_text(
        f'[build-system]\nrequires = {list(needs)}\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )


def build(requirements, seconds=120):
    return environment_for(requirements, time.monotonic() + seconds)


def run(python, code):
    return subprocess.check_output([python, "-I", "-c", code], text=True).split()


def failure_of(requirements, seconds=120):
    with pytest.raises(LoadError) as raised:
        build(requirements, seconds)
    return raised.value.failures[0]


def test_archives_versions_win_and_the_host_gives_torch_and_the_rest(tmp_path, monkeypatch):
    before = sorted(metadata.distribution("torch").locate_file("").glob("*-info"))
    patched = wheel(tmp_path, "psutil", psutil.__version__, code="who = 'patched'")
    wheel(tmp_path, "pydantic", "1.10", code="who = 'old'")
    wheel(tmp_path, "pydantic", "1.11", code="who = 'past the constraint'")
    wheel(tmp_path, "scorer", needs=["torch>=1"], code="who = 'scorer'")
    wheel(tmp_path, "torch", "1.0")
    wheel(tmp_path, "torch", "99.0")
    (tmp_path / "more.txt").write_text("torch==1.0\nscorer\n")
    (tmp_path / "limits.txt").write_text("pydantic<1.11\ntorch<2\n")
    with zipfile.ZipFile(tmp_path / "scorer-1.0-py3-none-any.whl") as packed:
        packed.extractall(tmp_path / "worker")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "worker"))
    requirements = archive(tmp_path, f"pydantic<2\n{patched}\n-r more.txt\n-c limits.txt")
    context, seen = contextvars.copy_context(), []
    context.run(on_progress.set, lambda counts: seen.append(counts["packages_collected"]))

    python = context.run(build, requirements)

    code = "import psutil, pydantic, scorer, loadbay; print(psutil.who, pydantic.who, scorer.who)"
    assert run(python, code) == ["patched", "old", "scorer"]
    assert run(python, "from importlib.metadata import *; print(version('torch'))") == [
        metadata.version("torch")
    ]
    assert sorted(metadata.distribution("torch").locate_file("").glob("*-info")) == before
    assert (seen[0], seen[-2], seen[-1]) == (0, 3, None)


def test_one_build_serves_every_copy_until_a_wheel_changes(tmp_path, caplog):
    caplog.set_level(logging.INFO, "loadbay")
    copies = [archive(tmp_path / name, "scorer") for name in "abc"]
    for copy in copies:
        wheel(copy.parent, "scorer", code="print(1)")
    with ThreadPoolExecutor() as pool:
        (python,) = set(pool.map(build, copies))
    assert build(copies[0], seconds=-1) == python
    assert caplog.text.count("Successfully installed") == 1

    wheel(copies[0].parent, "scorer", code="print(2)")
    assert run(build(copies[0]), "import scorer") == ["2"]
    assert run(python, "import scorer") == ["1"]


def test_install_that_was_killed_is_done_again(tmp_path, cache):
    wheel(tmp_path, "scorer", code="print(1)")
    requirements = archive(tmp_path, "scorer")
    code = f"""
import os, pathlib, time
from loadbay.models.backends.handler.environment import environment_for
from loadbay.host.telemetry.progress import on_progress
on_progress.set(lambda counts: counts["packages_collected"] and os.kill(os.getpid(), 9))
environment_for(pathlib.Path({str(requirements)!r}), time.monotonic() + 120)
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -9
    (half,) = cache.glob("*/lib/*/site-packages")
    (half / "left_over.py").touch()
    assert run(build(requirements), "import scorer") == ["1"]
    assert not (half / "left_over.py").exists()


def test_package_that_builds_with_torch_gets_the_hosts(tmp_path):
    wheel(tmp_path, "torch", "99.0")
    built = wheel(tmp_path, "kernels")
    backend = f"""
import importlib.metadata, pathlib, shutil
def build_wheel(target, *rest, **options):
    pathlib.Path("../seen").write_text(importlib.metadata.version("torch"))
    shutil.copy("../{built}", target)
    return "{built}"
"""
    project(tmp_path, backend, needs=["torch"])
    build(archive(tmp_path, "./source"))
    assert (tmp_path / "seen").read_text() == metadata.version("torch")


def test_hashed_file_may_pin_torch(tmp_path):
    name = wheel(tmp_path, "scorer", needs=["torch"], code="print(1)")
    digest = hashlib.sha256((tmp_path / name).read_bytes()).hexdigest()
    text = f"scorer==1.0 \\\n  --hash=sha256:{digest}\ntorch==1.0 \\\n  --hash=sha256:{digest}"
    assert run(build(archive(tmp_path, text)), "import scorer") == ["1"]


def test_deadline_ends_pip(tmp_path, cache):
    project(tmp_path, "import time; time.sleep(600)")
    assert failure_of(archive(tmp_path, "./source"), seconds=2).kind == Kind.TIMEOUT
    assert not [one for one in psutil.process_iter(["cmdline"]) if str(cache) in str(one.info["cmdline"])]
    assert not list(cache.glob("*/bin"))


@pytest.mark.parametrize(
    ("text", "kind", "reason", "cause"),
    [
        ("absent==3", Kind.DEPENDENCY_MISSING, "not found", "absent==3"),
        ("dated", Kind.VERSION_MISMATCH, "another torch", "dated 1.0 depends on torch==1.0"),
        ("scorer==1.0\nscorer==2.0", Kind.VERSION_MISMATCH, "conflict", "scorer==2.0"),
        ("-e source", Kind.DEPENDENCY_MISSING, "failed to build", "no compiler"),
        ("-r absent.txt", Kind.ARTIFACT_MISSING, "absent", "absent.txt"),
        ("scorer=1", Kind.CONFIG_INVALID, "refuses a line", "scorer=1"),
    ],
)
def test_failed_install_is_named(tmp_path, text, kind, reason, cause):
    wheel(tmp_path, "dated", needs=["torch==1.0"])
    wheel(tmp_path, "torch")
    wheel(tmp_path, "scorer")
    wheel(tmp_path, "scorer", "2.0")
    project(tmp_path, "raise RuntimeError('no compiler')")
    failure = failure_of(archive(tmp_path, text))
    assert (failure.kind, failure.retryable) == (kind, False)
    assert reason in failure.message
    assert cause in failure.cause


def test_unreachable_index_is_retryable_and_keeps_its_password(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "loadbay")
    monkeypatch.setenv("PIP_RETRIES", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        index = f"127.0.0.1:{closed.getsockname()[1]}/simple"
        (tmp_path / "requirements.txt").write_text(f"-i http://reader:hunter2@{index}\nscorer")
        failure = failure_of(tmp_path / "requirements.txt")
    assert (failure.kind, failure.retryable) == (Kind.DOWNLOAD_FAILED, True)
    assert index in caplog.text
    assert not [word for word in ("reader", "hunter2") if word in f"{failure}{caplog.text}"]


def test_host_without_pip_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "_host_folders", list)
    assert "has no pip" in failure_of(archive(tmp_path, "scorer")).message


def test_full_disk_is_named(tmp_path):
    output = "ERROR: Could not install packages due to an OSError: [Errno 28] No space left on device"
    assert install_failure(output, tmp_path).kind == Kind.DISK_FULL


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_is_read_as_users_save_it(tmp_path, encoding):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/more.txt").write_text("--find-links=.\n-r ../requirements.txt")
    text = "# café\r\nsix==1 \\\r\n --hash=sha256:0  # why\r\n\r\n-r sub/more.txt\r\n"
    (tmp_path / "requirements.txt").write_bytes(text.encode(encoding))
    lines = read_lines(tmp_path / "requirements.txt", tmp_path)
    assert [line.text for line in lines] == ["six==1  --hash=sha256:0", "-f ./sub"]


@pytest.mark.parametrize(
    ("text", "package"),
    [
        ("Torch [opt] >= 1 ; python_version > '3'", "torch"),
        ("torch_scatter", "torch-scatter"),
        ("torch @ https://example.com/a.whl", "torch"),
        ("torch-2.0.1-cp311-none-any.whl", "torch"),
        ("https://example.com/cu-11/torch-2.0.1%2Bcpu-cp311-none-any.whl", "torch"),
        ("wheels/pretty-torch-1.0.tar.gz", "pretty-torch"),
        ("git+https://example.com/a.git#egg=torch", "torch"),
        ("-f https://example.com/torch-1.zip", ""),
    ],
)
def test_line_gives_its_package(text, package):
    assert Line(text, False).package == package
