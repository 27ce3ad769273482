"""A cached virtual environment for an archive's requirements, with the host's packages behind its own."""

import fcntl
import hashlib
import logging
import os
import re
import shutil
import signal
import site
import subprocess
import sys
import threading
import time
import venv
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from loadbay.failures import LoadError
from loadbay.failures.wording import printable, without_secrets
from loadbay.host.cache_dir import cache_dir
from loadbay.host.telemetry.progress import report_progress
from loadbay.models.backends.handler.pip_failures import install_failure, install_timeout
from loadbay.models.backends.handler.requirement_lines import Line, read_lines

log = logging.getLogger("loadbay")

# Where the host has one of these, no other is installed: each is built for its torch, or runs the handler.
_HOSTS_OWN = re.compile(
    r"torch(vision|audio|text|serve|-xla|-neuronx?)?|triton|loadbay|nvidia-(cu|nccl|nvjitlink|nvshmem|nvtx).*"
)
# These would show pip packages that the environment lacks, or send it to another folder.
_HIDDEN_FROM_PIP = {"PYTHONPATH", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_PYTHON"}
_QUIET = ("--no-color", "--progress-bar=off", "--disable-pip-version-check", "--no-warn-script-location")


def environment_for(requirements: Path, deadline: float) -> Path:
    """The Python interpreter of a cached environment that has these requirements. Raises LoadError."""
    try:
        lines = list(read_lines(requirements, requirements.parent))
        folder = cache_dir("environments").absolute() / _key(lines, requirements.parent)
        if not (folder / "whole").exists():
            report_progress(packages_collected=0)
            with _locked(folder, requirements, deadline) as lock:
                if not (folder / "whole").exists():
                    _build(folder, lines, requirements, deadline, lock)
            report_progress(packages_collected=None)
    except OSError as error:
        raise LoadError(install_failure(f"ERROR: {error}", requirements)) from error
    return folder / "bin" / "python"


def _host_folders() -> list[str]:
    sites = {*site.getsitepackages(), site.getusersitepackages()}
    found = [path for path in sys.path if path in sites]
    return list(dict.fromkeys([*found, str(metadata.distribution("torch").locate_file(""))]))


def _key(lines: list[Line], archive: Path) -> str:
    # The name of each package's metadata holds its version.
    host = [sorted(map(str, Path(folder).glob("*-info"))) for folder in _host_folders()]
    digest = hashlib.sha256(repr((sys.prefix, sys.version, host, lines)).encode())
    for file in (file for line in lines for file in line.local_files(archive)):
        if file.is_relative_to(archive):
            digest.update(repr((file.relative_to(archive), file.stat().st_size)).encode())
            with file.open("rb") as stream:
                while block := stream.read(1 << 20):
                    digest.update(block)
        else:  # A host's folder of wheels can hold gigabytes.
            digest.update(repr((file, file.stat().st_size, file.stat().st_mtime_ns)).encode())
    return digest.hexdigest()[:24]


@contextmanager
def _locked(folder: Path, requirements: Path, deadline: float) -> Iterator[int]:
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("ab") as lock:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise LoadError(install_timeout("Another load is installing the same.", requirements))
            time.sleep(0.05)
        try:
            yield lock.fileno()
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # A forked child would keep it otherwise.


def _build(folder: Path, lines: list[Line], requirements: Path, deadline: float, lock: int) -> None:
    packages = reversed(list(metadata.distributions(path=_host_folders())))
    host = {canonicalize_name(one.name): one.version for one in packages if one.name}
    kept = {name: version for name, version in host.items() if _HOSTS_OWN.fullmatch(name)}
    options = [line.option_in(requirements.parent) for line in lines if line.is_option]
    lines = [line for line in lines if not line.is_option and line.package not in kept]
    wanted = [line for line in lines if not line.is_constraint]
    limits = [line.text for line in lines if line.is_constraint]
    limits += [f"{name}=={version}" for name, version in kept.items()]

    def install(chosen: list[Line], *flags: str) -> None:
        listed = _write(folder / "requirements.txt", [*options, *(line.text for line in chosen)])
        constraints = _write(folder / "constraints.txt", limits)
        # Constraints do not reach a build's own environment. `--no-binary` does, and torch has only wheels.
        arguments = [*flags, "--no-binary=torch", "-r", str(listed), "-c", str(constraints)]
        try:
            _pip(folder, arguments, requirements, deadline, lock)
        except LoadError as error:
            if not re.search(r"distribution found for torch(?![\w.-])", error.failures[0].cause or ""):
                raise
            _pip(folder, [*arguments, "--no-build-isolation"], requirements, deadline, lock)
        listed.unlink()  # They may hold an index's password.
        constraints.unlink()

    try:
        venv.create(folder, clear=True, symlinks=True)
        # Unlike a plain path, `addsitedir` follows the host's own .pth files. This name is read last.
        added = [f"import site; site.addsitedir({path!a})" for path in _host_folders()]
        _write(next(folder.glob("lib/*/site-packages")) / "~host.pth", added)
        # pip would skip the archive's own build of a package whose version the host has.
        if own_builds := [line for line in wanted if line.is_location and line.package in host]:
            install(own_builds, "--no-deps", "--ignore-installed")
        if wanted or options:
            install(wanted)
        (folder / "whole").touch()
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _write(file: Path, lines: Iterable[str]) -> Path:
    file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return file


def _pip(folder: Path, arguments: list[str], requirements: Path, deadline: float, lock: int) -> None:
    command = [str(folder / "bin" / "python"), "-I", "-m", "pip", "install", "--no-input", "--no-user"]
    output: list[str] = []
    collected = 0
    with subprocess.Popen(
        [*command, *_QUIET, *arguments],
        cwd=requirements.parent,
        env={name: value for name, value in os.environ.items() if name not in _HIDDEN_FROM_PIP},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
        # If this process is killed, pip keeps the lock until its next line of output ends it.
        pass_fds=[lock],
    ) as pip:

        def kill() -> None:
            with suppress(ProcessLookupError):
                os.killpg(pip.pid, signal.SIGKILL)

        timer = threading.Timer(deadline - time.monotonic(), kill)
        timer.daemon = True
        timer.start()
        try:
            for written in filter(str.strip, pip.stdout or ()):
                line = without_secrets(written.rstrip())
                # pip's file names and line numbers are those of our copy.
                output.append(re.sub(r"-r \S+ \(line \d+\)", lambda _: requirements.name, line))
                log.info("pip: %s", printable(output[-1]))
                if written.startswith(("Collecting ", "Processing ")):
                    collected += 1
                    report_progress(packages_collected=collected)
            pip.wait()
        finally:
            timer.cancel()
            kill()
    if pip.returncode == -signal.SIGKILL and time.monotonic() >= deadline:
        raise LoadError(install_timeout("".join(output[-1:]).strip(), requirements))
    if pip.returncode:
        raise LoadError(install_failure("\n".join(output) or f"Exit code {pip.returncode}.", requirements))
