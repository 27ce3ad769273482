"""Starts either frontend on the demo's folder. Each gives BASE once nothing is loading."""

import re
import shlex
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from demo.models import ROOT
from loadbay.cli.archiver import VERSION, pack
from loadbay.cli.display import out, show_report
from loadbay.cli.foreground import follow_loading, serve_forever
from loadbay.cli.ports import Ports
from loadbay.cli.programs import ToolError, environment
from loadbay.cli.server import torchserve


class Running(NamedTuple):
    base: str
    serve_forever: Callable[[], None]


@contextmanager
def stock_torchserve(folder: Path, port: int) -> Iterator[Running]:
    from ts.model_server import load_properties

    heading("Stock TorchServe")
    with torchserve(
        pack(folder, ROOT / "model_store", folder.name, announce=_show_command),
        folder.name,
        ROOT / "logs" / folder.name,
        ports=Ports.starting_at(port),
        properties=load_properties(ROOT / "configs" / "config.properties"),
        announce=_show_command,
    ) as server:
        report = follow_loading(server)
        heading("One worker")
        show_report(f"{folder.name}/{VERSION}", report)
        yield Running(server.base, lambda: serve_forever(server))


@contextmanager
def own_server(folder: Path, port: int) -> Iterator[Running]:
    heading("loadbay's own server")
    command = ["loadbay", "serve", str(folder.absolute()), "--port", str(port)]
    _show_command(command)
    # The demo's clients send no key.
    variables = environment() | {"LOADBAY_KEY": "", "COLUMNS": str(out.width)}
    with subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True) as process:

        def wait() -> None:
            if status := process.wait():
                raise ToolError(f"`loadbay serve` has stopped with status {status}.")

        try:
            for line in process.stdout or ():
                if serving := re.match(r"Serving at (\S+)", line):
                    yield Running(serving[1], wait)
                    return
                print(line, end="", flush=True)
            raise ToolError("`loadbay serve` stopped before its models had loaded.")
        finally:
            process.terminate()
            process.wait()  # After Ctrl-C, `with` would not wait.


def heading(text: str) -> None:
    out.print(f"\n{text}", style="bold")


def _show_command(command: Sequence[str]) -> None:
    out.print("$ " + shlex.join(word.removeprefix(f"{ROOT}/") for word in command), style="cyan")
