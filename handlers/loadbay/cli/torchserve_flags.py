"""`loadbay serve` with `torchserve`'s own arguments in place of PATH."""

import argparse
from importlib import metadata
from typing import Any

import typer
from typer.core import TyperCommand

from loadbay.cli.display import exit_on_error, out

_FLAGS: dict[tuple[str, ...], dict[str, Any]] = {
    ("--ts-config",): {"metavar": "FILE", "help": "A config.properties."},
    ("--model-store",): {"metavar": "FOLDER", "help": "The folder of the archives."},
    ("--workflow-store",): {"metavar": "FOLDER", "help": "The folder of the workflows."},
    ("--models",): {
        "nargs": "+",
        "default": (),
        "metavar": "[NAME=]ARCHIVE",
        "help": "To start with, or `all`.",
    },
    ("--foreground",): {"action": "store_true", "help": "Do not detach."},
    ("--no-config-snapshots", "--ncs"): {"action": "store_true", "help": "Neither read nor save snapshots."},
    ("--disable-token-auth", "--dt"): {"action": "store_true", "help": "Let anyone call it."},
    ("--enable-model-api",): {"action": "store_true", "help": "Allow registering and unregistering."},
    ("--log-config",): {"metavar": "FILE", "help": "Passed over."},
    ("--cpp-log-config",): {"metavar": "FILE", "help": "Passed over."},
    ("--plugins-path", "--ppath"): {"metavar": "FOLDER", "help": "Passed over."},
}
_ACTIONS = {
    ("--start",): "Start the server.",
    ("--stop",): "Stop it.",
    ("--version", "-v"): "Print the version.",
}


class ServeCommand(TyperCommand):
    """Hands `torchserve`'s arguments to argparse, which alone reads `--models A B` as `torchserve` does."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        names = {name for flag in [*_FLAGS, *_ACTIONS] for name in flag}
        if any(argument.partition("=")[0] in names for argument in args):
            _run(args)
            raise typer.Exit
        return super().parse_args(ctx, args)


def _run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="loadbay serve", description="Serve a TorchServe deployment as it is."
    )
    actions = parser.add_mutually_exclusive_group()
    for names, text in _ACTIONS.items():
        actions.add_argument(*names, action="store_true", help=text)
    for names, options in _FLAGS.items():
        parser.add_argument(*names, **options)
    given = vars(parser.parse_args(arguments))
    _, stop, version, foreground = map(given.pop, ["start", "stop", "version", "foreground"])
    with exit_on_error():
        if version:
            out.print(f"loadbay {metadata.version('loadbay')}, with the API of TorchServe 0.12.0")
        elif stop:
            from loadbay.cli.pid_file import stop_server

            stop_server()
        else:
            from loadbay.cli.start_deployment import start_deployment
            from loadbay.frontends.server.deployment.properties import Flags

            start_deployment(Flags(**given), foreground=foreground)
