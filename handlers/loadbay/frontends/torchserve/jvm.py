"""What the worker can learn of TorchServe's frontend, which tells it almost nothing."""

import os
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import psutil
from ts.model_server import TS_NAMESPACE
from ts.service import Service

from loadbay.frontends.torchserve.keys import DEFAULT_MAX_RESPONSE_SIZE
from loadbay.host.properties import parse_properties, server_number

T = TypeVar("T")


@dataclass(frozen=True)
class Jvm:
    id: str
    started: float
    """When it began to wait for this worker."""
    connection: int | None = None
    max_response_size: int = DEFAULT_MAX_RESPONSE_SIZE
    properties: Mapping[str, str] = field(default_factory=dict)
    """The server's config.properties."""
    service: Service | None = None

    def has_registered(self) -> bool:
        """TorchServe hands its service the socket just after it has sent the reply to the load."""
        return self.service is None or hasattr(self.service, "cl_socket")


def find_jvm() -> Jvm:
    """The JVM among this process's ancestors. Without one, the worker is a server of its own."""
    for process in psutil.Process().parents():
        with suppress(psutil.Error):
            if TS_NAMESPACE in process.cmdline():
                # The context gets the worker's socket only with the first request.
                connection = _up_the_stack("cl_socket", socket.socket)
                properties = _properties(process)
                return Jvm(
                    str(process.pid),
                    psutil.Process().create_time(),
                    connection.fileno() if connection else None,
                    server_number(properties, "max_response_size", DEFAULT_MAX_RESPONSE_SIZE),
                    properties,
                    _up_the_stack("service", Service),
                )
    return Jvm(uuid.uuid4().hex, time.time())


def is_fresh_worker() -> bool:
    """Whether TorchServe's worker is importing multi_handler.py, and so has run no code of a user's yet."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())]
    importers = {module.partition(".")[0] for module in modules}
    return (
        "ts.model_loader" in modules
        and importers <= {"__main__", "ts", "importlib", "multi_handler", "loadbay"}
        and "ts.torch_handler.base_handler" not in sys.modules
        and threading.active_count() == 1
        and "TORCHELASTIC_RUN_ID" not in os.environ  # Most ranks never need a fork server.
    )


def _up_the_stack(name: str, kind: type[T]) -> T | None:
    held = (frame.f_locals.get(name) for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((one for one in held if isinstance(one, kind)), None)


def _properties(jvm: psutil.Process) -> dict[str, str]:
    arguments = jvm.cmdline()
    named = arguments[arguments.index("-f") + 1] if "-f" in arguments else "config.properties"
    try:
        return parse_properties(Path(jvm.cwd(), os.environ.get("TS_CONFIG_FILE", named)).read_text("latin-1"))
    except OSError:
        return {}
