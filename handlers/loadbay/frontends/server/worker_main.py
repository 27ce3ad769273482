"""The start of a worker's process: it checks its folder, and only then imports torch."""

import ctypes
import logging
import os
import signal
import socket
import sys
import threading

from loadbay.checks import inspect
from loadbay.checks.findings import can_serve
from loadbay.frontends.server.checks import OwnServer
from loadbay.frontends.server.messages import Checked, Start, frame, read_frame
from loadbay.host.processes.launcher import Launch, launcher
from loadbay.host.start_up import without_collections
from loadbay.host.state_dir import default_state_dir

_PR_SET_PDEATHSIG = 1


def main(descriptor: int, running: int) -> None:
    """`descriptor` is the socket to the frontend, and `running` the memory in which calls are marked."""
    for inherited in (descriptor, running):
        os.set_inheritable(inherited, False)
    connection, launch = socket.socket(fileno=descriptor), Launch()
    # Even a check or an import that hangs must end with the frontend.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with connection.makefile("rb") as reader:
        start: Start = read_frame(reader)[0]
    line = f"%(asctime)s %(levelname)s worker-{start.worker} %(message)s"
    logging.basicConfig(stream=sys.stdout, level=logging.INFO, format=line)

    if start.rank:
        from loadbay.frontends.server.worker import follow

        follow(start, connection, launch)
        return
    served = start.served
    findings = inspect(
        served.folder, OwnServer(), served.config_name, recall=True, may_be_empty=served.stock_errors
    )
    config = findings.config
    state_dir = config.folder / (config.settings.state_dir or default_state_dir().absolute())
    connection.sendall(frame([Checked(findings.failures, can_serve(findings), state_dir)]))
    # A language model's check runs operators, whose threads a copy of this process would lack.
    may_fork = "torch" not in sys.modules and threading.active_count() == 1

    with without_collections():
        from loadbay.frontends.server.worker import Worker

    expects_handlers = served.properties or served.stock_errors
    if may_fork and (expects_handlers or any(spec.wants_process for spec in config.specs.values())):
        launcher.split_off_server()
    Worker(start, findings, connection, running, launch).serve()
