"""`loadbay serve --start`: checks a deployment's settings, and serves it, detached or in the foreground."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, cast

import uvloop

from loadbay.cli import pid_file
from loadbay.cli.display import err, show_failures
from loadbay.cli.programs import ToolError
from loadbay.failures import LoadError
from loadbay.frontends.server.deployment.http_ports import bound_ports
from loadbay.frontends.server.deployment.properties import Flags, Settings, resolve
from loadbay.frontends.server.deployment.running import run_deployment, tls_of
from loadbay.frontends.server.deployment.startup import missing_from_snapshot

log = logging.getLogger("loadbay")

_COPY_SECONDS = 0.05


def start_deployment(flags: Flags, *, foreground: bool) -> None:
    settings = _checked(flags)
    held = pid_file.claim()
    on_started = (lambda: None) if foreground else _detach()
    if not on_started:
        return
    pid_file.note_own_pid(held)
    with held, ExitStack() as stack:
        try:
            sockets = stack.enter_context(bound_ports(settings))
            log_file = stack.enter_context(_open_log(settings.logs))
            log.info("loadbay: the settings are from %s", settings.file or "the flags")
            if settings.passed_over:
                log.info(
                    "loadbay: passed over, since they concern only the JVM: %s",
                    ", ".join(settings.passed_over),
                )
            uvloop.run(run_deployment(settings, sockets, log_file, on_started))
        except OSError as error:
            raise ToolError(str(error)) from None


def _checked(flags: Flags) -> Settings:
    try:
        settings = resolve(flags)
        failures = list(settings.problems())
        if not any(one.severity == "error" for one in failures):
            failures += missing_from_snapshot(settings)
    except LoadError as error:
        failures = list(error.failures)
    show_failures(failures, err)
    if any(one.severity == "error" for one in failures):
        raise ToolError("Nothing was started. Fix the errors above.")
    try:
        if tls := tls_of(settings):
            tls.context()
    except OSError as error:
        problem = "are not a PEM certificate and its key without a password"
        raise ToolError(f"`certificate_file` and `private_key_file` {problem}: {error}") from None
    return settings


def _detach() -> Callable[[], None] | None:
    """Forks. The child gets a function to call once it serves, and only then does the parent get None."""
    reader, writer = os.pipe()
    sys.stdout.flush()
    if child := os.fork():
        os.close(writer)
        with os.fdopen(reader, "rb") as pipe:
            if not pipe.read(1):  # The child has said why.
                os.waitpid(child, 0)
                raise SystemExit(1)
        return None
    os.close(reader)
    os.setsid()
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)

    def release_parent() -> None:
        with suppress(OSError), os.fdopen(writer, "wb") as pipe:
            pipe.write(b".")

    return release_parent


@contextmanager
def _open_log(folder: Path) -> Iterator[IO[bytes]]:
    """As under TorchServe, the log also goes to the standard output, where scripts wait for the start."""
    folder.mkdir(parents=True, exist_ok=True)
    path, has_ended = folder / "ts_log.log", threading.Event()
    with path.open("a", encoding="utf-8", errors="backslashreplace") as stream:
        logging.basicConfig(
            stream=stream, level=logging.INFO, format="%(asctime)s %(levelname)s frontend %(message)s"
        )
        copier = threading.Thread(target=_copy_out, args=[path, stream.tell(), has_ended], daemon=True)
        copier.start()
        try:
            yield cast(IO[bytes], stream.buffer)
        finally:
            has_ended.set()
            copier.join(1)


def _copy_out(path: Path, start: int, has_ended: threading.Event) -> None:
    """On a thread of its own, so that a pipe that no one reads holds up no request."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        file.seek(start)
        is_last = False
        while not is_last:
            is_last = has_ended.wait(_COPY_SECONDS)
            if os.fstat(file.fileno()).st_size < file.tell():  # logrotate has emptied it
                file.seek(0)
            while rest := file.read(1 << 16):
                while rest:
                    rest = rest[os.write(1, rest) :]
